"""A published model's files: weights, adapter, tokenizer and processor."""
