"""How a process starts."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collection() -> Iterator[None]:
    """Imports and loading make a million objects that all live on, so looking for garbage only costs time."""
    if not gc.isenabled() or gc.get_freeze_count():  # the program manages its collector itself
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()  # which leaves them in the oldest generation, where they are seldom visited
        gc.enable()


def launched_processes() -> int:
    """How many a launcher such as torchrun has started, or 1 without one."""
    return int(os.getenv("WORLD_SIZE", "1"))
