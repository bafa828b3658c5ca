"""Candidate fills, and how a search narrows them down.

A candidate is a text with its gaps filled so far, retokenised as a whole, so that its score does not depend
on the tokens that first proposed it. The first few tokens after a gap settle most of a candidate's fate. So
candidates are scored along that suffix in stages, and fewer survive each stage (successive halving).
"""

import hashlib
import math
import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from random import Random
from typing import TypeVar

from torch import Tensor

from bothways.config import DEFAULT_EFFORT
from bothways.engine.reductions import exponential_noise
from bothways.engine.scheduler import Request
from bothways.engine.trie import Node, TokenTrie
from bothways.inference.boundaries import Boundary, BoundaryLogprob
from bothways.inference.llm import LLM
from bothways.inference.template import Gap, attach

T = TypeVar("T")
Fills = tuple[str, ...]  # one for each gap
RETOKENISED_TOKENS = 48  # how far back from a gap its fill is allowed to change the tokens
SUFFIX_TOKENS = 8  # of the text after a gap, which proposals look at
STAGES = (1, 2, 4, 7, 12)  # successive halving prunes after this many tokens of the suffix
# How many candidates survive before the first stage and after each, and how far behind the best they may be.
SURVIVORS = (96, 96, 36, 12, 8, 3)
SURVIVORS_OF_PHRASES = (64, 64, 32, 16, 8, 6)
SURVIVORS_IN_SAMPLING = (64, 48, 32, 24, 16, 10)
SURVIVORS_IF_THOROUGH = (192, 192, 96, 40, 20, 10)
HALVING_MARGINS = (6, 6, 4, 4, 4, 4)
MARGINS_OF_WORDS = (6, 6, 7, 4, 4, 4)
BONUS_TOKENS = 8  # a proposal's bonus has faded once this many tokens of the suffix are scored


@dataclass(frozen=True)
class Effort:
    """The widths of a search. Each level doubles them all. Margins are in nats below the best so far."""

    level: int = DEFAULT_EFFORT
    wanted: int = 1  # no width falls below the number of results to return
    is_sampling: bool = False  # a sampler with few particles would lean toward whatever the prefix likes
    is_thorough: bool = False  # for a total, which needs every word with a large share and not only the best

    def beam(self, gap: Gap, step: int) -> int:
        """The beam width at this token of a gap."""
        if self.is_sampling:
            width = 128 if step < gap.min_words <= 3 or step == 0 else 32
        elif self.is_thorough:
            width = 640 if step == 0 else 128 if step < gap.min_words <= 3 else 24
        elif step == 0:
            width = 24 if gap.max_words == 1 else 48
        elif step < gap.min_words <= 3:
            width = 128
        else:  # past its first token, a single word has few continuations
            width = 8 if gap.max_words == 1 else 16
        return max(self._scaled(width), self.wanted)

    def beam_margin(self, gap: Gap) -> float:
        """An unfinished fill this far behind a finished one is pruned."""
        # The line break after a line says little about its fit, so a short line sets a poor bar.
        return self._widened(9.0 if gap.is_line else 5.0 if self.is_sampling or self.is_thorough else 2.0)

    def wave(self, gap: Gap) -> int:
        """How many more last words the beam tries each time that it goes back."""
        return self._scaled(96 if gap.min_words == 1 else 128)

    def wave_margin(self, gap: Gap) -> float:
        return self._widened(3.0 if gap.min_words == 1 else 2.0)

    @property
    def seeds(self) -> int:
        return self._scaled(160)

    @property
    def masked_beam(self) -> int:
        return self._scaled(8)

    @property
    def suggestions(self) -> int:
        """How many fills of a proposer, or of fill-in-the-middle, are rescored."""
        return self._scaled(8)

    def survivors(self, gap: Gap, following: int) -> int:
        """How many candidates survive after predicting this many tokens of the suffix."""
        following -= 3 * gap.is_line
        widths = SURVIVORS_OF_PHRASES if 1 < gap.min_words <= 3 else SURVIVORS
        widths = (
            SURVIVORS_IN_SAMPLING
            if self.is_sampling
            else SURVIVORS_IF_THOROUGH
            if self.is_thorough
            else widths
        )
        return max(self._scaled(widths[bisect_right(STAGES, following)]), self.wanted)

    def halving_margin(self, gap: Gap, following: int) -> float:
        is_one_word = gap.max_words == 1 and not (self.is_sampling or self.is_thorough)
        usual = (MARGINS_OF_WORDS if is_one_word else HALVING_MARGINS)[
            bisect_right(STAGES, following)
        ] + 3 * self.is_thorough
        return self._widened(14.0 if gap.is_line else usual)

    @property
    def reach(self) -> int:
        """How many tokens after a gap can decide between its candidates."""
        return max(self._scaled(64), 32)

    @property
    def joint_span(self) -> int:
        """Gaps are searched together as long as they lie within this many tokens."""
        return max(self._scaled(256), 128)

    @property
    def usual_tokens(self) -> int:
        """Roughly how many tokens the model runs for one gap."""
        return self._scaled(250)

    def _scaled(self, width: int) -> int:
        return round(width * 2.0 ** (self.level - DEFAULT_EFFORT))

    def _widened(self, margin: float) -> float:
        return float(margin * 1.5 ** (self.level - DEFAULT_EFFORT))


