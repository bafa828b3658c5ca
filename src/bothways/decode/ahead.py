"""A tree whose predictions also see given tokens ahead of them: AC-GPT's layout, with a cache."""

from collections.abc import Mapping

from bothways import layout
from bothways.decode.tree import TokenTree
from bothways.model.attention import Segment


class ConditionalTree(TokenTree):
    """The copies run once, before the first node. Every path is then a body that continues them."""

    def __init__(self, bos: int, given: Mapping[int, int], anchored: bool) -> None:
        super().__init__(bos)
        self._copies, self._anchored = layout.copies(given, bos, anchored=anchored), anchored
        self._reserved = len(self._copies)

    def next_segments(self, limit: int) -> list[Segment]:
        if len(self.cache) < self._reserved:
            self._running = []
            return [Segment(self._copies, self.cache)]
        [body] = super().next_segments(limit)
        return [
            Segment(
                layout.after_copies(body.layout, self.cache.positions, anchored=self._anchored), self.cache
            )
        ]
