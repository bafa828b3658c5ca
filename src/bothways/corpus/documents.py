"""Cutting running text into documents, and documents into passages small enough to hold."""

import re
from collections.abc import Iterable, Iterator

from bothways.corpus.passage import Passage

PASSAGE_CHARACTERS = 2_000
# Tokenizers start a new token at a lone space between two words, so a cut there changes no token.
BETWEEN_WORDS = re.compile(r"(?<=\S) (?=\S)")


def passages_of(pieces: Iterable[str], separator: str | None, place: str) -> Iterator[Passage]:
    """Line endings become \\n, and blank lines at either end of a document go."""
    pending, begins = "", True
    reserve = 2 * PASSAGE_CHARACTERS + len(separator or "")  # so that no cut falls inside a separator
    for piece in _small(pieces):
        pending += piece
        *finished, pending = pending.split(separator) if separator else [pending]
        for document in finished:
            yield from _ending(document, begins, place)
            begins = True
        while len(pending) > reserve and pending[reserve:].strip():
            cut = _cut(pending)
            if text := _opened(pending[:cut]) if begins else pending[:cut]:
                yield Passage(text, None, begins, False, place)
                begins = False
            pending = pending[cut:]
    yield from _ending(pending, begins, place)


def _small(pieces: Iterable[str]) -> Iterator[str]:
    for piece in pieces:
        piece = piece.replace("\r\n", "\n").replace("\r", "\n").replace("\0", "").replace("\ufeff", "")
        yield from (piece[at : at + PASSAGE_CHARACTERS] for at in range(0, len(piece), PASSAGE_CHARACTERS))


def _cut(text: str) -> int:
    space = BETWEEN_WORDS.search(text, PASSAGE_CHARACTERS, 2 * PASSAGE_CHARACTERS)
    return space.start() if space else PASSAGE_CHARACTERS


def _ending(text: str, begins: bool, place: str) -> Iterator[Passage]:
    text = (_opened(text) if begins else text).rstrip()
    if text or not begins:
        yield Passage(text, None, begins, True, place)


def _opened(text: str) -> str:
    """Without its blank lines, but with the indentation of its first line."""
    blank = len(text) - len(text.lstrip())
    return "" if blank == len(text) else text[text.rfind("\n", 0, blank) + 1 :]
