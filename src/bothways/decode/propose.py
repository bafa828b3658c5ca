"""Proposing fills for one gap, with a beam from the left.

The beam works in bytes, so a token may begin in the text before the gap and end in the text after
it ("token healing" at both edges). It only finds strings: each is then scored on the tokenizer's
own tokens, whichever tokens first spelled it.
"""

import codecs
import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bothways.decode.chooser import floor_of
from bothways.decode.drafts import Draft, Search
from bothways.decode.gaps import Gap
from bothways.decode.jobs import Job
from bothways.decode.tree import Node
from bothways.decode.windows import beginning

HEALED_CHARACTERS = 32
REHEARSED_RIGHT = 8  # tokens
REHEARSED_LEFT = 10
TRIES_PER_PLACE = 200  # tokens examined for each place in the beam, once anything has been found


@dataclass(eq=False)
class Partial:
    """A path of tokens that has reached a gap, or gone some way into it."""

    before: Draft
    node: Node
    owed: bytes  # the end of the text before the gap, which the next token must begin with
    spelled: bytes = b""  # what it has put in the gap
    used: int = 0
    gain: float = 0.0
    fills: tuple[str, ...] = ()  # the finished fills that its last token completes
    may_grow: bool = True


class Proposer:
    def __init__(self, search: Search, gap: Gap, literal: str, is_last: bool) -> None:
        self.search, self.gap, self.literal, self.is_last = search, gap, literal, is_last
        self._following = literal[:HEALED_CHARACTERS].encode()
        self._found: dict[str, Draft] = {}  # by text, which merges the ways to spell it
        self._misspelled: dict[str, Draft] = {}
        self._visited: set[tuple[Draft, Node]] = set()

    def propose(self, drafts: list[Draft], pinned: str | None = None) -> Job[list[Draft]]:
        """Each draft with each fill found, scored through the first token after the gap."""
        search, tree = self.search, self.search.tree
        for before in drafts:
            if pinned is not None and (draft := self._add(before, pinned)):
                draft.pinned = True
            for option in self.gap.options:
                self._add(before, option)

        beam = [partial for before in drafts for partial in self._entrances(before)]
        rehearsal = self._rehearsal(drafts[0]) if beam else ()
        step = 0
        while beam:
            rows = yield from self._look([*(partial.node for partial in beam), *rehearsal])
            lift = _lift(*(rows[node] for node in rehearsal)) if rehearsal else None
            chosen = self._advance(beam, rows, step, lift)
            for partial in chosen:
                for fill in partial.fills:
                    self._add(partial.before, fill, partial)
            beam, rehearsal, step = [partial for partial in chosen if partial.may_grow], (), step + 1

        found = list((self._found or self._misspelled).values())
        tree.score(search.node(draft, draft.glimpse) for draft in found)
        yield [tree]
        return found

    def _look(self, nodes: list[Node]) -> Job[dict[Node, Tensor]]:
        """The distributions after these nodes. The same pass glimpses past each finished fill."""
        rows: dict[Node, Tensor] = {}
        tree = self.search.tree
        tree.read(nodes, lambda ran, logprobs: rows.update(zip(ran, logprobs.to("cpu", copy=True), strict=True)))
        tree.score(self.search.node(draft, draft.glimpse) for draft in self._found.values())
        yield [tree]
        return rows

    def _add(self, before: Draft, fill: str, path: Partial | None = None) -> Draft | None:
        draft = self.search.draft(before, self.gap, fill, self.literal, self.is_last)
        if draft is None:
            return None
        if path is not None:
            draft.gain = path.gain
            # A sampler must count each text once, so only the tokenizer's own path may bring it.
            if self.search.chooser.samples and self.search.node(draft, draft.filled) is not path.node:
                return self._misspelled.setdefault(draft.text, draft)
        return self._found.setdefault(draft.text, draft)

    def _entrances(self, before: Draft) -> Iterator[Partial]:
        """The places from which one token can reach the gap."""
        if self.gap.pattern is None:
            return
        search, vocabulary, text = self.search, self.search.vocabulary, before.text
        for cut in range(max(0, len(text) - HEALED_CHARACTERS), len(text) + 1):
            owed = text[cut:].encode()
            if cut == 0 and not text.startswith(" "):
                owed = vocabulary.lead + owed
            if len(vocabulary.starting_with(owed)):
                node = search.stem.extend(vocabulary.encode(text[:cut]).tokens)
                if node.position + 1 < search.decoder.window:
                    if not owed:
                        self._visited.add((before, node))
                    yield Partial(before, node, owed, gain=before.gain)

    def _rehearsal(self, before: Draft) -> tuple[Node, ...]:
        """The node before the gap, and the same place in a text that gives the right side first.

        After "The", "dog" is the 1,557th guess of the default model. After " barked at the.\\nThe" it
        is the 15th. Such a guess only decides what is tried; it is no part of any score.
        """
        search, vocabulary = self.search, self.search.vocabulary
        left = before.text.removesuffix(" ")
        right, _ = beginning(search.decoder, self.literal, REHEARSED_RIGHT)
        if not any(character.isalnum() for character in right):
            return ()
        starts = vocabulary.encode(left).starts
        tail = left[starts[-REHEARSED_LEFT] :] if len(starts) > REHEARSED_LEFT else left
        tokens = vocabulary.encode(right + (".\n" if right[-1].isalnum() else "\n") + tail).tokens
        if len(tokens) >= search.decoder.window:
            return ()
        return search.stem.extend(vocabulary.encode(left).tokens), search.tree.root.extend(tokens)

    def _advance(self, beam: list[Partial], rows: dict[Node, Tensor], step: int, lift: Tensor | None) -> list[Partial]:
        """The best next steps of the whole beam that the gap allows."""
        search, effort = self.search, self.search.effort
        width = effort.beam(self.gap, step)
        finished = [search.weight(draft, draft.glimpse) for draft in self._found.values()]
        floor = floor_of(finished, effort.beam_margin(self.gap), effort.wanted)
        options = heapq.merge(
            *(self._ranked(partial, rows[partial.node], lift, floor) for partial in beam), key=lambda o: -o[0]
        )

        def allowed() -> Iterator[tuple[float, float, Partial]]:
            found_any = bool(finished)
            for tries, (lucky, weight, partial, token) in enumerate(options):
                if found_any and tries > TRIES_PER_PLACE * width:
                    return
                if (longer := self._step(partial, token)) is not None:
                    found_any = True
                    longer.node.logprob = partial.node.logprob + float(rows[partial.node][token])
                    yield lucky, weight, longer

        kept = search.chooser.keep(allowed(), width, floor)
        return [replace(partial, gain=partial.gain + gain) for partial, gain in kept]

    def _ranked(
        self, partial: Partial, row: Tensor, lift: Tensor | None, floor: float
    ) -> Iterator[tuple[float, float, Partial, int]]:
        """The tokens that could come next, best first, sorted only as far as they are asked for."""
        base = partial.node.logprob + partial.gain
        weights = row if lift is None else row + lift
        tokens = self.search.vocabulary.starting_with(partial.owed)
        if partial.owed:
            weights = weights[tokens]
        lucky = self.search.chooser.lucky(weights)
        available = int((lucky > floor - base).sum())
        given = 0
        while given < available:
            best = lucky.topk(min(available, max(64, 16 * given)))
            places = best.indices[given:]
            for key, weight, token in zip(
                best.values[given:].tolist(), weights[places].tolist(), (tokens[places] if partial.owed else places).tolist(), strict=True
            ):
                yield base + key, base + weight, partial, token
            given = len(best.indices)

    def _step(self, partial: Partial, token: int) -> Partial | None:
        piece = self.search.vocabulary.pieces[token]
        if not piece:
            return None
        spelled = partial.spelled + piece[len(partial.owed) :]
        used = partial.used + bool(spelled)
        fills = tuple(
            fill
            for end in range(len(spelled), len(partial.spelled), -1)
            if self._following.startswith(spelled[end:])
            and (fill := _whole_text(spelled[:end])) is not None
            and self.gap.holds(fill)
        )
        has_room = partial.node.position + 2 < self.search.decoder.window
        may_grow = has_room and self._may_grow(spelled, self.gap.max_tokens - used)
        if not (fills or may_grow):
            return None
        node = partial.node.extend([token])
        if not spelled:  # it spelled just what was owed, and may have arrived at another entrance
            if (partial.before, node) in self._visited:
                return None
            self._visited.add((partial.before, node))
        return Partial(partial.before, node, b"", spelled, used, partial.gain, fills, may_grow)

    def _may_grow(self, spelled: bytes, tokens_left: int) -> bool:
        try:
            text, complete = codecs.utf_8_decode(spelled, "strict", False)
        except UnicodeDecodeError:
            return False
        if complete == len(spelled):
            return self.gap.may_grow(text, tokens_left)
        # Half a character: suppose that it turns out to be a letter.
        return tokens_left > 0 and (self.gap.holds(text + "é") or self.gap.may_grow(text + "é", tokens_left - 1))


def _whole_text(spelled: bytes) -> str | None:
    try:
        return spelled.decode()
    except UnicodeDecodeError:
        return None


def _lift(left: Tensor, rehearsed: Tensor) -> Tensor:
    """What to add to the left context's log probabilities to get an even mixture of the two."""
    return (torch.logaddexp(left, rehearsed) - math.log(2) - left).nan_to_num(0.0, 0.0, 0.0)
