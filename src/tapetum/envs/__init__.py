"""Environments and tools: their contracts, the processes that run them, and the built-in ones."""
