"""`fill --fast`: gaps that all have a known number of tokens, as holes for a model that sees ahead."""

import codecs
import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, replace
from random import Random

from bothways.decode.chooser import log_total
from bothways.decode.decoder import Decoder
from bothways.decode.jobs import Job
from bothways.decode.known import Completion, Holes
from bothways.decode.markup import Template
from bothways.decode.windows import around, continuing
from bothways.results import Fill, FillResult
from bothways.settings import FillSettings

NARROWEST_BEAM = 8


@dataclass(frozen=True)
class _Hole:
    indices: range
    owed: bytes  # the space before the gap, which belongs to its first token


def fast_fill(
    decoder: Decoder, template: Template, settings: FillSettings, seed: int
) -> Job[FillResult | None]:
    """None if the text is not of that kind, or nothing fits, so that the search must do it."""
    counts = [gap.counted_tokens for gap in template.gaps]
    if not all(count is not None and len(count) == 1 for count in counts):
        return None
    whole, holes = _spelled(decoder, template, [count[0] for count in counts if count])
    if (view := around(decoder, holes[0].indices.start, holes[-1].indices.stop, len(whole))) is None:
        return None
    holes = [_Hole(range(h.indices.start - view.start, h.indices.stop - view.start), h.owed) for h in holes]
    hole_at = {index: hole for hole in holes for index in hole.indices}
    vocabulary = decoder.vocabulary

    def allows(tokens: list[int], index: int, token: int) -> bool:
        hole = hole_at[index]
        spelled = vocabulary.spell([*tokens[hole.indices.start : index], token])
        if not vocabulary.pieces[token] or not spelled.startswith(hole.owed) or spelled == hole.owed:
            return False
        try:
            codecs.utf_8_decode(spelled, "strict", index == hole.indices[-1])
        except UnicodeDecodeError:
            return False
        return True

    def as_fill(path: Completion) -> Fill:
        gaps = [vocabulary.spell(path.tokens[i] for i in h.indices)[len(h.owed) :].decode() for h in holes]
        text, offsets = template.render(gaps)
        return Fill(text, gaps, path.logprob, math.exp(path.logprob), offsets)

    search = Holes(
        decoder, whole[view.start : view.stop], set(range(len(view))) - set(hole_at), hole_at, Random(seed)
    )
    if settings.sample:
        fills = [*map(as_fill, (yield from search.sample(2 * settings.n, allows)))][: settings.n]
        return (
            FillResult(template.source, fills, len(view) < len(whole), True)
            if len(fills) == settings.n
            else None
        )
    paths = yield from search.best(max(NARROWEST_BEAM, 2 * settings.n), allows)
    # Tokens that the tokenizer would not have chosen can spell a fill of another length, or one twice.
    distinct = {
        fill.text: fill for fill in map(as_fill, reversed(paths)) if _has_lengths(decoder, fill, holes)
    }
    if not distinct:
        return None
    total = log_total([fill.logprob for fill in distinct.values()])
    best = sorted(distinct.values(), key=lambda fill: -fill.logprob)[: settings.n]
    fills = [replace(fill, probability=math.exp(fill.logprob - total)) for fill in best]
    return FillResult(template.source, fills, len(view) < len(whole), True)


def _spelled(decoder: Decoder, template: Template, counts: list[int]) -> tuple[list[int], list[_Hole]]:
    vocabulary, first = decoder.vocabulary, template.literals[0]
    tokens, holes = vocabulary.encode(first.removesuffix(" ")).tokens, []
    for number, count in enumerate(counts, 1):
        before, after = template.literals[number - 1 : number + 1]
        owed = b" " if before.endswith(" ") else b"" if tokens else vocabulary.lead
        holes.append(_Hole(range(len(tokens), len(tokens) + count), owed))
        tokens += [0] * count + continuing(
            decoder, after if number == len(counts) else after.removesuffix(" ")
        )
    return tokens, holes


def _has_lengths(decoder: Decoder, fill: Fill, holes: list[_Hole]) -> bool:
    spelled = decoder.vocabulary.encode(fill.text)
    return all(
        bisect_left(spelled.starts, end) - bisect_right(spelled.ends, start) == len(hole.indices)
        for (start, end), hole in zip(fill.offsets, holes, strict=True)
    )
