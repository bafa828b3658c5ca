"""Reading ahead, so that rows share forward passes and yet none waits for a slow pipe."""

from collections.abc import Iterator
from queue import Queue
from threading import Thread

from bothways.data.rows import Row

BATCH_ROWS = 256
BATCH_CHARACTERS = 500_000


def batches(rows: Iterator[Row]) -> Iterator[list[Row]]:
    """Whatever rows have arrived, a bounded number at a time. A read error comes after the rows before it."""
    arrived: Queue[Row | Exception | None] = Queue(BATCH_ROWS)

    def read() -> None:
        try:
            size = 0
            for row in rows:
                arrived.put(row)
                size += sum(len(value) for value in row.fields.values() if isinstance(value, str))
                if size > BATCH_CHARACTERS:
                    arrived.join()
                    size = 0
            arrived.put(None)
        except Exception as error:
            arrived.put(error)

    Thread(target=read, daemon=True).start()
    while True:
        batch = []
        while isinstance(entry := arrived.get(), Row):
            batch.append(entry)
            arrived.task_done()
            if arrived.empty() or len(batch) == BATCH_ROWS:
                break
        yield batch
        if entry is None:
            return
        if isinstance(entry, Exception):
            raise entry
