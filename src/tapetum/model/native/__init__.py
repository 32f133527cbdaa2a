"""Our own decoder, which is the fast path."""
