"""`score`: the surprisal of each word of a text, from the left and among its rivals."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from bothways import limits
from bothways.config import FillSettings, ScoreSettings
from bothways.engine.engine import token_logprobs
from bothways.engine.reductions import seed_for
from bothways.engine.scheduler import Request, failing, gather
from bothways.errors import BothwaysError
from bothways.inference.candidates import (
    LOCAL_CONTEXT,
    Effort,
    LeftContext,
    Search,
    Selector,
    around,
    beginning,
)
from bothways.inference.conditional import NOT_CONDITIONAL
from bothways.inference.markup import (
    Gap,
    Offsets,
    ScoreInput,
    Template,
    character_gap,
    is_unspaced,
    nonspace_gap,
    word_gap,
    word_offsets,
)
from bothways.inference.masked import masked_fill, masked_scores
from bothways.inference.search import Posterior, relative_error, search_gaps
from bothways.inference.surprisal import BITS, Boundary, TokenScores, first_token, left_scores
from bothways.llm import LLM
from bothways.model.tokenizer import Encoding
from bothways.results import Alternative, BothKind, Region, ScoreResult, Span, Word

# A word among its rivals: all the texts that differ from the given one in that word alone.
#
# A word's two-sided probability is its text's share of their total. A causal model cannot sum over them all,
# so a search finds the likeliest, and importance sampling estimates the rest. A model that conditions on
# later tokens needs no search, but must be told how many tokens the word has.

T = TypeVar("T")
Surprisals = dict[Offsets, float]

WORDS_AT_ONCE = 6  # their searches share forward passes
REACH_DIVISOR = 2  # every word pays for its suffix, so words read less of it than gaps do
TOLERANCE = 0.4  # bits of standard error, above which a word gets more effort
WIDEST_PASS = 2_048  # tokens from the first masked one to the last; the attention mask is quadratic


@dataclass(frozen=True)
class TwoSided:
    bits: float | None = None
    error: float | None = None
    likeliest: Sequence[Alternative] = ()


def for_each(
    places: Sequence[Offsets], request: Callable[[int, int], Request[T]]
) -> Request[dict[Offsets, T]]:
    results: list[T] = []
    for first in range(0, len(places), WORDS_AT_ONCE):
        results += yield from gather([request(*place) for place in places[first : first + WORDS_AT_ONCE]])
    return dict(zip(places, results, strict=True))


class Rivals:
    """Searches in place of the words of one text, which must be asked about in order."""

    def __init__(self, engine: LLM, text: str, effort: int) -> None:
        self._engine, self._text, self._effort = engine, text, effort
        self.context = LeftContext(engine, LOCAL_CONTEXT)

    def estimate(self, start: int, end: int, listed: int) -> Request[TwoSided]:
        """It is empty for a word that is too long, or that does not fit the window with its context."""
        engine, actual, effort = self._engine, self._text[start:end], Effort(self._effort, max(1, listed))
        length = len(engine.tokenizer.encode(actual).tokens) + 1
        if len(actual.split()) > limits.GAP_WORDS or length > engine.window // 2:
            return TwoSided()
        gap = self._gap_for(actual)
        reach = min(effort.reach // REACH_DIVISOR, engine.window // 4)
        right, right_tokens = beginning(engine, self._text[end:], reach)
        left = self.context.ending_with(self._text[:start], max(length, gap.max_tokens) + right_tokens)

        search = Search(engine, self.context.trie, left, replace(effort, purpose="total"))
        best = [particle.fills for particle in (yield from search_gaps(search, [gap], [right], [(actual,)]))]
        if (actual,) not in best:
            return TwoSided()
        selector = Selector(seed_for(left + actual + right, 0))  # so that a text always gets the same values
        particles = yield from Posterior(search, [gap], [right]).particles(
            best, effort, selector, TOLERANCE / BITS
        )
        written = next(particle for particle in particles if particle.fills == (actual,))
        likeliest = _likeliest(
            (Alternative(particle.fills[0], particle.probability) for particle in particles), listed
        )
        return TwoSided(max(0.0, -written.log_share * BITS), relative_error(particles) * BITS, likeliest)

    def next_words(self, start: int, end: int, count: int) -> Request[list[Alternative]]:
        """Each has the probability that `left` would give it before a space."""
        engine, actual = self._engine, self._text[start:end]
        is_spaced = not is_unspaced(actual)
        gap = self._gap_for("word" if is_spaced else actual)
        left = self.context.ending_with(self._text[:start], gap.max_tokens)
        ending = Boundary.SPACE if is_spaced else Boundary.NONE
        search = Search(engine, self.context.trie, left, Effort(self._effort, count), ending)

        tail = search.start.text
        given = search.stem.extend(engine.tokenizer.encode(tail.rstrip()).tokens)
        if tail.strip() and (space := tail[len(tail.rstrip()) :]):
            given = search.followed_by(given, Boundary.SPACE if space[0] == " " else Boundary.WHITE_SPACE)
        search.trie.score([given])
        found = yield from search_gaps(search, [gap], [""])
        return [
            Alternative(particle.fills[0], min(1.0, math.exp(particle.weight - given.logprob)))
            for particle in found[:count]
        ]

    def _gap_for(self, actual: str) -> Gap:
        characters = min(len(actual), limits.GAP_CHARACTERS)
        gap = (
            character_gap(characters, characters)
            if is_unspaced(actual)
            else nonspace_gap(len(actual.split()))
        )
        return replace(gap, max_tokens=min(gap.max_tokens, self._engine.window // 2))


def masked_alternatives(
    engine: LLM, text: str, start: int, end: int, settings: FillSettings
) -> Request[list[Alternative]]:
    """Each has its probability given its length, as the word itself has."""
    actual = text[start:end]
    words, characters = len(actual.split()), len(actual)
    if words > limits.GAP_WORDS or characters > limits.GAP_CHARACTERS:
        return []
    gap = character_gap(characters, characters) if is_unspaced(actual) else word_gap(words, words)
    found = yield from masked_fill(engine, Template(text, (text[:start], text[end:]), (gap,)), settings)
    return [Alternative(fill.gaps[0], math.exp(fill.logprob)) for fill in found.fills]


def with_actual(likeliest: Sequence[Alternative], actual: str, bits: float, count: int) -> list[Alternative]:
    """That many of the likeliest, and the actual word after them if it is not among them."""
    written = Alternative(actual, 2**-bits)
    listed = _likeliest(
        [written, *(alternative for alternative in likeliest if alternative.word != actual)], count
    )
    return listed if written in listed else [*listed, written]


def _likeliest(words: Iterable[Alternative], count: int) -> list[Alternative]:
    return sorted(words, key=lambda alternative: -alternative.probability)[:count]


def given_length(
    engine: LLM, text: str, encoding: Encoding, words: list[Offsets], spans: list[Offsets]
) -> Request[tuple[Surprisals, Surprisals]]:
    """Each word is masked alone. The spans are masked together, so theirs add up to a joint surprisal."""
    alone = yield from for_each(words, lambda *word: _masked_surprisals(engine, text, encoding, [word]))
    for_words = {word: surprisals[word] for word, surprisals in alone.items()}
    return for_words, (yield from _masked_surprisals(engine, text, encoding, spans))


def _masked_surprisals(
    engine: LLM, text: str, encoding: Encoding, masked: list[Offsets]
) -> Request[Surprisals]:
    owner: dict[int, Offsets] = {}
    for start, end in masked:
        for index in range(first_token(text, encoding, start), bisect_left(encoding.starts, end)):
            owner.setdefault(index, (start, end))  # a token that two spans share counts once
    bits = dict.fromkeys(masked, 0.0)
    for run in _runs_within(sorted(owner), min(WIDEST_PASS, engine.window * 3 // 4)):
        window = around(engine, run[0], run[-1] + 1, len(encoding.tokens))
        assert window is not None
        # Spans of earlier runs are given, as they would be in one long forward pass.
        given = [index - window.start for index in window if index < run[0] or index not in owner]
        asked = [index - window.start for index in run]
        logprobs = yield from token_logprobs(
            engine, encoding.tokens[window.start : window.stop], given, asked
        )
        for index, logprob in zip(run, logprobs, strict=True):
            bits[owner[index]] -= logprob * BITS
    return bits


def _runs_within(indices: list[int], reach: int) -> list[list[int]]:
    runs: list[list[int]] = []
    for index in indices:
        if not runs or index - runs[-1][0] >= reach:
            runs.append([])
        runs[-1].append(index)
    return runs


# Scoring the words, regions and spans of a text: which tokens each one has, and which measures it gets.


@dataclass
class Place:
    """A word, a region or a span. Its offsets count the context too."""

    start: int
    end: int
    tokens: range
    left: float | None = None
    both: TwoSided = TwoSided()
    next: list[Alternative] | None = None

    @property
    def offsets(self) -> Offsets:
        return self.start, self.end


class TextScorer:
    def __init__(self, engine: LLM, score_input: ScoreInput, settings: ScoreSettings) -> None:
        self._engine, self._input, self._settings = engine, score_input, settings
        self._text, self._shift = score_input.context + score_input.text, len(score_input.context)
        self._encoding = engine.tokenizer.encode(self._text)
        if not self._encoding.tokens:
            raise BothwaysError(
                "The tokenizer has no tokens for this text", "use a model that covers its script"
            )
        self._first = first_token(self._text, self._encoding, self._shift)
        self._skipped = max(self._first, 0 if settings.bos else 1)  # how many tokens get no score

        if score_input.regions is None:
            words = self._shifted(word_offsets(score_input.text, settings.punctuation))
            self._words = [self._place(*word) for word in _merge_shared_tokens(words, self._encoding)]
        else:
            self._words = list(self._regions(self._shifted(score_input.regions)))
        self._rows = [] if settings.spans_only else self._words
        self._spans = [self._place(*_trimmed(self._text, *span)) for span in self._shifted(score_input.spans)]
        # With no BOS, nothing predicts the first token.
        self._scored = [
            place for place in (*self._rows, *self._spans) if settings.bos or place.tokens.start > 0
        ]

    @property
    def _both_kind(self) -> BothKind | None:
        if self._engine.is_masked:
            return "pseudo_log_likelihood"
        if self._settings.left_only:
            return None
        # A model that is no longer causal needs a forward pass of its own for each token of a search.
        method = self._engine.method
        return (
            "given_length"
            if method.sees_ahead and (self._settings.fast or not method.stays_causal)
            else "estimate"
        )

    def score(self) -> Request[ScoreResult]:
        scores = yield from self._masked() if self._engine.is_masked else self._causal()
        word_ends = [word.end for word in self._words]
        return ScoreResult(
            input=self._input.input,
            text=self._input.text,
            logprob=scores.before[-1] - scores.before[self._skipped],
            words=[self._word(place, scores) for place in self._rows],
            spans=[
                Span(
                    self._text[span.start : span.end],
                    word_index=bisect_right(word_ends, span.start),
                    **self._measures(span, scores),
                )
                for span in self._spans
            ],
            both_kind=self._both_kind,
            windowed=len(self._encoding.tokens) >= self._engine.window,
            logprob_kind="pseudo_log_likelihood" if self._engine.is_masked else "causal",
            word_count=len(self._words),
            token_count=len(self._encoding.tokens) - self._skipped,
        )

    def _causal(self) -> Request[TokenScores]:
        engine, settings, text = self._engine, self._settings, self._text
        searched = sorted(
            {word.offsets for word in self._scored if self._both_kind == "estimate" or settings.alternatives}
        )
        engine.expected_tokens += 2 * len(searched) * Effort(settings.effort).usual_tokens
        rivals = Rivals(engine, text, settings.effort)
        shared = rivals.context.trie if searched else None
        scores = yield from left_scores(engine, text, self._encoding, self._skipped, settings.bos, shared)

        def estimate(start: int, end: int) -> Request[TwoSided]:
            if end < len(text):
                return (yield from rivals.estimate(start, end, settings.alternatives))
            # With nothing after a word, its two sides are its left side.
            bits = scores.surprisal(self._place(start, end).tokens, word_ending=True)
            listed = (
                (yield from rivals.next_words(start, end, settings.alternatives))
                if settings.alternatives
                else []
            )
            return TwoSided(bits, 0.0, listed)

        estimates = yield from for_each(searched, estimate)
        for place in self._scored:
            place.left = scores.surprisal(place.tokens, settings.word_ending) if place.tokens else None
            place.both = self._listing_actual(place, estimates.get(place.offsets, TwoSided()))
        if self._both_kind == "given_length":
            yield from self._given_length()
        if settings.next:
            places = sorted({word.offsets for word in self._scored})
            listing = partial(Rivals(engine, text, settings.effort).next_words, count=settings.next)
            likeliest = yield from for_each(places, listing)
            for place in self._scored:
                place.next = likeliest[place.offsets]
        return scores

    def _given_length(self) -> Request[None]:
        kinds = [
            [place for place in places if place.left is not None] for places in (self._rows, self._spans)
        ]
        offsets = [[place.offsets for place in places] for places in kinds]
        surprisals = yield from given_length(self._engine, self._text, self._encoding, *offsets)
        for places, bits in zip(kinds, surprisals, strict=True):
            for place in places:
                place.both = replace(place.both, bits=bits[place.offsets], error=None)

    def _masked(self) -> Request[TokenScores]:
        engine, settings, tokens = self._engine, self._settings, self._encoding.tokens
        scores = yield from masked_scores(engine, self._text, tokens, self._skipped)
        # The probability of the unknown token says nothing about the word that it hides.
        known = [
            word
            for word in self._scored
            if word.tokens and all(tokens[at] != engine.tokenizer.unknown for at in word.tokens)
        ]
        likeliest: dict[Offsets, list[Alternative]] = {}
        if settings.alternatives:
            asked = FillSettings(n=settings.alternatives, effort=settings.effort)
            listing = partial(masked_alternatives, engine, self._text, settings=asked)
            likeliest = yield from for_each([word.offsets for word in known], listing)
        for place in known:
            bits = scores.surprisal(place.tokens, False)
            place.both = self._listing_actual(place, TwoSided(bits, None, likeliest.get(place.offsets, ())))
        return scores

    def _listing_actual(self, place: Place, estimate: TwoSided) -> TwoSided:
        if estimate.bits is None or not (count := self._settings.alternatives):
            return estimate
        actual = self._text[place.start : place.end]
        return replace(estimate, likeliest=with_actual(estimate.likeliest, actual, estimate.bits, count))

    def _word(self, place: Place, scores: TokenScores) -> Word:
        text, encoding, measures = self._text, self._encoding, self._measures(place, scores)
        if self._input.regions is None:
            return Word(text[place.start : place.end], **measures)
        touching = range(bisect_right(encoding.ends, place.start), bisect_left(encoding.starts, place.end))
        outside = (
            text[encoding.starts[at] : place.start] + text[place.end : encoding.ends[at]] for at in touching
        )
        return Region(text[place.start : place.end], shares_token=any(map(str.strip, outside)), **measures)

    def _measures(self, place: Place, scores: TokenScores) -> dict[str, Any]:
        both = place.both
        first_token = max(place.tokens.start, bisect_right(self._encoding.ends, place.start))
        is_predicted = (both.bits if self._engine.is_masked else place.left) is not None
        return {
            "start": place.start - self._shift,
            "end": place.end - self._shift,
            "left": place.left,
            "both": both.bits,
            "entropy": scores.entropy[first_token] if is_predicted else None,
            "rank": scores.rank[first_token] if is_predicted else None,
            "both_error": both.error,
            "next": place.next,
            "alternatives": list(both.likeliest) or None,
        }

    def _shifted(self, offsets: list[Offsets]) -> list[Offsets]:
        return [(start + self._shift, end + self._shift) for start, end in offsets]

    def _place(self, start: int, end: int) -> Place:
        first = first_token(self._text, self._encoding, start)
        return Place(start, end, range(first, bisect_left(self._encoding.starts, end)))

    def _regions(self, regions: list[Offsets]) -> Iterator[Place]:
        """A token counts for the region in which it begins, so the regions add up to the text."""
        first = self._first
        for start, end in regions:
            tokens = range(first, max(first, bisect_left(self._encoding.starts, end)))
            yield Place(start, end, tokens)
            first = tokens.stop


def _trimmed(text: str, start: int, end: int) -> Offsets:
    inside = text[start:end]
    return end - len(inside.lstrip()), start + len(inside.rstrip())


def _merge_shared_tokens(words: list[Offsets], encoding: Encoding) -> list[Offsets]:
    """A token's probability cannot be divided, so words that share one become one row."""
    merged = words[:1]
    for start, end in words[1:]:
        first = bisect_right(encoding.ends, start)
        if first < len(encoding.starts) and encoding.starts[first] < merged[-1][1]:
            merged[-1] = (merged[-1][0], end)
        else:
            merged.append((start, end))
    return merged