class Selector:
    """Keeps a few of many. This is the only place where sampling differs from searching.

    To search, it keeps the best. To sample, it adds Exp(1) noise to each log weight, keeps the highest, and
    raises each survivor to the weight that it had to beat (priority sampling). Every item's expected weight
    is then unchanged, which makes the same beam a sequential Monte Carlo sampler.
    """

    def __init__(self, seed: int | None = None) -> None:
        """With a seed it samples, and without one it keeps the best."""
        self._rng = None if seed is None else Random(seed)

    @property
    def samples(self) -> bool:
        return self._rng is not None

    def perturbed(self, weight: float) -> float:
        return weight if self._rng is None else weight + self._rng.expovariate(1)

    def perturbed_rows(self, weights: Tensor) -> Tensor:
        """The same for [rows, vocabulary], on the device."""
        return weights if self._rng is None else exponential_noise(self._rng, weights).add_(weights)

    def keep(
        self, ranked: Iterable[tuple[float, float, T]], count: int, floor: float
    ) -> list[tuple[T, float]]:
        """Keep the first of (perturbed weight, weight, item) in falling order, each with its correction."""
        kept: list[tuple[float, T]] = []
        bar = floor
        for perturbed, weight, item in ranked:
            if perturbed < floor or len(kept) == count:
                bar = max(perturbed, floor)
                break
            kept.append((weight, item))
        return [(item, max(0.0, bar - weight) if self.samples else 0.0) for weight, item in kept]

    def draw(self, weights: Sequence[float], count: int) -> list[int]:
        assert self._rng is not None
        best = max(weights)
        return self._rng.choices(range(len(weights)), [math.exp(one - best) for one in weights], k=count)


def seed_for(text: str, seed: int | None) -> int:
    """A seed for each text, so that it gets the same samples alone as in a file."""
    if seed is None:
        return secrets.randbits(63)
    return int.from_bytes(hashlib.sha256(f"{seed}:{text}".encode()).digest()[:7])


def floor_of(weights: Sequence[float], margin: float, least: int) -> float:
    """`margin` below the best weight, but low enough to let `least` of them through."""
    if len(weights) < least:
        return -math.inf
    ranked = sorted(weights, reverse=True)
    return min(ranked[0] - margin, ranked[least - 1])


def log_total(weights: Sequence[float]) -> float:
    best = max(weights)
    return best + math.log(math.fsum(math.exp(weight - best) for weight in weights))


@dataclass(eq=False)
class Candidate:
    fills: Fills
    text: str  # from the search's stem through the literal after the last fill
    tokens: list[int]
    filled: int  # how many of the tokens reach the end of the last fill
    lookahead: int  # how many reach one token past it
    stable: int  # how many the next gap cannot change
    correction: float = 0.0  # the importance weight, as a log, that it gained by surviving random pruning
    bonus: float = 0.0  # how much the proposal from the suffix expects it to catch up, in nats
    pinned: bool = False


