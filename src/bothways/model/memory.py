"""Deciding when freed memory goes back to the system. Both of these do nothing without glibc."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
KEEPING = {M_TRIM_THRESHOLD: 2**31 - 1, M_MMAP_MAX: 0}
USUAL = {M_TRIM_THRESHOLD: 2**26, M_MMAP_THRESHOLD: 2**25, M_MMAP_MAX: 2**16}  # where glibc's own settle


def release_free_memory() -> None:
    """Caches of ever-changing size leave holes in glibc's heap, which it would keep: half a gigabyte."""
    _call("malloc_trim", 0)


@contextmanager
def keeping_free_memory() -> Iterator[None]:
    """Each training step wants back what the last one freed, and faulting it in again costs a tenth of it."""
    for option, value in KEEPING.items():
        _call("mallopt", option, value)
    try:
        yield
    finally:
        for option, value in USUAL.items():
            _call("mallopt", option, value)
        release_free_memory()


def _call(name: str, *arguments: int) -> None:
    if platform.system() == "Linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)
