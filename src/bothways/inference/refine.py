"""The third stage of a search: refining the best fills of a group of gaps, and sampling all the others.

A beam search from the left comes first. Other sources then suggest fills that it missed, and the model
rescores those. For samples, the best fills keep their exact weights, and importance sampling covers the rest.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import regex

from bothways.engine.scheduler import Request, gather
from bothways.inference.boundaries import Boundary
from bothways.inference.candidates import Candidate, Fills, Search, Selector, log_total
from bothways.inference.gaps import WORD, Gap, attach, word_gap
from bothways.inference.search import Finalist, finalist_of, search_gaps
from bothways.inference.widths import Effort

MOST_MOVED_WORDS = 4  # longer fills are too many for one word at a time to mend
MOVED_FILLS = (4, 1)  # how many of the best fills get Gibbs moves, in each round
SURE_SHARE = 0.9  # a best fill with this share of what was found gets no Gibbs moves
SAMPLING_ROUNDS = 3  # each has twice the effort of the one before
PINNED_SHARE = 0.02  # a particle that stands for this much of the estimate is counted exactly from then on

Place = tuple[str, str]  # the text before a word and after it


@dataclass(frozen=True)
class Posterior:
    search: Search
    gaps: Sequence[Gap]
    literals: Sequence[str]  # `literals[i]` follows `gaps[i]`

    def best(self, suggested: Iterable[Fills] = ()) -> Request[list[Finalist]]:
        """Best first, with the suggested fills among them."""
        found = yield from search_gaps(self.search, self.gaps, self.literals)
        middles = yield from self._middles(found[0].fills if found else ("",) * len(self.gaps))
        found = yield from self._with(found, [*suggested, *middles])
        tried: set[Place] = set()
        for count in MOVED_FILLS:
            if not found or found[0].weight - log_total([one.weight for one in found]) >= math.log(
                SURE_SHARE
            ):
                break
            moved = yield from gather(
                [move for one in found[:count] for move in self._gibbs_moves(one.fills, tried)]
            )
            found = yield from self._with(found, [fills for some in moved for fills in some])
        return found

    def particles(
        self, pinned: Collection[Fills], effort: Effort, selector: Selector, tolerance: float
    ) -> Request[list[Finalist]]:
        """Finalists with importance weights, from the first round whose relative error is within tolerance.

        A rare word that fits the suffix well gets a huge weight when it happens to be drawn, since it stands
        for all the rare words that were not. So the next round pins it, and draws the others afresh.
        """
        exact = dict.fromkeys(pinned)
        for extra in range(SAMPLING_ROUNDS):
            sampler = self.search.sampling(
                replace(effort, level=effort.level + extra, purpose="sample"), selector
            )
            particles = yield from search_gaps(sampler, self.gaps, self.literals, exact)
            if relative_error(particles) <= tolerance:
                break
            exact |= dict.fromkeys(one.fills for one in particles if one.log_share > math.log(PINNED_SHARE))
        return particles

    def _with(self, found: list[Finalist], suggested: list[Fills]) -> Request[list[Finalist]]:
        search = self.search
        known = {self._around(one.fills, 0, 0, 0)[1] for one in found}
        new = {self._around(fills, 0, 0, 0)[1]: fills for fills in suggested}
        candidates = [
            one for text, fills in new.items() if text not in known and (one := self._candidate(fills))
        ]
        if not candidates:
            return found
        search.trie.score(search.node(one, one.stable) for one in candidates)
        yield [search.trie]
        before = [found[0].weight - found[0].log_share] if found else []
        total = log_total([*before, *(search.weight(one, one.stable) for one in candidates)])
        found = [replace(one, log_share=one.weight - total) for one in found]
        return sorted(
            [*found, *(finalist_of(search, one, total) for one in candidates)], key=lambda one: -one.weight
        )

    def _candidate(self, fills: Fills) -> Candidate | None:
        candidate: Candidate | None = self.search.start
        for number, (gap, fill, literal) in enumerate(zip(self.gaps, fills, self.literals, strict=True), 1):
            if candidate is None or not (gap.holds(fill) or fill in gap.options):
                return None
            candidate = self.search.candidate(candidate, gap, fill, literal, number == len(fills))
        return candidate

    def _around(self, fills: Fills, index: int, start: int, end: int) -> tuple[str, str]:
        """The group's text before and after fills[index][start:end]."""
        before, after = "", fills[index][end:] + self.literals[index]
        for fill, literal in zip(fills[:index], self.literals, strict=False):
            before = attach(before, fill, literal)
        for fill, literal in zip(fills[index + 1 :], self.literals[index + 1 :], strict=True):
            after = attach(after, fill, literal)
        return before + fills[index][:start], after

    def _gibbs_moves(self, fills: Fills, tried: set[Place]) -> list[Request[list[Fills]]]:
        """Search again for each word or short gap, given all the others, unless that place has been tried."""
        parts = [(at, *span) for at, gap in enumerate(self.gaps) for span in _movable(gap, fills[at])]
        places = {self._around(fills, *part): part for part in parts if 1 < len(parts) <= MOST_MOVED_WORDS}
        moves = [self._move(fills, *part) for place, part in places.items() if place not in tried]
        tried.update(places)
        return moves

    def _move(self, fills: Fills, index: int, start: int, end: int) -> Request[list[Fills]]:
        outer, (before, after) = self.search, self._around(fills, index, start, end)
        search = Search(
            outer.engine, outer.trie, outer.left + before, Effort(outer.effort.level), outer.ending
        )
        gap = self.gaps[index]
        if gap.ends_a_word:
            gap = word_gap(1, 1, min(gap.max_tokens, word_gap(1, 1).max_tokens))
        found = yield from search_gaps(search, [gap], [after])
        changed = (fills[index][:start] + one.fills[0] + fills[index][end:] for one in found)
        return [*self._replaced(fills, index, changed)]

    def _middles(self, fills: Fills) -> Request[list[Fills]]:
        """What a model that was trained to fill in the middle puts in each gap, given the other fills."""
        if self.search.tokenizer.fim_tokens is None:
            return []
        found = yield from gather(
            [self._middle(fills, at) for at, gap in enumerate(self.gaps) if gap.pattern]
        )
        return [one for some in found for one in some]

    def _middle(self, fills: Fills, index: int) -> Request[list[Fills]]:
        outer, tokenizer = self.search, self.search.tokenizer
        before, after = self._around(fills, index, 0, len(fills[index]))
        left = (outer.left + before).removesuffix(" ")  # the middle's first token takes that space
        prefix, suffix, middle = tokenizer.fim_tokens or ()
        prompt = [prefix, *tokenizer.encode(left).tokens, suffix, *tokenizer.encode(after).tokens, middle]
        if not after or len(prompt) + 1 >= outer.engine.window:
            return []
        effort = Effort(outer.effort.level - 1, outer.effort.suggestions)
        search = Search(
            outer.engine, outer.trie, (outer.left + before)[len(left) :], effort, Boundary.END_OF_TEXT
        )
        search.stem = outer.trie.root.extend(prompt)
        search.stem.logprob = 0.0  # the prompt needs no score, and so no logits
        found = yield from search_gaps(search, [self.gaps[index]], [""])
        return [*self._replaced(fills, index, (one.fills[0] for one in found[: effort.wanted]))]

    def _replaced(self, fills: Fills, index: int, others: Iterable[str]) -> Iterator[Fills]:
        longest = self.gaps[index].max_tokens
        for other in others:
            if len(self.search.tokenizer.encode(" " + other).tokens) <= longest:
                yield (*fills[:index], other, *fills[index + 1 :])


def _movable(gap: Gap, fill: str) -> list[tuple[int, int]]:
    if gap.ends_a_word:
        return [match.span() for match in regex.finditer(WORD, fill)]
    return [] if gap.pattern is None or gap.is_line or gap.is_sentence else [(0, len(fill))]


def relative_error(particles: Iterable[Finalist]) -> float:
    """The standard error of the particles' total, over that total (Horvitz and Thompson 1952).

    A particle's correction is one over the probability that it was kept. They are taken to be independent.
    """
    return math.sqrt(
        math.fsum(math.exp(2 * one.log_share) * -math.expm1(-one.correction) for one in particles)
    )
