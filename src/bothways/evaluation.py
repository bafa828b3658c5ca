"""Measuring a model on a task, beside the same search with nothing to the right of the gap."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from bothways import __version__
from bothways.decode.batch import fill_all
from bothways.decode.markup import Template
from bothways.errors import BothwaysError
from bothways.language_model import LanguageModel, load
from bothways.results import EvalResult, FillResult
from bothways.settings import DEFAULT_EFFORT, DEFAULT_MODEL, FillSettings
from bothways.tasks import find_task
from bothways.tasks.task import Example, Task


def evaluate(
    task: str,
    model: LanguageModel | str | Path = DEFAULT_MODEL,
    *,
    data: str | Path | None = None,
    limit: int | None = None,
    effort: int = DEFAULT_EFFORT,
) -> EvalResult:
    """Run "cloze", "winogrande" or "code-infill" on the first `limit` examples of a file or folder.

    Each metric comes with a twin named left_..., which used only the text before the gap.
    """
    chosen = find_task(task)
    settings = FillSettings(n=max(chosen.metrics.values()), effort=effort)
    examples = chosen.examples(data, limit)
    model = model if isinstance(model, LanguageModel) else load(model)
    return measure(chosen, model, examples, settings, {"data": str(data), "limit": limit})


def measure(
    task: Task,
    model: LanguageModel,
    examples: list[tuple[str, Example | BothwaysError]],
    settings: FillSettings,
    origin: dict[str, str | int | None],
    on_example: Callable[[], None] = lambda: None,
) -> EvalResult:
    skipped = [f"{place}: {example}" for place, example in examples if isinstance(example, BothwaysError)]
    usable = [example for _, example in examples if isinstance(example, Example)]

    def templates() -> Iterator[Template]:
        for example in usable:
            yield example.template
            yield replace(example.template, literals=(example.template.literals[0], ""))

    hits = {prefix + name: 0 for prefix in ("", "left_") for name in task.metrics}
    outcomes = fill_all(model._decoder, templates(), settings)
    for example in usable:
        for prefix in ("", "left_"):
            outcome = next(outcomes)
            # A search that finds nothing has got the example wrong. White space at the end is invisible.
            fills = (
                [fill.gaps[0].rstrip() for fill in outcome.fills] if isinstance(outcome, FillResult) else []
            )
            for name, depth in task.metrics.items():
                hits[prefix + name] += example.answer.rstrip() in fills[:depth]
        on_example()

    network = model._decoder.network
    return EvalResult(
        task.name,
        model.name,
        {name: count / len(usable) for name, count in hits.items()},
        len(usable),
        skipped,
        origin
        | {
            "effort": settings.effort,
            "window": model.window,
            "device": str(network.device),
            "dtype": str(network.model.dtype).removeprefix("torch."),
            "version": __version__,
        },
    )
