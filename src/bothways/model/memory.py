"""Whether work will fit in memory, and when freed memory goes back to the system (with glibc)."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch

from bothways.errors import BothwaysError

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
KEEPING = {M_TRIM_THRESHOLD: 2**31 - 1, M_MMAP_MAX: 0}
USUAL = {M_TRIM_THRESHOLD: 2**26, M_MMAP_THRESHOLD: 2**25, M_MMAP_MAX: 2**16}  # where glibc's own settle


def require_memory(needed: int, device: torch.device, what: str, cure: str) -> None:
    if needed > (free := free_memory(device)):
        raise BothwaysError(
            f"{what} needs about {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB is free; {cure}."
        )


def activation_bytes(config: Any, tokens: int, layers: int | None = None) -> int:
    """What a backward pass needs kept: roughly, in float32."""
    return int(
        tokens * (96 * (layers or config.num_hidden_layers) * config.hidden_size + 12 * config.vocab_size)
    )


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + reusable
    free = int(psutil.virtual_memory().available)
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.is_file() else ""
    return min(free, int(limit) - int(psutil.Process().memory_info().rss)) if limit.isdigit() else free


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
