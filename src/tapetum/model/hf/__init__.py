"""A model that Hugging Face's transformers runs, behind the same interfaces as our decoder."""
