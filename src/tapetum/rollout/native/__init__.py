"""The engine that samples in this process, from the learner's own decoder."""
