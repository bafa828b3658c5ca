"""Tables that other libraries read: Parquet files, and data sets on the hub or saved to a folder."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from bothways.data.rows import Row
from bothways.errors import BothwaysError, first_line

HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?::(?P<config>[^@]+))?(?:@(?P<split>.+))?")
ROWS_AT_ONCE = 256
SECONDS_TO_ANSWER = 10


def parquet_rows(path: Path) -> Iterator[Row]:
    from pyarrow import ArrowException
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield from _numbered(
                row for batch in file.iter_batches(ROWS_AT_ONCE) for row in batch.to_pylist()
            )
    except (ArrowException, OSError, ValueError, OverflowError) as error:
        raise BothwaysError(
            f"{path} is not a whole Parquet file ({first_line(error)}); get a whole copy."
        ) from None


def is_saved_data_set(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (
        (folder / "dataset_info.json").is_file() and (folder / "state.json").is_file()
    )


def saved_rows(folder: Path, split: str) -> Iterator[Row]:
    from datasets import load_from_disk

    has_splits = (folder / "dataset_dict.json").is_file()
    try:
        yield from _numbered(load_from_disk(folder / split if has_splits else folder))
    except Exception as error:  # datasets raises many kinds of error
        raise BothwaysError(
            f"Cannot read {folder}: {first_line(error)}; name the folder of one split."
        ) from None


def check_hub(name: str) -> None:
    """Ask once. datasets would retry for a long time, then give one message for every cause."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError

    repository = re.split("[:@]", name)[0]
    try:
        HfApi().dataset_info(repository, timeout=SECONDS_TO_ANSWER)
    except Exception as error:
        is_unknown = isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404)
        cause = "nor a hub data set open to you" if is_unknown else "and the Hugging Face hub does not answer"
        raise BothwaysError(
            f"No data {repository!r}: it is not a file or folder, {cause}; name local data with --data."
        ) from None


def hub_rows(name: str, split: str) -> Iterator[Row]:
    """Streamed, so that only what is read is downloaded."""
    import datasets

    parts = HUB_NAME.fullmatch(name)
    assert parts is not None
    try:
        yield from _numbered(
            datasets.load_dataset(
                parts["name"], parts["config"], split=parts["split"] or split, streaming=True
            )
        )
    except Exception as error:
        raise BothwaysError(
            f"Cannot read {name}: {first_line(error)}; write it as OWNER/NAME:CONFIG@SPLIT."
        ) from None


def _numbered(records: Iterable[dict[str, Any]]) -> Iterator[Row]:
    return (Row(number, number, fields) for number, fields in enumerate(records, 1))
