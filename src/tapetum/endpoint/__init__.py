"""The OpenAI-compatible endpoint, which a user's agent is trained through and `tapetum serve` offers."""
