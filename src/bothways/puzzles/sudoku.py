"""4 x 4 Sudoku. A grid is 16 digits, row by row, with 0 for a blank."""

from collections.abc import Iterator
from functools import cache
from itertools import permutations, product
from random import Random
from zlib import crc32

BLANKS = 8
DEFAULT_PUZZLES = {"train": 5_000, "validation": 500, "test": 500}
UNSEEN_GRIDS = 48  # of the 288; no training puzzle can be solved by one of these
GROUPS = [
    *([4 * row + column for column in range(4)] for row in range(4)),
    *([4 * row + column for row in range(4)] for column in range(4)),
    *([corner, corner + 1, corner + 4, corner + 5] for corner in (0, 2, 8, 10)),
]


@cache
def grids() -> tuple[str, ...]:
    """Every solved grid, in a fixed random order."""
    rows = ["".join(row) for row in permutations("1234")]
    halves = [top + bottom for top, bottom in product(rows, rows) if len({*top[:2], *bottom[:2]}) == 4]
    whole = (upper + lower for upper, lower in product(halves, halves))
    valid = (grid for grid in whole if all(len({grid[cell] for cell in group}) == 4 for group in GROUPS))
    return tuple(sorted(valid, key=lambda grid: crc32(grid.encode())))


def solutions(puzzle: str) -> list[str]:
    clues = [(cell, digit) for cell, digit in enumerate(puzzle) if digit != "0"]
    return [grid for grid in grids() if all(grid[cell] == digit for cell, digit in clues)]


def is_unseen(puzzle: str) -> bool:
    """Whether no solution of it is ever shown in training."""
    return set(solutions(puzzle)) <= set(grids()[:UNSEEN_GRIDS])


def puzzles(split: str, count: int | None = None) -> Iterator[tuple[str, str]]:
    """Distinct puzzles with one solution each. A hash gives each puzzle to one split, so none is in two."""
    chance, seen = Random(f"sudoku:{split}"), set[str]()
    pool = grids()[UNSEEN_GRIDS:] if split == "train" else grids()
    while len(seen) < (count or DEFAULT_PUZZLES[split]):
        grid, blanks = chance.choice(pool), chance.sample(range(16), BLANKS)
        puzzle = "".join("0" if cell in blanks else digit for cell, digit in enumerate(grid))
        owner = {0: "test", 1: "validation"}.get(crc32(puzzle.encode()) % 10, "train")
        if owner == split and puzzle not in seen and len(solutions(puzzle)) == 1:
            seen.add(puzzle)
            yield puzzle, grid


def prompt(puzzle: str) -> str:
    """With a space before each digit, a tokenizer gives every cell the same number of tokens."""
    return f"Sudoku:{response(puzzle)} ="


def response(grid: str) -> str:
    return "".join(f" {digit}" for digit in grid)
