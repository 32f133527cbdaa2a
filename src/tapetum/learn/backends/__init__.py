"""Back ends own the weights and the optimizer, and run micro-batches. They know no objective."""
