"""Vision towers, and the cache of their features."""
