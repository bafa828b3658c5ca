"""A draft is a text with its gaps filled so far, spelled as the tokenizer would spell it."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass

from bothways.decode.chooser import Chooser
from bothways.decode.decoder import Decoder
from bothways.decode.effort import Effort
from bothways.decode.gaps import Gap
from bothways.decode.markup import attach
from bothways.decode.tree import Node, TokenTree

RETOKENISED_TOKENS = 48  # how far back from a gap its fill is allowed to change the tokens


@dataclass(eq=False)
class Draft:
    fills: tuple[str, ...]
    text: str  # from the search's stem through the literal after the last fill
    tokens: list[int]
    filled: int  # how many of the tokens it takes to spell the last fill
    glimpse: int  # ... and to go one token past it
    settled: int  # ... and to reach the last token that the next gap cannot change
    gain: float = 0.0  # the log weight it won by surviving a sampler's cuts
    promise: float = 0.0  # how much the rehearsal expects it to catch up, in nats
    pinned: bool = False


class Search:
    """The fixed parts of a search on one run of gaps."""

    def __init__(
        self, decoder: Decoder, tree: TokenTree, left: str, effort: Effort, chooser: Chooser
    ) -> None:
        self.decoder, self.tree, self.effort, self.chooser = decoder, tree, effort, chooser
        self.vocabulary = decoder.vocabulary
        self.stem, tail = self._cut(left)
        self.start = Draft((), tail, [], 0, 0, 0)
        self.log_kept = 0.0  # the share of the candidates' probability that has survived each cut

    def draft(self, before: Draft, gap: Gap, fill: str, literal: str, is_last: bool) -> Draft | None:
        """`before` with one more gap filled, or None if that breaks a limit in tokens."""
        text = attach(before.text, fill, literal)
        spelled = self.vocabulary.encode(text)
        start, end = len(before.text), len(before.text) + len(fill)
        count, filled = len(spelled.tokens), bisect_left(spelled.starts, end)
        overlapping = filled - bisect_right(spelled.ends, start) if fill else 0
        if gap.counted_tokens is not None and overlapping not in gap.counted_tokens:
            return None
        if self.stem.position + count >= self.decoder.window:
            return None
        settled = count if is_last else max(filled, count - 1)
        glimpse = min(bisect_right(spelled.ends, end) + 1, settled)
        return Draft((*before.fills, fill), text, spelled.tokens, filled, glimpse, settled, before.gain)

    def node(self, draft: Draft, length: int) -> Node:
        return self.stem.extend(draft.tokens[:length])

    def weight(self, draft: Draft, length: int) -> float:
        return self.node(draft, length).logprob + draft.gain

    def _cut(self, left: str) -> tuple[Node, str]:
        """Split a long context where the rest tokenises the same alone, so drafts need only the rest."""
        whole = self.vocabulary.encode(left)
        latest = len(whole.tokens) - RETOKENISED_TOKENS
        for index in range(latest, max(0, latest - RETOKENISED_TOKENS), -1):
            tail = left[whole.starts[index] :]
            if self.vocabulary.lead:
                tail = tail.removeprefix(" ")
            if self.vocabulary.encode(tail).tokens == whole.tokens[index:]:
                return self.tree.root.extend(whole.tokens[:index]), tail
        return self.tree.root, left
