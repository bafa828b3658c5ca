"""Proposing fills for one gap, with a beam from the left.

The beam only finds strings. Each is then scored on the tokenizer's own tokens, whichever tokens
first spelled it, and the pass that extends the beam also scores the first token after each fill.
"""

import heapq
import math
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from bothways.decode.chooser import floor_of
from bothways.decode.drafts import Draft, Search
from bothways.decode.foresight import foresight
from bothways.decode.gaps import Gap
from bothways.decode.jobs import Job, both
from bothways.decode.partials import Partial, Walk
from bothways.decode.race import head_start
from bothways.decode.rehearsal import lift_from, rehearsal_nodes
from bothways.decode.tree import Node

TRIES_PER_PLACE = 200  # tokens examined for each place in the beam, once anything has been found
WINDING_DOWN = 12  # a beam this small is about to end
FILLS_TO_JUDGE_BY = 16
LATER_WORD_LIFT = 0.5  # the rehearsal is about the first word, but says something of the others


class Proposer:
    def __init__(self, search: Search, gap: Gap, literal: str, is_last: bool) -> None:
        self.search, self.gap, self.literal, self.is_last = search, gap, literal, is_last
        self._walk = Walk(search, gap, literal)
        self._found: dict[str, Draft] = {}  # by text, which merges the ways to spell it
        self._misspelled: dict[str, Draft] = {}

    def propose(self, drafts: list[Draft], pinned: str | None = None) -> Job[list[Draft]]:
        """Each draft with each fill found, scored through the first token after the gap."""
        for before in drafts:
            if pinned is not None and (draft := self._add(before, pinned)):
                draft.pinned = True
            for option in self.gap.options:
                self._add(before, option)

        beam = [partial for before in drafts for partial in self._walk.entrances(before)]
        if beam:
            yield from self._run_beam(beam, drafts[0])
        # A tokenizer that rewrites its input may have no path of its own to any fill.
        self._found = self._found or self._misspelled
        yield from self._look([])
        return list(self._found.values())

    def _run_beam(self, beam: list[Partial], leader: Draft) -> Job[None]:
        rehearsal = rehearsal_nodes(self.search, leader, self.literal)
        rows, foreseen = yield from both(
            self._look([*(partial.node for partial in beam), *rehearsal]),
            foresight(self.search, self.gap, leader, self.literal),
        )
        hints = [rows[node] for node in rehearsal] + ([] if foreseen is None else [foreseen])
        first_lift = lift = lift_from(*hints) if rehearsal else None
        early_race: Job[list[Draft]] | None = None
        step = 0
        while True:
            chosen = self._advance(beam, rows, step, lift)
            rows.clear()
            # A few long words can keep the beam going for several nearly empty passes. Let the race use them.
            if (
                early_race is None
                and self._found
                and len(chosen) <= WINDING_DOWN
                and not self.search.chooser.samples
            ):
                early_race = head_start(self.search, self.gap, list(self._found.values()), self.is_last)
            for partial in chosen:
                for fill in partial.fills:
                    self._add(partial.before, fill, partial)
            beam, step = [partial for partial in chosen if partial.may_grow], step + 1
            if not beam:
                return
            lift = (
                first_lift * LATER_WORD_LIFT if first_lift is not None and step < self.gap.min_words else None
            )
            if early_race is not None:
                next(early_race, None)
            rows = yield from self._look([partial.node for partial in beam])

    def _look(self, nodes: list[Node]) -> Job[dict[Node, Tensor]]:
        """The distributions after these nodes. The same pass glimpses past each finished fill."""
        rows: dict[Node, Tensor] = {}
        tree = self.search.tree
        tree.read(
            nodes, lambda ran, logprobs: rows.update(zip(ran, logprobs.to("cpu", copy=True), strict=True))
        )
        tree.score(self.search.node(draft, draft.glimpse) for draft in self._found.values())
        yield [tree]
        return rows

    def _add(self, before: Draft, fill: str, path: Partial | None = None) -> Draft | None:
        draft = self.search.draft(before, self.gap, fill, self.literal, self.is_last)
        if draft is None:
            return None
        if path is not None:
            # SentencePiece cannot tell " Paris" from "Paris" at the start of a text; they are one fill.
            if self.search.vocabulary.lead and not before.text and fill.startswith(" "):
                return None
            draft.gain, draft.promise = path.gain, path.promise
            # A sampler must count each text once, so only the tokenizer's own path may bring it.
            if self.search.chooser.samples and self.search.node(draft, draft.filled) is not path.node:
                return self._misspelled.setdefault(draft.text, draft)
        return self._found.setdefault(draft.text, draft)

    def _advance(
        self, beam: list[Partial], rows: dict[Node, Tensor], step: int, lift: Tensor | None
    ) -> list[Partial]:
        """The best next steps of the whole beam that the gap allows."""
        search, effort = self.search, self.search.effort
        width = effort.beam(self.gap, step)
        floor = self._floor()
        options = heapq.merge(
            *(self._ranked(partial, rows[partial.node], lift, floor) for partial in beam), key=lambda o: -o[0]
        )

        def allowed() -> Iterator[tuple[float, float, Partial]]:
            found_any = bool(self._found)
            for tries, (lucky, weight, partial, token) in enumerate(options):
                if found_any and tries > TRIES_PER_PLACE * width:
                    return
                if (longer := self._walk.step(partial, token)) is not None:
                    found_any = True
                    longer.node.logprob = partial.node.logprob + float(rows[partial.node][token])
                    longer.promise = max(partial.promise, 0.0 if lift is None else float(lift[token]))
                    yield lucky, weight, longer

        kept = search.chooser.keep(allowed(), width, floor)
        return [replace(partial, gain=partial.gain + gain) for partial, gain in kept]

    def _floor(self) -> float:
        """The weight below which an unfinished fill has no hope against the finished ones."""
        search, found = self.search, self._found.values()
        margin = search.effort.beam_margin(self.gap)
        finished = [search.weight(draft, draft.glimpse) for draft in found]
        floor = floor_of(finished, margin, search.effort.wanted)
        if len(found) < FILLS_TO_JUDGE_BY:
            return floor
        # Those have paid for the token after the gap. If it was dear for all of them, it will be again.
        toll = min(search.weight(d, d.filled) - weight for d, weight in zip(found, finished, strict=True))
        return floor + max(0.0, toll - margin / 2)

    def _ranked(
        self, partial: Partial, row: Tensor, lift: Tensor | None, floor: float
    ) -> Iterator[tuple[float, float, Partial, int]]:
        """The tokens that could come next, best first, sorted only as far as they are asked for."""
        base = partial.node.logprob + partial.gain + partial.promise / max(1, partial.used)
        if base <= floor and lift is None and not self.search.chooser.samples:
            return
        weights = row if lift is None else row + lift
        fitting = self.search.vocabulary.starting_with(partial.owed)
        if partial.owed:
            weights = weights[fitting]
        elif not self._walk.allows_space(partial):
            # Most of the likely tokens begin with one, so this saves examining them one by one.
            weights = weights.index_fill(0, self.search.vocabulary.starting_with(b" "), -math.inf)
        lucky = self.search.chooser.lucky(weights)
        available = int((lucky > floor - base).sum())
        given = 0
        while given < available:
            best = lucky.topk(min(available, max(64, 16 * given)))
            places = best.indices[given:]
            tokens = fitting[places] if partial.owed else places
            for key, weight, token in zip(
                best.values[given:].tolist(), weights[places].tolist(), tokens.tolist(), strict=True
            ):
                yield base + key, base + weight, partial, token
            given = len(best.indices)
