"""`task:NAME[:COUNT][@SPLIT]`, the data of a built-in generator."""

import re
from collections.abc import Iterator

from bothways import limits
from bothways.corpus.passage import Passage
from bothways.errors import BothwaysError, suggest
from bothways.puzzles import sudoku

PREFIX = "task:"
GENERATORS = ("sudoku",)
FORM = re.compile(r"task:(?P<name>[^:@]*)(?::(?P<count>\d{1,9}))?(?:@(?P<split>train|validation|test))?")


def generated_puzzles(name: str, split: str) -> Iterator[tuple[str, str]]:
    if (parts := FORM.fullmatch(name)) is None:
        raise BothwaysError(f"Cannot read {name}; write it like task:sudoku or task:sudoku:200@validation.")
    if parts["name"] != "sudoku":
        raise BothwaysError(
            f"There is no generator {parts['name']!r}{suggest(parts['name'], ['sudoku'])}; use task:sudoku."
        )
    count = None if parts["count"] is None else int(parts["count"])
    if count is not None:
        limits.check_range("The number of puzzles", count, 1, limits.EXAMPLES)
    return sudoku.puzzles(parts["split"] or split, count)


def generator_of(name: str) -> str | None:
    parts = FORM.fullmatch(name)
    return None if parts is None else parts["name"]


def held_out(name: str, split: str) -> str | None:
    """A generator's own validation or test data. None for any other corpus."""
    return None if (generator := generator_of(name)) is None else f"{PREFIX}{generator}@{split}"


def generated_passages(name: str, split: str) -> Iterator[Passage]:
    for number, (puzzle, grid) in enumerate(generated_puzzles(name, split), 1):
        yield Passage(sudoku.response(grid), sudoku.prompt(puzzle), place=f"{name} puzzle {number}")
