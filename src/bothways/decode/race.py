"""Judging candidates by the text that follows them.

Most of a candidate's fate is settled by the first few tokens after it, so candidates race along
that text, and the field shrinks at each stage (successive halving).
"""

import math
from copy import copy

import torch

from bothways.decode.chooser import floor_of, log_total
from bothways.decode.drafts import Draft, Search
from bothways.decode.gaps import Gap
from bothways.decode.jobs import Job
from bothways.decode.rehearsal import patience

STAGES = (1, 4, 12)  # following tokens after which the field is cut


def race(search: Search, gap: Gap, drafts: list[Draft], is_last: bool) -> Job[list[Draft]]:
    """The drafts that are still in the running, each scored through its settled tokens."""
    effort = search.effort
    ahead = min(draft.settled - draft.filled for draft in drafts)
    # A few options that a user listed each deserve an exact share.
    listed = gap.pattern is None and len(drafts) <= effort.survivors(gap, 0)
    for following in () if listed else STAGES:
        if following >= ahead or len(drafts) <= effort.wanted:
            break
        # Fills differ in length, so stages are measured back from the end that they share.
        lengths = [
            draft.glimpse if following == 1 else max(draft.glimpse, draft.settled - ahead + following)
            for draft in drafts
        ]
        drafts = yield from _cut(search, gap, drafts, lengths, following)

    lengths = [draft.settled for draft in drafts]
    if is_last or listed:
        yield from _score(search, drafts, lengths)
        return drafts
    return (yield from _cut(search, gap, drafts, lengths, min(ahead, STAGES[1])))


def head_start(search: Search, gap: Gap, drafts: list[Draft], is_last: bool) -> Job[list[Draft]]:
    """A race whose only effect is to leave its scores in the tree, where the real one will find them."""
    return race(copy(search), gap, drafts, is_last)


def _score(search: Search, drafts: list[Draft], lengths: list[int]) -> Job[list[float]]:
    nodes = list(map(search.node, drafts, lengths))
    if any(math.isnan(node.logprob) for node in nodes):
        search.tree.score(nodes)
        yield [search.tree]
    return [node.logprob + draft.gain for node, draft in zip(nodes, drafts, strict=True)]


def _cut(
    search: Search, gap: Gap, drafts: list[Draft], lengths: list[int], following: int
) -> Job[list[Draft]]:
    """Score each draft through that many of its tokens, and keep the best."""
    effort, chooser = search.effort, search.chooser
    weights = yield from _score(search, drafts, lengths)
    hopes = [weight + patience(following) * d.promise for d, weight in zip(drafts, weights, strict=True)]
    lucky = chooser.lucky(torch.tensor(hopes, dtype=torch.float64)).tolist()
    ranked = sorted(zip(lucky, hopes, drafts, strict=True), key=lambda entry: -entry[0])
    floor = floor_of(weights, effort.race_margin(gap), effort.wanted)
    gains = dict(chooser.keep(ranked, effort.survivors(gap, following), floor))

    kept = {d: weight for d, weight in zip(drafts, weights, strict=True) if d in gains or d.pinned}
    if chooser.samples:
        for draft, gain in gains.items():
            draft.gain += gain
    else:  # those that drop out are taken to keep the share that they had when they did
        search.log_kept += log_total([*kept.values()]) - log_total(weights)
    return list(kept)
