"""Sharing out the rows of a file among the processes of `torchrun` or `accelerate launch`.

Each process has its own copy of the model. Rank 0 reads the input, deals each batch of rows round, and
writes the results in order as they come back. Only rows and results travel, so gloo serves on any device.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import cycle
from typing import Any, TypeVar

from bothways.errors import BothwaysError
from bothways.settings.model import AUTO_DEVICE, ModelSettings
from bothways.startup import launched_processes

Item = TypeVar("Item")
T = TypeVar("T")

LONGEST_WAIT = timedelta(days=30)  # for the next row of a pipe


class ProcessStoppedError(BothwaysError):
    pass


class Launch:
    """This process's place among those that a launcher started. Without a launcher it is the only one."""

    def __init__(self) -> None:
        self.size = launched_processes() if "LOCAL_RANK" in os.environ else 1
        self.rank = int(os.getenv("RANK", "0")) if self.size > 1 else 0

    @contextmanager
    def joined(self, model: ModelSettings) -> Iterator[ModelSettings]:
        """Wait for the other processes. Yield the settings with this process's own GPU."""
        if self.size == 1:
            yield model
            return
        if model.device == AUTO_DEVICE:
            raise BothwaysError(
                "--device auto gives every GPU to one process", "drop it, or run without a launcher"
            )
        import torch

        if model.device in (None, "cuda") and torch.cuda.is_available():
            index = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
            torch.cuda.set_device(index)
            model = model.replace(device=f"cuda:{index}")
        torch.distributed.init_process_group("gloo", timeout=LONGEST_WAIT)
        yield model
        for rank in range(1, self.size) if self.rank == 0 else ():
            _send(None, rank)
        torch.distributed.destroy_process_group()

    def shared(self, rows: Sequence[Item], run: Callable[[Sequence[Item]], Iterator[T]]) -> Iterator[T]:
        """On rank 0: the same as `run(rows)`, with each process running its share."""
        outcomes = run(rows[:: self.size])
        for rank in range(1, self.size):
            _send(rows[rank :: self.size], rank)
        for _, rank in zip(rows, cycle(range(self.size))):
            yield next(outcomes) if rank == 0 else _receive(rank)

    def serve(self, run: Callable[[Sequence[Item]], Iterator[T]]) -> None:
        """On any other rank: run the rows that rank 0 sends. If that stops, it has said why."""
        # A send waits until rank 0 wants that row, which must not hold up the rows after it.
        with ThreadPoolExecutor(1) as sender, suppress(ProcessStoppedError):
            while (rows := _receive(0)) is not None:
                for sent in [sender.submit(_send, outcome, 0) for outcome in run(rows)]:
                    sent.result()


def _send(message: object, rank: int) -> None:
    from torch.distributed import send_object_list

    with _talking_to(rank):
        send_object_list([message], rank)


def _receive(rank: int) -> Any:
    from torch.distributed import recv_object_list

    message: list[Any] = [None]
    with _talking_to(rank):
        recv_object_list(message, rank)
    return message[0]


@contextmanager
def _talking_to(rank: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError:
        raise ProcessStoppedError(f"Process {rank} has stopped", "see its own message") from None
