"""Likelihoods of held-out text: left to right, on AC-GPT's conditional queries, and under a sampler.

The last shows what parallel decoding costs in quality and gains in time, and it needs no judge model.
"""

import math
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from random import Random
from statistics import fmean, variance
from typing import Any

import torch

from bothways import limits
from bothways.config import DECODING, DEFAULT_LENGTH, PROMPTED_LENGTH, GenerateSettings, TextTaskSettings
from bothways.data.packing import Chunk
from bothways.engine.engine import layout_logprobs, token_logprobs
from bothways.engine.scheduler import Request, gather, gather_pair
from bothways.errors import BothwaysError, unwrap
from bothways.evaluation.base import Measurement, Windows, has_learnt
from bothways.inference.conditional import ConditionalDecoder
from bothways.inference.generate import GenerationRequest, TokenPrompt, run_generations
from bothways.llm import LLM
from bothways.methods.acgpt import sample_blocks, sample_infill, sample_short_gaps, with_prompt
from bothways.model.load import load_model
from bothways.model.support import checked_runner
from bothways.report.terminal import Reporter

QUERIES: dict[str, Callable[[int, Random], set[int]]] = {
    "train": sample_blocks,
    "infill": sample_infill,
    "gap": sample_short_gaps,
}
LARGEST_EXPONENT = 700  # beyond it a float overflows
TIMED_WINDOWS = 4
PERPLEXITY_LENGTH = 1024
FEWEST_FOR_MAUVE = 20  # it makes a cluster for each ten texts, and needs two


def perplexity(engine: LLM, windows: Iterable[Chunk], seed: int, draws: int) -> Measurement:
    """Exact, except that a diffusion model gives a bound, which is a mean over random maskings."""
    method = engine.method

    def request(number: int, window: Chunk) -> Request[tuple[float, float, int, int]]:
        if not method.has_exact_likelihood:
            example, rng = (
                engine.example(window.tokens, window.prompt, window.bos),
                Random(f"{seed}:{number}"),
            )
            bounds = yield from layout_logprobs([method.likelihood_bound(example, rng) for _ in range(draws)])
            logprob, sampling_variance = fmean(bounds), variance(bounds) / draws
        elif not method.stays_causal:
            parts = yield from layout_logprobs(
                method.likelihood(engine.example(window.tokens, window.prompt, window.bos))
            )
            logprob, sampling_variance = math.fsum(parts), 0.0
        else:
            logprob, sampling_variance = math.fsum((yield from _left_to_right(engine, window))), 0.0
        response = window.tokens[window.prompt :]
        # SentencePiece's space before a document is not a byte of it.
        size = len(engine.tokenizer.to_bytes(response)) - len(engine.tokenizer.prefix_space) * window.opens
        return -logprob, sampling_variance, len(response), size

    outcomes = list(map(unwrap, engine.run(request(*numbered) for numbered in enumerate(windows))))
    nats, sampling_variance, tokens, size = (math.fsum(column) for column in zip(*outcomes, strict=True))
    to_bits = 1 / math.log(2) / max(1, size)
    metrics = {"perplexity": exp_of_mean(nats, tokens), "bits_per_byte": nats * to_bits}
    if method.has_exact_likelihood:
        return Measurement(metrics)
    error = math.sqrt(sampling_variance)
    errors = {"perplexity": metrics["perplexity"] * error / tokens, "bits_per_byte": error * to_bits}
    return Measurement(metrics, bound=True, standard_errors=errors)


def conditionals(engine: LLM, windows: Iterable[Chunk], seed: int) -> dict[str, float]:
    """Pooled over tokens. The queries depend only on the seed and the windows, so all models get the same."""
    engine.runner.require_layouts()
    nats: Counter[str] = Counter()
    counts: Counter[str] = Counter()

    def add(name: str, logprobs: list[float]) -> None:
        nats.subtract({name: math.fsum(logprobs)})
        counts[name] += len(logprobs)

    def request(number: int, window: Chunk) -> Request[None]:
        example, arranged = engine.example(window.tokens, window.prompt, window.bos), engine.method.arranged
        queries = []
        for name, draw in QUERIES.items():
            rng = Random(f"{seed}:{number}:{name}")
            given, asked = with_prompt(example, draw(len(window.tokens) - window.prompt, rng))
            queries.append((arranged(given, rng), arranged(asked, rng)))
        from_left, with_future = yield from gather_pair(
            _left_to_right(engine, window),
            gather([token_logprobs(engine, window.tokens, *query, window.bos) for query in queries]),
        )
        add("unconditional", from_left)
        for name, (_, asked), logprobs in zip(QUERIES, queries, with_future, strict=True):
            add(f"{name}_future", logprobs)
            add(f"{name}_no_future", [from_left[index - window.prompt] for index in asked])

    for outcome in engine.run(request(*numbered) for numbered in enumerate(windows)):
        unwrap(outcome)
    return {name: exp_of_mean(nats[name], count) for name, count in counts.items()}


