"""The settings of a run: their schema, and loading them. A config is frozen."""
