"""The host's freed memory."""

import ctypes
import platform


def trim_heap() -> None:
    """glibc keeps the pages of freed tensors, and often cannot fit the next ones into them, being aligned."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
