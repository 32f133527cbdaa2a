"""Sampling: the engine seam, the native engine, and vLLM."""
