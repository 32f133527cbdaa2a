"""Triton kernels. Sizes that change from batch to batch are never specialised on, so nothing recompiles."""
