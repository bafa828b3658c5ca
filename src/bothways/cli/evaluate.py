"""bothways eval"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from bothways.cli import options
from bothways.settings import DEFAULT_EFFORT, DEFAULT_MODEL, FillSettings


def evaluate(
    task: Annotated[str, Argument(help="cloze, winogrande or code-infill.")],
    data: Annotated[Path | None, Option(help="The task's examples: a file or a folder.")] = None,
    limit: Annotated[int | None, Option(help="Use only this many examples, from the start.")] = None,
    effort: options.Effort = DEFAULT_EFFORT,
    as_json: options.Json = False,
    model: options.Model = DEFAULT_MODEL,
    device: options.Device = None,
    dtype: options.Dtype = None,
    window: options.Window = None,
) -> None:
    """Measure a model on a task, beside the left context alone."""
    from rich.console import Console

    from bothways.cli.messages import Messages
    from bothways.cli.model_choice import ModelChoice
    from bothways.cli.writers import json_line
    from bothways.tasks import find_task

    chosen, messages = find_task(task), Messages()
    settings = FillSettings(n=max(chosen.metrics.values()), effort=effort)
    examples = chosen.examples(data, limit)
    loaded = ModelChoice(model, device, dtype, window).load(messages)

    from bothways.evaluation import measure

    done: list[None] = []
    with messages.progress(lambda: ("examples", len(done), len(examples))):
        result = measure(
            chosen, loaded, examples, settings, {"data": str(data), "limit": limit}, lambda: done.append(None)
        )
    for problem in result.skipped:
        messages.say(problem)
    if as_json:
        print(json_line(result.to_dict()), end="")
    else:
        Console().print(result)
    raise Exit(1 if result.skipped else 0)
