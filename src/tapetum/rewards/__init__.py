"""Reward functions, run in processes that can be killed."""
