"""Filling gaps with a masked model: a joint beam search over whole words of any number of tokens.

A masked model must be told how many tokens a gap has, so each length is tried in turn, from the shortest.
Masks are filled from left to right, and each prediction sees those before it. That chain is a fill's
probability given its length, and so is the chain from right to left, but the model does not make the two
agree. A fill's `logprob` is their mean. Fills of different lengths compete through a prior.
"""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, cast

import regex
import torch

from bothways.config import FillSettings
from bothways.engine.layouts import PendingTexts
from bothways.engine.reductions import Distribution, Read, best_first, stacked
from bothways.engine.scheduler import Request, gather
from bothways.errors import BothwaysError
from bothways.inference.candidates import Effort, log_total
from bothways.inference.constraint import may_grow, whole_text
from bothways.inference.context import CHARACTERS_PER_TOKEN, around, continuing, nothing_fits
from bothways.inference.llm import LLM
from bothways.inference.template import Gap, Template
from bothways.inference.words import UNSPACED
from bothways.model.masked import MaskedRunner
from bothways.results import Fill, FillResult

TOKEN_PENALTY = (
    1.5  # nats for each token past a gap's fewest; accuracy on the tuning items is flat from 1 to 3
)
MOST_EXTRA_TOKENS = 8  # and one more for each word
FRUITLESS_LENGTHS = 2  # after this many in a row that place no fill, longer ones are not tried
TRIES = 2_000  # tokens examined after each path
SPACE_BEFORE_UNSPACED = regex.compile(f" (?={UNSPACED})")  # WordPiece makes a word of each such character

Query = tuple[tuple[int, ...], tuple[int, ...], int]  # tokens before a gap, those in it, and one to predict


@dataclass(frozen=True)
class Path:
    fills: tuple[str, ...] = ()
    logprob: float = 0.0
    weight: float = 0.0  # with the prior on lengths
    before: tuple[int, ...] = ()  # the tokens up to the gap that it has reached
    healed: bytes = b""  # the space that the gap's first token takes from those
    tokens: tuple[int, ...] = ()  # what it has put in that gap
    own: float = 0.0  # their part of `logprob`


