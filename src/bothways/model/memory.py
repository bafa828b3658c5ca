"""Giving freed memory back to the system."""

import ctypes
import platform


def release_free_memory() -> None:
    """Caches of ever-changing size leave holes in glibc's heap, which it would keep: half a gigabyte."""
    if platform.system() == "Linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