def score(engine: LLM, score_input: ScoreInput, settings: ScoreSettings) -> Request[ScoreResult]:
    return (yield from TextScorer(engine, score_input, settings).score())


def score_all(
    engine: LLM, score_inputs: Iterable[ScoreInput | BothwaysError], settings: ScoreSettings
) -> Iterator[ScoreResult | BothwaysError]:
    return engine.run(score_requests(engine, score_inputs, settings))


def score_requests(
    engine: LLM, score_inputs: Iterable[ScoreInput | BothwaysError], settings: ScoreSettings
) -> Iterator[Request[ScoreResult]]:
    from_the_left = {"--left-only": settings.left_only, "--next": settings.next, "--no-bos": not settings.bos}
    for flag, is_given in from_the_left.items():
        if is_given and engine.is_masked:
            raise BothwaysError(
                "A masked model does not read from left to right", f"drop {flag}, or use a causal model"
            )
    if settings.fast and not engine.method.sees_ahead:
        raise BothwaysError(*NOT_CONDITIONAL)
    if not (settings.bos or engine.method.stays_causal):
        raise BothwaysError("This run needs its beginning-of-text token", "drop --no-bos")
    return (
        failing(score_input)
        if isinstance(score_input, BothwaysError)
        else score(engine, score_input, settings)
        for score_input in score_inputs
    )
