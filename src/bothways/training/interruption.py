"""Turning Ctrl-C, and a scheduler's SIGTERM, into a request to stop at the end of the step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def stop_requests(second_aborts: bool) -> Iterator[list[int]]:
    """Yields a list of the signals received. A launcher repeats them, so under one none may abort."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if received and second_aborts:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
