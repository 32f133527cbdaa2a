"""The ways to train: what each learns from, what it optimises, and how it is evaluated."""
