"""Walking into a gap token by token.

The walk is in bytes, so a token may begin in the text before the gap and end in the text after it
("token healing" at both edges), and may hold half a character.
"""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass

from bothways.decode.drafts import Draft, Search
from bothways.decode.gaps import Gap
from bothways.decode.tree import Node

HEALED_CHARACTERS = 32


@dataclass(eq=False)
class Partial:
    """A path of tokens that has reached a gap, or gone some way into it."""

    before: Draft
    node: Node
    gain: float
    owed: bytes = b""  # the end of the text before the gap, which the next token must begin with
    spelled: bytes = b""  # what it has put in the gap
    used: int = 0  # tokens that did so
    fills: tuple[str, ...] = ()  # the finished fills that its last token completes
    may_grow: bool = True
    promise: float = 0.0


class Walk:
    """Knows which tokens one gap allows."""

    def __init__(self, search: Search, gap: Gap, literal: str) -> None:
        self.search, self.gap = search, gap
        self._following = literal[:HEALED_CHARACTERS].encode()
        self._at_the_edge: set[tuple[Draft, Node]] = set()

    def entrances(self, before: Draft) -> Iterator[Partial]:
        """The places in a draft from which one token can reach the gap."""
        if self.gap.pattern is None:
            return
        vocabulary, text = self.search.vocabulary, before.text
        for cut in range(max(0, len(text) - HEALED_CHARACTERS), len(text) + 1):
            owed = text[cut:].encode()
            if cut == 0 and not text.startswith(" "):
                owed = vocabulary.lead + owed
            if not len(vocabulary.starting_with(owed)):
                continue
            node = self.search.stem.extend(vocabulary.encode(text[:cut]).tokens)
            if not owed:
                self._at_the_edge.add((before, node))
            if self._has_room(node):
                yield Partial(before, node, before.gain, owed)

    def step(self, partial: Partial, token: int) -> Partial | None:
        """The path one token longer, if that finishes a fill or may yet do so."""
        piece = self.search.vocabulary.pieces[token]
        if not piece:
            return None
        spelled = partial.spelled + piece[len(partial.owed) :]
        used = partial.used + bool(spelled)
        fills = tuple(
            fill
            for end in range(len(spelled), len(partial.spelled), -1)
            if self._following.startswith(spelled[end:])
            and self.gap.holds(fill := _whole_text(spelled[:end]))
        )
        may_grow = self._may_grow(spelled, self.gap.max_tokens - used)
        if not (fills or may_grow):
            return None
        node = partial.node.extend([token])
        if not spelled:  # it spelled just what was owed, and may have arrived at another entrance
            if (partial.before, node) in self._at_the_edge:
                return None
            self._at_the_edge.add((partial.before, node))
        may_grow = may_grow and self._has_room(node)
        return Partial(
            partial.before, node, partial.gain, b"", spelled, used, fills, may_grow, partial.promise
        )

    def allows_space(self, partial: Partial) -> bool:
        spaced = partial.spelled + b" "
        return self._may_grow(spaced, self.gap.max_tokens) or self.gap.holds(_whole_text(spaced))

    def _has_room(self, node: Node) -> bool:
        return node.position + 1 < self.search.decoder.window

    def _may_grow(self, spelled: bytes, tokens_left: int) -> bool:
        try:
            text, complete = codecs.utf_8_decode(spelled, "strict", False)
        except UnicodeDecodeError:
            return False
        if complete == len(spelled):
            return self.gap.may_grow(text, tokens_left)
        # Half a character: suppose that it turns out to be a letter.
        return tokens_left > 0 and (
            self.gap.holds(text + "é") or self.gap.may_grow(text + "é", tokens_left - 1)
        )


def _whole_text(spelled: bytes) -> str:
    """The text, or "" (which no pattern holds) if the bytes are not whole characters."""
    try:
        return spelled.decode()
    except UnicodeDecodeError:
        return ""
