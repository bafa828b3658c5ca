"""Perplexities: left to right, and on AC-GPT's conditional queries with and without the future."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import pairwise
from random import Random
from statistics import fmean, variance

from bothways.corpus.packing import Piece
from bothways.decode.decoder import Decoder
from bothways.decode.jobs import Job, both, run_jobs, together
from bothways.decode.queries import Layouts, token_logprobs
from bothways.errors import unless_failed
from bothways.evaluation.measured import Measured
from bothways.methods import Denoising, conditioning

QUERIES: dict[str, Callable[[int, Random], set[int]]] = {
    "train": conditioning.blocks,
    "infill": conditioning.infill,
    "gap": conditioning.short_gaps,
}
LARGEST_EXPONENT = 700  # beyond it a float overflows


def perplexity(decoder: Decoder, windows: Iterable[Piece], seed: int, draws: int) -> Measured:
    """Exact, except that a diffusion model gives a bound, which is a mean over random maskings."""
    method = decoder.method

    def job(number: int, window: Piece) -> Job[tuple[float, float, int, int]]:
        if isinstance(method, Denoising):
            example, bounds = decoder.example(window.tokens, window.prompt), []
            chance = Random(f"{seed}:{number}")
            layouts = [method.bound(example, chance) for _ in range(draws)]
            yield [Layouts(layouts, lambda built, rows: bounds.append(float(built.logprob(rows))))]
            logprob, spread = fmean(bounds), variance(bounds) / draws
        elif not method.stays_causal:
            parts, layouts = [], method.likelihood(decoder.example(window.tokens, window.prompt))
            yield [Layouts(layouts, lambda built, rows: parts.append(float(built.logprob(rows))))]
            logprob, spread = math.fsum(parts), 0.0
        else:
            logprob, spread = math.fsum((yield from _left_to_right(decoder, window))), 0.0
        response = window.tokens[window.prompt :]
        # SentencePiece's space before a document is not a byte of it.
        size = len(decoder.vocabulary.spell(response)) - len(decoder.vocabulary.lead) * window.opens
        return -logprob, spread, len(response), size

    outcomes = [*map(unless_failed, run_jobs(decoder, (job(*numbered) for numbered in enumerate(windows))))]
    nats, spread, tokens, size = (math.fsum(column) for column in zip(*outcomes, strict=True))
    to_bits = 1 / math.log(2) / max(1, size)
    metrics = {"perplexity": exp_of_mean(nats, tokens), "bits_per_byte": nats * to_bits}
    if not isinstance(method, Denoising):
        return Measured(metrics)
    error = math.sqrt(spread)
    errors = {"perplexity": metrics["perplexity"] * error / tokens, "bits_per_byte": error * to_bits}
    return Measured(metrics, bound=True, standard_errors=errors)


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
    return {name: exp_of_mean(nats[name], count) for name, count in counts.items()}


def _left_to_right(decoder: Decoder, window: Piece) -> Job[list[float]]:
    tokens, prompt = window.tokens, window.prompt
    if not decoder.method.stays_causal:
        return (yield from token_logprobs(decoder, tokens, range(prompt), range(prompt, len(tokens))))
    tree = decoder.new_tree()
    path = tree.root.extend(tokens).path()
    tree.score(path[-1:])
    yield [tree]
    return [node.logprob - before.logprob for before, node in pairwise(path[prompt:])]


def exp_of_mean(nats: float, tokens: float) -> float:
    return math.exp(min(nats / tokens, LARGEST_EXPONENT))
