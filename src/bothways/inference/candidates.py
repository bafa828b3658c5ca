"""What all the stages of a search share: its widths, its context, and its candidates."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from random import Random
from typing import Literal, TypeVar

from torch import Tensor

from bothways.config import DEFAULT_EFFORT
from bothways.engine.reductions import exponential_noise
from bothways.engine.scheduler import Request
from bothways.engine.trie import Node, TokenTrie
from bothways.errors import BothwaysError
from bothways.inference.markup import Gap, Template, attach, word_start
from bothways.inference.surprisal import Boundary, BoundaryLogprob
from bothways.llm import LLM

# How wide a search is: one table, which each level of effort scales.

STAGES = (1, 2, 4, 7, 12)  # candidates are pruned after this many tokens of the suffix


@dataclass(frozen=True)
class Widths:
    """Counts of tokens or candidates, and margins in nats behind the best so far."""

    first: int  # the beam at a gap's first token
    per_word: int  # while a short phrase still lacks a word
    later: int  # after that
    margin: float  # of an unfinished fill
    reserve: int  # more last words, each time that the beam goes back because none explains the suffix
    reserve_margin: float
    survivors: tuple[int, ...]  # after each stage
    stage_margins: tuple[float, ...]
    run_on: int = 64  # tokens that reach into the known letters of a word
    seeds: int = 160  # whole words from the suffix


# fmt: off
TABLE = {
    #                first  per word  later  margin  reserve, margin  survivors             their margins
    "word":    Widths( 24,      0,      8,     2,      96,     3,    (96, 36, 12, 8, 3),   (6, 7, 4, 4, 4)),
    "phrase":  Widths( 48,    128,     16,     2,       0,     0,    (64, 32, 16, 8, 6),   (6, 4, 4, 4, 4)),
    "text":    Widths( 48,      0,     16,     2,      32,     3,    (32, 16, 8, 6, 3),    (6, 4, 4, 4, 4)),
    "line":    Widths( 48,      0,     16,     9,       0,     0,    (96, 96, 96, 12, 8),  (14,) * 5),
    # For a total, which needs every word with a large share and not only the best.
    "total":   Widths(640,    128,     24,     5,      96,     3,    (192, 96, 40, 20, 10), (9, 7, 7, 7, 7)),
    # A sampler with few particles would lean toward whatever the prefix likes.
    "sample":  Widths(128,    128,     32,     5,       0,     0,    (48, 32, 24, 16, 10), (6, 4, 4, 4, 4)),
}
# fmt: on
LONGEST_PHRASE = 3


@dataclass(frozen=True)
class Effort:
    """Each level doubles the counts, and widens the margins by half."""

    level: int = DEFAULT_EFFORT
    wanted: int = 1  # no count falls below the number of results to return
    purpose: Literal["best", "total", "sample"] = "best"

    def widths(self, gap: Gap) -> Widths:
        usual = TABLE[_kind(gap) if self.purpose == "best" else self.purpose]
        if gap.is_line:  # the line break after a line says little about its fit
            usual = replace(usual, margin=TABLE["line"].margin, stage_margins=TABLE["line"].stage_margins)
        widened = 1.5 ** (self.level - DEFAULT_EFFORT)
        return Widths(
            first=self._at_least_wanted(usual.first),
            per_word=self._at_least_wanted(
                usual.per_word if gap.min_words <= LONGEST_PHRASE else usual.later
            ),
            later=self._at_least_wanted(usual.later),
            margin=usual.margin * widened,
            reserve=self._scaled(usual.reserve),
            reserve_margin=usual.reserve_margin * widened,
            survivors=tuple(map(self._at_least_wanted, usual.survivors)),
            stage_margins=tuple(margin * widened for margin in usual.stage_margins),
            run_on=self._scaled(usual.run_on),
            seeds=self._scaled(usual.seeds),
        )

    @property
    def masked_beam(self) -> int:
        return self._scaled(8)

    @property
    def suggestions(self) -> int:
        """How many fills of a proposer, or of fill-in-the-middle, are rescored."""
        return self._scaled(8)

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

    def _scaled(self, count: int) -> int:
        return round(count * 2.0 ** (self.level - DEFAULT_EFFORT))

    def _at_least_wanted(self, count: int) -> int:
        return max(self._scaled(count), self.wanted)


def _kind(gap: Gap) -> str:
    if gap.is_line:
        return "line"
    return "word" if gap.max_words == 1 else "phrase" if 1 < gap.min_words <= LONGEST_PHRASE else "text"


# Cutting a text into pieces that fit the window: groups of nearby gaps, each with its context.

LOCAL_CONTEXT = 1024  # tokens before a gap, when the whole text cannot be used anyway
CHARACTERS_PER_TOKEN = 32  # an upper bound, to avoid tokenising more of a document than is needed
EXPECTED_GAP_TOKENS = 4


@dataclass(frozen=True)
class GapGroup:
    """Gaps that are searched together. The last literal stops where it can no longer help."""

    gaps: list[Gap]
    literals: list[str]
    tokens: int  # the most that the gaps and literals can take


def group_gaps(engine: LLM, template: Template, effort: Effort) -> list[GapGroup]:
    reach = min(effort.reach, engine.window // 4)
    groups: list[GapGroup] = []
    span, is_near = 0, False
    for index, (gap, literal) in enumerate(zip(template.gaps, template.literals[1:], strict=True)):
        gap = replace(gap, max_tokens=min(gap.max_tokens, engine.window // 2))
        near, count = beginning(engine, literal, reach)
        longest = max([gap.max_tokens, *(len(engine.tokenizer.encode(o).tokens) + 1 for o in gap.options)])
        span += EXPECTED_GAP_TOKENS + count
        if (
            is_near
            and span <= effort.joint_span
            and groups[-1].tokens + longest + count <= engine.window * 3 // 4
        ):
            earlier = groups.pop()
            between = [*earlier.literals[:-1], template.literals[index]]
            group = GapGroup([*earlier.gaps, gap], [*between, near], earlier.tokens + longest + count)
        else:
            group, span = GapGroup([gap], [near], longest + count), EXPECTED_GAP_TOKENS + count
        if index < len(template.gaps) - 1:
            # The space before a later gap belongs to that gap's first token; alone it would be noise.
            group.literals[-1] = near.rstrip(" ")
        groups.append(group)
        is_near = near == literal
    return groups


def beginning(engine: LLM, text: str, tokens: int) -> tuple[str, int]:
    """At most that many tokens from the start of a text, and how many they are."""
    text = text[: tokens * CHARACTERS_PER_TOKEN]
    starts = engine.tokenizer.encode(text).starts
    return (text, len(starts)) if len(starts) <= tokens else (text[: starts[tokens]], tokens)


class LeftContext:
    """The prefix of a series of gaps. It drops its start in large steps, so that its KV cache stays valid."""

    def __init__(self, engine: LLM, most: int) -> None:
        self.trie: TokenTrie = engine.new_trie()
        self._engine, self._most = engine, most
        self._start = 0

    def ending_with(self, left: str, reserved: int) -> str:
        """As much of `left` as leaves `reserved` tokens of the window. It belongs on `self.trie`."""
        room = max(1, min(self._most, self._engine.window - reserved - 2))
        start = max(self._start, len(left) - room * CHARACTERS_PER_TOKEN)
        starts = self._engine.tokenizer.encode(left[start:]).starts
        if len(starts) > room:
            start += starts[-max(1, room * 2 // 3)]
        if start != self._start:
            self._start, self.trie = start, self._engine.new_trie()
        return left[start:]


def continuing(engine: LLM, text: str) -> list[int]:
    """The tokens of a text that follows a gap, where SentencePiece must not put a space of its own."""
    tokenizer = engine.tokenizer
    if not tokenizer.prefix_space or not text:
        return tokenizer.encode(text).tokens
    encoding = tokenizer.encode("\n" + text)
    return encoding.tokens[bisect_right(encoding.ends, 1) :]


def around(engine: LLM, first: int, end: int, count: int) -> range | None:
    """The window of tokens for a conditional about tokens[first:end]. None if those alone are too many.

    Copies further ahead than in training only confuse a model, so this is the trained length if it can be.
    """
    if end - first >= engine.window:
        return None
    size = min(count, engine.window - 1, max(engine.trained_length, end - first + engine.trained_length // 2))
    start = max(0, min(first - (size - end + first) * 2 // 3, count - size))
    return range(start, start + size)


class NothingFitsError(BothwaysError):
    """The search ran to its end, and found no fill."""


def nothing_fits(first: int, last: int) -> BothwaysError:
    which = f"gap {first}" if first == last else f"gaps {first} to {last}"
    return NothingFitsError(
        f"Found nothing that fits {which}", "loosen the length, or raise --max-tokens or --effort"
    )


# Candidate fills, and the state that all the stages of a search share.
#
# A candidate is a text with its gaps filled so far, retokenised as a whole, so that its score does not depend
# on the tokens that first proposed it.

T = TypeVar("T")
Fills = tuple[str, ...]  # one for each gap
RETOKENISED_TOKENS = 48  # how far back from a gap its fill is allowed to change the tokens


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
        return self._rng.choices(
            range(len(weights)), [math.exp(weight - best) for weight in weights], k=count
        )


def floor_of(weights: Collection[float], margin: float, least: int) -> float:
    """`margin` below the best weight, but low enough to let `least` of them through."""
    if len(weights) < least:
        return -math.inf
    ranked = sorted(weights, reverse=True)
    return min(ranked[0] - margin, ranked[least - 1])


def log_total(weights: Collection[float]) -> float:
    best = max(weights)
    if best == -math.inf:
        return best
    return best + math.log(math.fsum(math.exp(weight - best) for weight in weights))


@dataclass(eq=False)
class Candidate:
    fills: Fills
    text: str  # from the search's stem through the literal after the last fill
    tokens: list[int]
    filled: int  # how many of the tokens reach the end of the last fill
    lookahead: int  # how many reach one token past it, and the end of its word
    stable: int  # how many the next gap cannot change
    correction: float = 0.0  # the importance weight, as a log, that it gained by surviving random pruning
    bonus: float = 0.0  # how much a hint from the suffix expects it to catch up, in nats
    pinned: bool = False
    nodes: list[Node] = field(default_factory=list)  # after each number of its tokens, as far as was needed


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
        self.log_kept = 0.0  # the share of the estimated total that the surviving candidates have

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
        in_word = bisect_left(encoding.starts, end + len(word_start(literal)))
        lookahead = min(max(bisect_right(encoding.ends, end) + 1, in_word), stable)
        return Candidate(
            (*before.fills, fill), text, encoding.tokens, filled, lookahead, stable, before.correction
        )

    def node(self, candidate: Candidate, length: int) -> Node:
        """One past its tokens is the ending."""
        nodes = candidate.nodes
        if length >= len(nodes):
            nodes += [] if nodes else [self.stem]
            for token in candidate.tokens[len(nodes) - 1 : length]:
                nodes.append(nodes[-1].child(token))
        return nodes[length] if length < len(nodes) else self.followed_by(nodes[-1], self.ending)

    def followed_by(self, node: Node, boundary: Boundary) -> Node:
        return node.followed_by(BoundaryLogprob(self.tokenizer), int(boundary))

    def weight(self, candidate: Candidate, length: int) -> float:
        return self.node(candidate, length).logprob + candidate.correction

    def weights(self, candidates: list[Candidate], lengths: list[int]) -> Request[list[float]]:
        """Score each candidate through that many of its tokens."""
        nodes = list(map(self.node, candidates, lengths))
        self.trie.score(nodes)
        if any(math.isnan(node.logprob) for node in nodes):
            yield [self.trie]
        return list(map(self.weight, candidates, lengths))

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
