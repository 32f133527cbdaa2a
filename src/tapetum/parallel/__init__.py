"""Training on several ranks: layouts, sharding plans, and launching. The model knows nothing of these."""