def _left_to_right(engine: LLM, window: Chunk) -> Request[list[float]]:
    tokens, prompt = window.tokens, window.prompt
    if not engine.method.stays_causal:
        return (
            yield from token_logprobs(engine, tokens, range(prompt), range(prompt, len(tokens)), window.bos)
        )
    trie = engine.new_trie(window.bos)
    path = trie.root.extend(tokens).path()
    for before, node in pairwise(path[prompt:]):
        trie.read(before, node.edge())
    yield [trie]
    return [node.own_logprob for node in path[prompt + 1 :]]


def exp_of_mean(nats: float, tokens: float) -> float:
    return math.exp(min(nats / tokens, LARGEST_EXPONENT))


class TeacherForcedRequest(GenerationRequest):
    """The sampler picks which masks to commit as it always does, but each then gets the true token.

    The product of those tokens' probabilities is the exact likelihood of the text under that sampler.
    """

    def __init__(self, engine: LLM, window: Chunk, settings: GenerateSettings) -> None:
        settings = engine.with_own_passes(settings.replace(max_tokens=len(window.tokens) - window.prompt))
        super().__init__(
            engine, TokenPrompt.of_text(engine, window.tokens[: window.prompt], window.bos), settings
        )
        self.truth, self.logprob = window.tokens, 0.0

    def target(self, index: int) -> int:
        return self.truth[index]

    def choose(self, indices: Sequence[int], draws: Sequence[Sequence[float]]) -> dict[int, int]:
        true = {index: self.truth[index] for index in super().choose(indices, draws)}
        self.logprob += math.fsum(draws[indices.index(index)][2] for index in true)
        return true


