"""A corpus of the model's own samples, from which there is nothing to learn but what its method adds."""

import json
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from bothways import storage
from bothways.config import GenerateSettings, TrainSettings
from bothways.engine.scheduler import Request
from bothways.errors import unwrap
from bothways.fingerprint import Fingerprint, digest
from bothways.inference.candidates import seed_for
from bothways.inference.generate import GenerationRequest, run_generations
from bothways.llm import LLM
from bothways.report.progress import Reporter
from bothways.runs import model_contents

SAMPLE_TOKENS = 128  # of one sample at least, unless it ends by itself; longer ones are slower to draw
POOL_SHARE, SMALLEST_POOL = 0.5, 0.1  # of the weights, and in gigabytes


def write_samples(path: Path, settings: TrainSettings, engine: LLM, reporter: Reporter) -> None:
    """At temperature 1, from the start of a text. What an interrupted call had drawn is kept."""
    wanted, working = settings.corpus_tokens or 0, path.with_name(path.name + storage.UNFINISHED)
    drawing = {"seed": settings.seed, "length": settings.length}
    origin = digest(Fingerprint(drawing, [("the model", model_contents(settings.model))]).to_dict())
    lines = working.read_text("utf-8").splitlines(keepends=True) if working.is_file() else []
    lines = [line for line in lines if line.endswith("\n") and json.loads(line)["origin"] == origin]
    drawn = sum(json.loads(line)["tokens"] for line in lines)
    # No more than the activations will soon take.
    engine.scheduler.limit_memory(
        max(SMALLEST_POOL, POOL_SHARE * engine.runner.model.get_memory_footprint() / 1e9)
    )
    length = min(max(SAMPLE_TOKENS, settings.length), engine.window - 1)
    sampling = GenerateSettings(temperature=1, max_tokens=length)
    numbers, promised = count(len(lines)), drawn  # as if each sample under way will have its full length
    under_way: dict[int, GenerationRequest] = {}

    def so_far() -> int:
        return drawn + sum(len(sample.generation.tokens) for sample in list(under_way.values()))

    def request(number: int) -> Request[GenerationRequest]:
        nonlocal promised
        sample = GenerationRequest(engine, [], sampling, seed_for(str(number), settings.seed))
        under_way[id(sample)] = sample
        yield from sample.run()
        promised -= length - len(sample.generation.tokens) - 1
        return sample

    def requests() -> Iterator[Request[GenerationRequest]]:
        nonlocal promised
        while promised < wanted:
            promised += length
            yield request(next(numbers))

    with (
        working.open("w", encoding="utf-8") as file,
        reporter.progress(lambda: ("tokens sampled", min(so_far(), wanted), wanted)),
    ):
        file.writelines(lines)
        while drawn < wanted:
            for sample in map(unwrap, run_generations(engine, requests(), sampling)):
                tokens = len(sample.generation.tokens) + 1
                row = {"text": sample.text, "ends": sample.generation.finish == "end", "tokens": tokens}
                print(json.dumps(row | {"origin": origin}), file=file, flush=True)
                del under_way[id(sample)]
                drawn += tokens
    working.replace(path)
