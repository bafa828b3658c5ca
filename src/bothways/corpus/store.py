"""Rows of tokens in a file, to be read in any order without holding them, or their index, in memory."""

import zlib
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from bothways.corpus.packing import Piece

OFFSET = array("q").itemsize


@dataclass
class Totals:
    rows: int = 0
    tokens: int = 0
    checksum: int = 0


class RowStore:
    """NAME.rows holds each piece as its length, its prompt's, and its tokens. NAME.index finds a row."""

    def __init__(self, stem: Path) -> None:
        self.files = stem.with_suffix(".rows"), stem.with_suffix(".index")

    def write(self, rows: Iterable[list[Piece]], totals: Totals, most_tokens: int | None = None) -> None:
        """`totals` grows as it goes, for a progress display to read."""
        with self.files[0].open("wb") as body, self.files[1].open("wb") as index:
            index.write(array("q", [0]))
            for row in rows:
                numbers = array("i")
                for piece in row:
                    numbers.extend([len(piece.tokens), piece.prompt, *piece.tokens])
                body.write(numbers)
                index.write(array("q", [body.tell()]))
                totals.rows += 1
                totals.tokens += len(numbers) - 2 * len(row)
                totals.checksum = zlib.crc32(numbers, totals.checksum)
                if most_tokens is not None and totals.tokens >= most_tokens:
                    break

    def __len__(self) -> int:
        return self.files[1].stat().st_size // OFFSET - 1 if self.files[1].is_file() else 0

    def read(self, numbers: Iterable[int]) -> list[list[Piece]]:
        rows = []
        with self.files[0].open("rb", buffering=0) as body, self.files[1].open("rb", buffering=0) as index:
            for number in numbers:
                index.seek(number * OFFSET)
                start, end = array("q", index.read(2 * OFFSET))
                body.seek(start)
                rows.append(_pieces(array("i", body.read(end - start)).tolist()))
        return rows


def _pieces(numbers: list[int]) -> list[Piece]:
    pieces, at = [], 0
    while at < len(numbers):
        length, prompt = numbers[at : at + 2]
        pieces.append(Piece(numbers[at + 2 : at + 2 + length], prompt))
        at += 2 + length
    return pieces
