"""What a model's config says of its layers, and how the families differ."""
