"""What drafts gain on a model's own greedy answers: tokens in a pass, and speed by the clock."""

import time
from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING

from bothways.config import OWN_SAMPLES, AnswerSettings, DataSettings, GenerateSettings
from bothways.data.conversation import Conversation
from bothways.data.corpus import PromptCorpus
from bothways.errors import unwrap
from bothways.evaluation.base import Asked, Measure, Measurement
from bothways.report.terminal import Reporter

if TYPE_CHECKING:
    from bothways.inference.generate import TokenPrompt
    from bothways.llm import LLM

USUAL_PROMPTS, ANSWER_TOKENS, SLOTS = 32, 128, 24
TIMED_PROMPTS, TIMED_SECONDS = 6, 15


class DraftingTask:
    """With no data, the model writes the prompts too."""

    options, takes_masked_models = [*DataSettings.names(), "max_tokens"], False

    def prepare(self, asked: Asked) -> Measure:
        reading = DataSettings.picked_from(asked.options | {"data": asked.data or (OWN_SAMPLES,)})
        max_tokens = AnswerSettings.picked_from(asked.options).max_tokens or ANSWER_TOKENS
        corpus, count = PromptCorpus(reading, "test"), asked.limit or USUAL_PROMPTS
        given: list[str | Conversation] = []
        if reading.data != (OWN_SAMPLES,):
            corpus.check()
            given = [prompt for _, prompt in islice(corpus.prompts(), count)]

        def measure(engine: "LLM", reporter: Reporter) -> Measurement:
            from bothways.engine.reductions import seed_for
            from bothways.inference.generate import TokenPrompt, written_prompt

            chat, settings = engine.chat(reading), GenerateSettings(max_tokens=max_tokens, draft_slots=SLOTS)
            engine.sampler.check(settings)
            with reporter.waiting("answering the prompts"):
                seeds = (seed_for(f"held out {number}", 0) for number in range(count))
                texts = given or map(unwrap, engine.run(written_prompt(engine, chat, seed) for seed in seeds))
                prompts = [TokenPrompt.of(engine, chat, text) for text in texts]
                tokens, passes, _ = _answered(engine, prompts, settings)
            used = {"data": corpus.name, "max_tokens": max_tokens, "draft_slots": SLOTS}
            return Measurement(
                {"tokens_per_pass": tokens / passes}, len(prompts), corpus.skip_log.lines(), used
            )

        return measure


def speed_of_drafts(engine: "LLM", prompts: Sequence["TokenPrompt"]) -> dict[str, float]:
    """One prompt at a time with the default trees, in a process that has warmed up."""
    drafted = GenerateSettings(max_tokens=ANSWER_TOKENS)
    ways = {"drafted": drafted, "plain": drafted.replace(draft_slots=0)}
    totals = dict.fromkeys(ways, (0.0, 0.0, 0.0))
    engine.runner.warm_up()
    for settings in ways.values():
        _answered(engine, prompts[-1:], settings)
    for prompt in prompts[:TIMED_PROMPTS]:
        for way, settings in ways.items():
            tokens, passes, seconds = _answered(engine, [prompt], settings)
            totals[way] = totals[way][0] + tokens, totals[way][1] + passes, totals[way][2] + seconds
        if totals["plain"][2] > TIMED_SECONDS:
            break
    tokens, passes, seconds = totals["drafted"]
    return {
        "tokens_per_pass": tokens / passes,
        "tokens_per_second": tokens / seconds,
        "speedup": totals["plain"][2] / seconds,
    }


def _answered(
    engine: "LLM", prompts: Sequence["TokenPrompt"], settings: GenerateSettings
) -> tuple[float, float, float]:
    """The tokens, the passes and the seconds."""
    from bothways.inference.generate import GenerationRequest, run_generations

    engine.scheduler.reset()  # or a prompt would be found in the KV pool
    requests = [GenerationRequest(engine, prompt, settings) for prompt in prompts]
    started = time.perf_counter()
    for outcome in run_generations(engine, (request.run() for request in requests), settings):
        unwrap(outcome)
    tokens = sum(len(request.written) + (request.end is not None) for request in requests)
    return tokens, sum(request.passes for request in requests), time.perf_counter() - started