class Search:
    """The state that all the candidates for one group of gaps share."""

    def __init__(
        self, engine: LLM, trie: TokenTrie, left: str, effort: Effort, ending: Boundary = Boundary.NONE
    ) -> None:
        """`ending` is what must come after the last literal."""
        self.engine, self.trie, self.left, self.effort, self.ending = engine, trie, left, effort, ending
        self.tokenizer, self.selector = engine.tokenizer, Selector()
        self.stem, tail = self._split_prefix(left)
        self.start = Candidate((), tail, [], 0, 0, 0, pinned=True)
        self.log_kept = 0.0  # the share of the candidates' probability that has survived pruning

    def sampling(self, effort: Effort, selector: Selector) -> "Search":
        """A sampler for the same place, which finds in the trie all that this search has scored."""
        other = copy(self)
        other.effort, other.selector, other.log_kept = effort, selector, 0.0
        return other

    def candidate(
        self, before: Candidate, gap: Gap, fill: str, literal: str, is_last: bool
    ) -> Candidate | None:
        """`before` with one more gap filled, or None if that breaks a limit in tokens."""
        text = attach(before.text, fill, literal)
        encoding = self.tokenizer.encode(text)
        start, end = len(before.text), len(before.text) + len(fill)
        count, filled = len(encoding.tokens), bisect_left(encoding.starts, end)
        overlapping = filled - bisect_right(encoding.ends, start) if fill else 0
        if gap.counted_tokens is not None and overlapping not in gap.counted_tokens:
            return None
        if self.stem.position + count >= self.engine.window:
            return None
        stable = count + bool(self.ending) if is_last else max(filled, count - 1)
        lookahead = min(bisect_right(encoding.ends, end) + 1, stable)
        return Candidate(
            (*before.fills, fill), text, encoding.tokens, filled, lookahead, stable, before.correction
        )

    def node(self, candidate: Candidate, length: int) -> Node:
        """One past its tokens is the ending."""
        node = self.stem.extend(candidate.tokens[:length])
        return node if length <= len(candidate.tokens) else self.followed_by(node, self.ending)

    def followed_by(self, node: Node, boundary: Boundary) -> Node:
        return node.followed_by(BoundaryLogprob(self.tokenizer), int(boundary))

    def weight(self, candidate: Candidate, length: int) -> float:
        return self.node(candidate, length).logprob + candidate.correction

    def _split_prefix(self, left: str) -> tuple[Node, str]:
        """Split a long prefix where the rest tokenises the same alone, so only the rest is retokenised."""
        whole = self.tokenizer.encode(left)
        latest = len(whole.tokens) - RETOKENISED_TOKENS
        for index in range(latest, max(0, latest - RETOKENISED_TOKENS), -1):
            tail = left[whole.starts[index] :]
            if self.tokenizer.prefix_space:
                tail = tail.removeprefix(" ")
            if self.tokenizer.encode(tail).tokens == whole.tokens[index:]:
                return self.trie.root.extend(whole.tokens[:index]), tail
        return self.trie.root, left


def successive_halving(
    search: Search, gap: Gap, candidates: list[Candidate], is_last: bool
) -> Request[list[Candidate]]:
    """The candidates that survive every stage, each scored through its stable tokens."""
    effort = search.effort
    ahead = min(candidate.stable - candidate.filled for candidate in candidates)
    # A few options that a user listed each deserve an exact share.
    listed = gap.pattern is None and len(candidates) <= effort.survivors(gap, 0)
    for following in () if listed else STAGES:
        if following >= ahead or len(candidates) <= effort.wanted:
            break
        # Fills differ in length, so stages are measured back from the end that they share.
        lengths = [
            candidate.lookahead
            if following == 1
            else max(candidate.lookahead, candidate.stable - ahead + following)
            for candidate in candidates
        ]
        candidates = yield from _prune(search, gap, candidates, lengths, following)

    lengths = [candidate.stable for candidate in candidates]
    if is_last or listed:
        yield from _score(search, candidates, lengths)
        return candidates
    return (yield from _prune(search, gap, candidates, lengths, min(ahead, STAGES[2])))


def prefetch_halving(
    search: Search, gap: Gap, candidates: list[Candidate], is_last: bool
) -> Request[list[Candidate]]:
    """Run the stages only to leave their scores in the trie, where the real halving will find them."""
    return successive_halving(copy(search), gap, candidates, is_last)


def _score(search: Search, candidates: list[Candidate], lengths: list[int]) -> Request[list[float]]:
    nodes = list(map(search.node, candidates, lengths))
    search.trie.score(nodes)
    if any(math.isnan(node.logprob) for node in nodes):
        yield [search.trie]
    return [node.logprob + candidate.correction for node, candidate in zip(nodes, candidates, strict=True)]


def _prune(
    search: Search, gap: Gap, candidates: list[Candidate], lengths: list[int], following: int
) -> Request[list[Candidate]]:
    """Score each candidate through that many of its tokens, and keep the best."""
    effort, selector = search.effort, search.selector
    weights = yield from _score(search, candidates, lengths)
    priorities = [
        weight + bonus_decay(following) * d.bonus for d, weight in zip(candidates, weights, strict=True)
    ]
    drawn = (
        (selector.perturbed(priority), priority, candidate)
        for priority, candidate in zip(priorities, candidates, strict=True)
        if not (candidate.pinned and selector.samples)
    )
    ranked = sorted(drawn, key=lambda entry: -entry[0])
    floor = floor_of(weights, effort.halving_margin(gap, following), effort.wanted)
    corrections = dict(selector.keep(ranked, effort.survivors(gap, following), floor))

    kept = {d: weight for d, weight in zip(candidates, weights, strict=True) if d in corrections or d.pinned}
    if selector.samples:
        for candidate, correction in corrections.items():
            candidate.correction += correction
    else:  # those that are pruned are taken to keep the share that they had
        search.log_kept += log_total([*kept.values()]) - log_total(weights)
    return list(kept)


def bonus_decay(following: int) -> float:
    """How much of a bonus still counts once that many tokens of the suffix have really been scored."""
    return max(0.0, 1 - following / BONUS_TOKENS)
