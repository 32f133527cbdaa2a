"""The training loop, building its parts, collecting batches, evaluation, metrics and `check`."""
