"""Layouts, sharding plans and collectives. The model knows nothing of these."""