def measure_decoding(engine: LLM, windows: Iterable[Chunk], settings: GenerateSettings) -> dict[str, float]:
    engine.sampler.check(settings)
    if settings.revise is not None:
        raise BothwaysError("A token that is written twice has no one probability", "drop --revise")
    timed: list[Chunk] = []

    def request(window: Chunk) -> Request[tuple[float, int, int]]:
        timed.extend([window][: TIMED_WINDOWS - len(timed)])
        forced = TeacherForcedRequest(engine, window, settings)
        yield from forced.run()
        return -forced.logprob, len(forced.generation.tokens) - window.prompt, forced.passes

    def totals(some: Iterable[Chunk]) -> list[float]:
        outcomes = map(unwrap, run_generations(engine, map(request, some), settings))
        return [math.fsum(column) for column in zip(*outcomes, strict=True)]

    def speed(window: Chunk) -> float:
        engine.scheduler.reset()  # or its prompt would be found in the KV pool
        started = time.perf_counter()
        return totals([window])[1] / (time.perf_counter() - started)

    nats, tokens, passes = totals(windows)
    speeds = sorted(map(speed, list(timed)))  # each alone, since a batch hides the latency
    return {
        "decoded_perplexity": exp_of_mean(nats, tokens),
        "tokens_per_pass": tokens / passes,
        "tokens_per_second": speeds[len(speeds) // 2],
    }


MEASURES: dict[str, Callable[[LLM, Windows, TextTaskSettings, GenerateSettings], Measurement]] = {
    "perplexity": lambda engine, cut, settings, _: perplexity(engine, cut, settings.seed, settings.draws),
    "conditionals": lambda engine, cut, settings, _: Measurement(conditionals(engine, cut, settings.seed)),
    "mauve": lambda engine, cut, settings, _: Measurement(mauve(engine, cut, settings.seed, settings.judge)),
    "decoding": lambda engine, cut, _, decoding: Measurement(
        measure_decoding(engine, cut, decoding), settings=decoding.model_dump(include=set(DECODING))
    ),
}


def measure_text(
    task: str,
    engine: LLM,
    settings: TextTaskSettings,
    decoding: GenerateSettings,
    has_prompts: bool,
    reporter: Reporter,
) -> Measurement:
    if settings.part == "test" and has_learnt(engine.record, engine.origin, settings):
        raise BothwaysError(
            f"{engine.name} was trained on the test part of {', '.join(map(str, settings.data))}",
            "measure it on other text, or train with --part train on the same data, read in the same way",
        )
    # Unless a length is given, only the model's window cuts a response short.
    whole = None if settings.length else min(engine.window - 1, limits.MEASURED_TOKENS)
    settings = settings.replace(length=settings.length or _usual_length(task, engine, has_prompts))
    cut = Windows(engine, settings, "test", example_length=whole)
    cut.require(FEWEST_FOR_MAUVE if task == "mauve" else 1, task)
    with reporter.progress(lambda: ("windows", cut.done, cut.total)):
        measured = MEASURES[task](engine, cut, settings, decoding)
    idle = {"judge": task != "mauve", "draws": not measured.bound}
    used = {name: value for name, value in settings.model_dump().items() if not idle.get(name)}
    return replace(
        measured, examples=cut.total, skipped=cut.corpus.skip_log.lines(), settings=used | measured.settings
    )


def _usual_length(task: str, engine: LLM, has_prompts: bool) -> int:
    if task == "perplexity":
        return min(PERPLEXITY_LENGTH, engine.window - 1)
    if engine.record is not None and not engine.method.is_drafter:
        return engine.trained_length
    return min(PROMPTED_LENGTH if has_prompts else DEFAULT_LENGTH, engine.window - 1)


# The quality of conditional samples, by MAUVE, which is 1 if they cannot be told from the data.


def mauve(engine: LLM, windows: Iterable[Chunk], seed: int, judge: str) -> dict[str, float]:
    """Each window keeps a prefix and a suffix, as in the infilling query, and its middle is sampled."""
    from mauve import compute_mauve

    engine.runner.require_layouts()
    device, tokenizer = engine.runner.device, engine.tokenizer
    loaded = load_model(judge, device, torch.float32)
    judge_runner, judge_tokenizer = checked_runner(loaded.model, loaded.tokenizer)

    def features(tokens: list[int]) -> Any:
        """A mean over the text. MAUVE's usual last token would lie in the suffix, which all texts share."""
        text = tokenizer.to_bytes(tokens).decode(errors="replace")
        ids = [judge_tokenizer.bos, *judge_tokenizer.encode(text).tokens][: judge_runner.context]
        with torch.no_grad():
            states = loaded.model.base_model(input_ids=torch.tensor([ids], device=device), use_cache=False)[0]
        return states[0, 1:].float().mean(0).cpu()

    def request(number: int, window: Chunk) -> Request[list[list[int]]]:
        rng, example = Random(f"{seed}:{number}"), engine.example(window.tokens, window.prompt)
        given, asked = with_prompt(example, sample_infill(len(window.tokens) - window.prompt, rng))
        with_future = ConditionalDecoder(engine, window.tokens, given, asked, rng).in_method_order()
        without = ConditionalDecoder(engine, window.tokens, set(range(asked[0])), asked, rng)
        drawn = yield from gather(
            [
                holes.sample(1, lambda _, __, token: bool(tokenizer.token_bytes[token]))
                for holes in (with_future, without)
            ]
        )
        # Only the middle is the model's, so every text ends with the true suffix.
        end = asked[-1] + 1
        return [window.tokens, *(path.tokens[:end] + window.tokens[end:] for [path] in drawn)]

    outcomes = engine.run(request(*numbered) for numbered in enumerate(windows))
    rows = [torch.stack(list(map(features, unwrap(texts)))) for texts in outcomes]
    true, *sampled = torch.stack(rows, dim=1).numpy()
    with _without_native_warnings():
        scores = [
            float(compute_mauve(p_features=true, q_features=sample, seed=seed % 2**30).mauve)
            for sample in sampled
        ]
    return dict(zip(("mauve", "mauve_no_future"), scores, strict=True))


@contextmanager
def _without_native_warnings() -> Iterator[None]:
    """faiss complains, from C, that ten points a cluster are few. That is MAUVE's own choice."""
    sys.stderr.flush()
    kept, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 2)
    try:
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)
        os.close(nowhere)
