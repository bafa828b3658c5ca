"""Perplexities: left to right, and on AC-GPT's conditional queries with and without the future."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import pairwise
from random import Random

from bothways.corpus.packing import Piece
from bothways.decode.decoder import Decoder
from bothways.decode.jobs import Job, both, run_jobs, together
from bothways.decode.queries import token_logprobs
from bothways.errors import unless_failed
from bothways.methods import conditioning

QUERIES: dict[str, Callable[[int, Random], set[int]]] = {
    "train": conditioning.blocks,
    "infill": conditioning.infill,
    "gap": conditioning.short_gaps,
}
LARGEST_EXPONENT = 700  # beyond it a float overflows


def perplexity(decoder: Decoder, windows: Iterable[Piece]) -> dict[str, float]:
    def job(window: Piece) -> Job[tuple[float, int, int]]:
        logprobs = yield from _left_to_right(decoder, window)
        size = len(decoder.vocabulary.spell(window.tokens[window.prompt :]))
        # SentencePiece's space before a document is not a byte of it.
        return -math.fsum(logprobs), len(logprobs), size - len(decoder.vocabulary.lead) * window.opens

    outcomes = [*map(unless_failed, run_jobs(decoder, map(job, windows)))]
    nats, tokens, size = (math.fsum(column) for column in zip(*outcomes, strict=True))
    return {"perplexity": _exp(nats / tokens), "bits_per_byte": nats / math.log(2) / max(1, size)}


def conditionals(decoder: Decoder, windows: Iterable[Piece], seed: int) -> dict[str, float]:
    """Pooled over tokens. The queries depend only on the seed and the windows, so all models get the same."""
    decoder.network.require_layouts()
    nats: Counter[str] = Counter()
    counts: Counter[str] = Counter()

    def add(name: str, logprobs: list[float]) -> None:
        nats.subtract({name: math.fsum(logprobs)})
        counts[name] += len(logprobs)

    def job(number: int, window: Piece) -> Job[None]:
        example, arranged = decoder.example(window.tokens, window.prompt), decoder.method.arranged
        queries = []
        for name, draw in QUERIES.items():
            chance = Random(f"{seed}:{number}:{name}")
            given, asked = conditioning.after_prompt(
                example, draw(len(window.tokens) - window.prompt, chance)
            )
            queries.append((arranged(given, chance), arranged(asked, chance)))
        from_left, with_future = yield from both(
            _left_to_right(decoder, window),
            together([token_logprobs(decoder, window.tokens, *query) for query in queries]),
        )
        add("unconditional", from_left)
        for name, (_, asked), logprobs in zip(QUERIES, queries, with_future, strict=True):
            add(f"{name}_future", logprobs)
            add(f"{name}_no_future", [from_left[index - window.prompt] for index in asked])

    for outcome in run_jobs(decoder, (job(*numbered) for numbered in enumerate(windows))):
        unless_failed(outcome)
    return {name: _exp(nats[name] / count) for name, count in counts.items()}


def _left_to_right(decoder: Decoder, window: Piece) -> Job[list[float]]:
    tokens, prompt = window.tokens, window.prompt
    if not decoder.method.stays_causal:
        return (yield from token_logprobs(decoder, tokens, range(prompt), range(prompt, len(tokens))))
    tree = decoder.new_tree()
    path = tree.root.extend(tokens).path()
    tree.score(path[-1:])
    yield [tree]
    return [node.logprob - before.logprob for before, node in pairwise(path[prompt:])]


def _exp(mean: float) -> float:
    return math.exp(min(mean, LARGEST_EXPONENT))
