"""Searching a run of nearby gaps: propose from the left, then judge by what follows.

p(fills | the rest) is proportional to the model's probability of the filled text. Most of a
candidate's fate is settled by the first few tokens after it, so candidates race along the text that
follows, and the field shrinks at each stage.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from bothways.decode.chooser import floor_of, log_total
from bothways.decode.drafts import Draft, Search
from bothways.decode.gaps import Gap
from bothways.decode.jobs import Job
from bothways.decode.propose import Proposer
from bothways.decode.rehearsal import patience

STAGES = (1, 4, 12)  # following tokens after which the field is cut


@dataclass(frozen=True)
class Finalist:
    fills: tuple[str, ...]
    logprob: float  # of the text that the search saw
    log_share: float  # among all the candidates found, the ones that dropped out included


def search_gaps(
    search: Search, gaps: Sequence[Gap], literals: Sequence[str], pinned: str | None = None
) -> Job[list[Finalist]]:
    """The finalists, best first. `literals[i]` follows `gaps[i]`; a pinned fill is never cut."""
    drafts = [search.start]
    for index, (gap, literal) in enumerate(zip(gaps, literals, strict=True)):
        is_last = index == len(gaps) - 1
        drafts = yield from Proposer(search, gap, literal, is_last).propose(drafts, pinned)
        drafts = [draft for draft in drafts if search.weight(draft, draft.glimpse) > -torch.inf]
        if not drafts:
            return []
        drafts = yield from _race(search, gap, drafts, is_last)
        drafts.sort(key=lambda draft: -search.weight(draft, draft.settled))

    weights = [search.weight(draft, draft.settled) for draft in drafts]
    total = log_total(weights) - search.log_kept
    return [
        Finalist(draft.fills, weight - draft.gain, weight - total)
        for draft, weight in zip(drafts, weights, strict=True)
    ]


def _race(search: Search, gap: Gap, drafts: list[Draft], is_last: bool) -> Job[list[Draft]]:
    effort = search.effort
    ahead = min(draft.settled - draft.filled for draft in drafts)
    # A few options that a user listed each deserve an exact share.
    listed = gap.pattern is None and len(drafts) <= effort.survivors(gap, 0)
    for following in () if listed else STAGES:
        if following >= ahead or len(drafts) <= effort.wanted:
            break
        # Fills differ in length, so stages are measured back from the end that they share.
        lengths = [
            d.glimpse if following == 1 else max(d.glimpse, d.settled - ahead + following) for d in drafts
        ]
        drafts = yield from _cut(search, gap, drafts, lengths, following)

    lengths = [draft.settled for draft in drafts]
    if is_last or listed:
        yield from _score(search, drafts, lengths)
        return drafts
    return (yield from _cut(search, gap, drafts, lengths, min(ahead, STAGES[1])))


def _score(search: Search, drafts: list[Draft], lengths: list[int]) -> Job[list[float]]:
    search.tree.score(map(search.node, drafts, lengths))
    yield [search.tree]
    return list(map(search.weight, drafts, lengths))


def _cut(
    search: Search, gap: Gap, drafts: list[Draft], lengths: list[int], following: int
) -> Job[list[Draft]]:
    """Score each draft through that many of its tokens, and keep the ones still in the running."""
    effort, chooser = search.effort, search.chooser
    weights = yield from _score(search, drafts, lengths)
    hopes = [
        weight + patience(following) * draft.promise for draft, weight in zip(drafts, weights, strict=True)
    ]
    lucky = chooser.lucky(torch.tensor(hopes, dtype=torch.float64)).tolist()
    ranked = sorted(zip(lucky, hopes, drafts, strict=True), key=lambda entry: -entry[0])
    floor = floor_of(weights, effort.race_margin(gap), effort.wanted)
    gains = dict(chooser.keep(ranked, effort.survivors(gap, following), floor))

    kept = [
        (draft, weight)
        for draft, weight in zip(drafts, weights, strict=True)
        if draft in gains or draft.pinned
    ]
    if not chooser.samples:
        # Those that drop out are taken to keep the share that they had when they did.
        search.log_kept += log_total([weight for _, weight in kept]) - log_total(weights)
    for draft, gain in gains.items():
        draft.gain += gain
    return [draft for draft, _ in kept]
