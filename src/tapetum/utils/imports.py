"""Importing large libraries."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_imports() -> Iterator[None]:
    """Spares the garbage collector's quarter of the time. For our own process only: what exists then is never freed."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def hidden_module(name: str) -> Iterator[None]:
    """What is imported inside this cannot import that module."""
    imported = sys.modules.get(name)
    sys.modules[name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if imported is None:
            del sys.modules[name]
        else:
            sys.modules[name] = imported
