"""Searching a run of nearby gaps with one beam: propose from the left, then judge by what follows.

p(fills | the rest) is proportional to the model's probability of the filled text.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from bothways.decode.chooser import log_total
from bothways.decode.drafts import Search
from bothways.decode.gaps import Gap
from bothways.decode.jobs import Job
from bothways.decode.propose import Proposer
from bothways.decode.race import race


@dataclass(frozen=True)
class Finalist:
    fills: tuple[str, ...]
    logprob: float  # of the text that the search saw
    log_share: float  # among all the candidates found, the ones that dropped out included
    gain: float = 0.0  # the part of that which a sampler lent it, to stand for those that dropped out

    @property
    def probability(self) -> float:
        return math.exp(self.log_share - self.gain)


def search_gaps(
    search: Search, gaps: Sequence[Gap], literals: Sequence[str], pinned: str | None = None
) -> Job[list[Finalist]]:
    """The finalists, best first. `literals[i]` follows `gaps[i]`; a pinned fill is never cut."""
    drafts = [search.start]
    for index, (gap, literal) in enumerate(zip(gaps, literals, strict=True)):
        is_last = index == len(gaps) - 1
        drafts = yield from Proposer(search, gap, literal, is_last).propose(drafts, pinned)
        drafts = [draft for draft in drafts if search.weight(draft, draft.glimpse) > -math.inf]
        if not drafts:
            return []
        drafts = yield from race(search, gap, drafts, is_last)
        drafts.sort(key=lambda draft: -search.weight(draft, draft.settled))

    weights = [search.weight(draft, draft.settled) for draft in drafts]
    total = log_total(weights) - search.log_kept
    return [
        Finalist(draft.fills, weight - draft.gain, weight - total, draft.gain)
        for draft, weight in zip(drafts, weights, strict=True)
    ]
