"""One decoder for every supported family, for sampling and training alike. It knows nothing of RL."""