class MaskedGap:
    """One gap of a template. Later gaps hold as few masks as they can."""

    def __init__(self, engine: LLM, template: Template, index: int, effort: Effort) -> None:
        self._engine, self._template, self._effort = engine, template, effort
        self._gap, self._mask = template.gaps[index], cast(MaskedRunner, engine.runner).mask
        self._after: list[int] = []
        for literal, later in zip(
            template.literals[index + 1 :], [*template.gaps[index + 1 :], None], strict=True
        ):
            self._after += continuing(
                engine, (literal.removesuffix(" ") if later else literal)[: self._reach]
            )
            self._after += [self._mask] * (self._fewest(later) if later else 0)
            if len(self._after) >= engine.window:
                break
        self.is_windowed = False

    def fill(self, earlier: list[Path], count: int, needed: int) -> Request[list[Path]]:
        """Up to `count` paths through this gap, best first. Longer fills compete for the first `needed`."""
        gap, starts = self._gap, [*map(self._entering, earlier)]
        if gap.pattern is None:
            return _best((yield from self._options(starts)), count)
        fewest, fruitless = self._fewest(gap), 0
        most = gap.max_tokens if gap.counted_tokens else fewest + MOST_EXTRA_TOKENS + (gap.max_words or 0)
        best: list[Path] = []
        for length in range(fewest, min(most, gap.max_tokens, self._engine.window // 2) + 1):
            floor = best[needed - 1].weight if len(best) >= needed else -math.inf
            beam = [replace(path, weight=path.weight - TOKEN_PENALTY * (length - fewest)) for path in starts]
            found = yield from self._of_length(beam, length, count, floor)
            best = _best([*best, *found], count)
            fruitless = 0 if not best or any(path in best for path in found) else fruitless + 1
            if fruitless == FRUITLESS_LENGTHS:
                break
        return best

    @property
    def _reach(self) -> int:
        return self._engine.window * CHARACTERS_PER_TOKEN

    def _fewest(self, gap: Gap) -> int:
        if gap.pattern is None:
            return min(len(self._engine.tokenizer.encode(" " + option).tokens) for option in gap.options)
        return gap.counted_tokens[0] if gap.counted_tokens else gap.min_words

    def _entering(self, path: Path) -> Path:
        tokenizer, text = self._engine.tokenizer, self._template.render(path.fills)[0][-self._reach :]
        # WordPiece begins a word in the same way after a space, after a bracket and at the start of a text.
        probe = tokenizer.to_bytes(tokenizer.encode(text[-1:].join(["a", "a"]) if text else "a").tokens)
        healed = b" " if probe.endswith(b" a") else b""
        return replace(path, before=(*tokenizer.encode(text.removesuffix(" ")).tokens,), healed=healed)

    def _of_length(self, beam: list[Path], length: int, count: int, floor: float) -> Request[list[Path]]:
        for left in reversed(range(length)):
            if not (beam := [path for path in beam if path.weight > floor]):
                return []
            logprobs = stacked(
                (yield from self._read([self._query(path, length, len(path.tokens)) for path in beam]))
            )
            longer = [
                self._extended(path, ranked, left, floor)
                for path, ranked in zip(beam, best_first(logprobs), strict=True)
            ]
            width = max(count, self._effort.masked_beam)
            beam = [*islice(heapq.merge(*longer, key=lambda path: -path.weight), width)]
        if length > 1 and beam:
            backward = yield from self._chains(beam, is_backward=True)
            beam = [_plus(path, (other - path.own) / 2) for path, other in zip(beam, backward, strict=True)]
        return [self._leaving(path, whole_text(self._spelled(path))) for path in beam]

    def _extended(
        self, path: Path, ranked: Iterator[tuple[Any, ...]], left: int, floor: float
    ) -> Iterator[Path]:
        pieces = self._engine.tokenizer.token_bytes
        for token, logprob in islice(ranked, TRIES):
            if path.weight + logprob <= floor:
                return
            if (
                token < len(pieces)
                and pieces[token]
                and (path.tokens or pieces[token].startswith(path.healed))
            ):
                longer = _plus(replace(path, tokens=(*path.tokens, token)), logprob)
                spelled = self._spelled(longer)
                if may_grow(self._gap, spelled, left) if left else self._gap.holds(whole_text(spelled)):
                    yield longer

    def _spelled(self, path: Path) -> bytes:
        tokenizer = self._engine.tokenizer
        spelled = tokenizer.to_bytes(path.tokens)[len(path.healed) :]
        if not tokenizer.prefix_space:
            return spelled
        text = SPACE_BEFORE_UNSPACED.sub("", spelled.decode(errors="surrogateescape"))
        return text.encode(errors="surrogateescape")

    def _options(self, starts: list[Path]) -> Request[list[Path]]:
        """Each option is scored in full, with no prior on its length."""
        engine = self._engine
        chosen = [
            (path, o, continuing(engine, path.healed.decode() + o))
            for path in starts
            for o in self._gap.options
        ]
        for _, option, tokens in chosen:
            if not 0 < len(tokens) <= engine.window // 2 or engine.tokenizer.unknown in tokens:
                raise BothwaysError(f"The model cannot read the option {option[:40]!r}", "shorten or drop it")
        paths = [replace(path, tokens=(*tokens,)) for path, _, tokens in chosen]
        chains = yield from gather([self._chains(paths, is_backward) for is_backward in (False, True)])
        return [
            self._leaving(_plus(path, (forward + backward) / 2), option)
            for (path, option, _), forward, backward in zip(chosen, *chains, strict=True)
        ]

    def _chains(self, paths: list[Path], is_backward: bool) -> Request[list[float]]:
        """The log probability of each path's tokens in the gap, as they are unmasked in that direction."""
        steps = [
            (self._query(path, len(path.tokens), at, is_backward), token)
            for path in paths
            for at, token in enumerate(path.tokens)
        ]
        queries = [*dict.fromkeys(query for query, _ in steps)]
        rows = dict(zip(queries, (yield from self._read(queries)), strict=True))
        logprobs = iter(
            torch.stack([rows[query].logprobs[rows[query].at, token] for query, token in steps]).tolist()
        )
        return [sum(islice(logprobs, len(path.tokens))) for path in paths]

    def _query(self, path: Path, length: int, at: int, is_backward: bool = False) -> Query:
        """That token of the gap is masked, with all that come after it in that direction."""
        masks = (self._mask,) * (at + 1 if is_backward else length - at)
        return path.before, (masks + path.tokens[at + 1 :] if is_backward else path.tokens[:at] + masks), at

    def _read(self, queries: list[Query]) -> Request[list[Distribution]]:
        rows: dict[Query, Distribution] = {}

        def text(query: Query) -> tuple[list[int], dict[int, Read]]:
            before, inside, at = query
            whole = [*before, *inside, *self._after]
            window = around(self._engine, len(before), len(before) + len(inside), len(whole))
            assert window is not None
            self.is_windowed |= len(window) < len(whole)
            read = Read(None, (0,), partial(rows.__setitem__, query))
            return whole[window.start : window.stop], {len(before) + at - window.start: read}

        yield [PendingTexts(map(text, queries))]
        return [rows[query] for query in queries]

    @staticmethod
    def _leaving(path: Path, fill: str) -> Path:
        return Path((*path.fills, fill), path.logprob, path.weight)


def _plus(path: Path, logprob: float) -> Path:
    return replace(path, logprob=path.logprob + logprob, weight=path.weight + logprob, own=path.own + logprob)


def _best(paths: list[Path], count: int) -> list[Path]:
    """A fill that has several tokenisations keeps its likeliest."""
    distinct: dict[tuple[str, ...], Path] = {}
    for path in sorted(paths, key=lambda path: -path.weight):
        distinct.setdefault(path.fills, path)
    return [*distinct.values()][:count]


def masked_fill(engine: LLM, template: Template, settings: FillSettings) -> Request[FillResult]:
    for gap in template.gaps:
        if gap.is_line or "" in gap.options:
            raise BothwaysError(
                "A masked model fills words, and cannot weigh a line, a sentence or an empty fill",
                "ask for words, as in ___{1,3}, or use a causal model",
            )
    effort = Effort(settings.effort)
    paths, is_windowed = [Path()], False
    for index, gap in enumerate(template.gaps):
        engine.expected_tokens += effort.usual_tokens
        count = max(settings.n, effort.masked_beam if gap.pattern else len(gap.options))
        masked = MaskedGap(engine, template, index, effort)
        needed = settings.n if index + 1 == len(template.gaps) else count
        paths = yield from masked.fill(paths[: max(settings.n, effort.masked_beam)], count, needed)
        if not paths:
            raise nothing_fits(index + 1, index + 1)
        is_windowed |= masked.is_windowed
    total = log_total([path.weight for path in paths])
    fills = [
        Fill(text, [*path.fills], path.logprob, math.exp(path.weight - total), offsets)
        for path in paths[: settings.n]
        for text, offsets in [template.render(path.fills)]
    ]
    return FillResult(template.source, fills, is_windowed, True, "given_length")
