"""Sampling on vLLM servers, over HTTP. Nothing here imports vLLM, so it may live in another environment."""
