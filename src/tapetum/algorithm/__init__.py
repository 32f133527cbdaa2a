"""What is optimised: advantages, losses, and the objectives that combine them."""
