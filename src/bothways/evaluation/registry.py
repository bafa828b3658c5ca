"""From a task's name to its measurement.

A task reads and checks its data first, and imports PyTorch only when it is given a model, so that a mistake
is reported at once.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bothways import __version__, limits
from bothways.config import (
    CHAT,
    DECODING,
    DEFAULT_EFFORT,
    CorrectSettings,
    DataName,
    GenerateSettings,
    SearchSettings,
    SpectrumSettings,
    TextTaskSettings,
)
from bothways.data.corpus import Corpus
from bothways.errors import BothwaysError, suggest
from bothways.evaluation.base import Measurement, missing_for_task
from bothways.evaluation.correction import CORRECTION, measure_correction, read_pairs
from bothways.evaluation.infilling import GAP_TASKS, GapTask
from bothways.evaluation.problems import measure_problems, measure_sudoku, read_problems, read_puzzles
from bothways.evaluation.trips import TRIPS, measure_trips, read_trips
from bothways.options import in_range
from bothways.report.progress import Reporter
from bothways.results import EvalResult
from bothways.tasks.base import Task
from bothways.tasks.registry import TASK_PREFIX, TASKS, held_out, task_of

if TYPE_CHECKING:
    from bothways.llm import LLM

TEXT_TASKS = ("perplexity", "conditionals", "mauve", "decoding")
HARNESS = "harness:"
NEED_MATH = ("minerva_math", "leaderboard_math")
TASK_NAMES = (*GAP_TASKS, CORRECTION, *TEXT_TASKS, "spectrum", *TASKS, TRIPS, f"{HARNESS}NAME")

Paths = str | Path | Sequence[str | Path]
Data = DataName | Path | Sequence[DataName | Path]
Measure = Callable[["LLM", Reporter], Measurement]


@dataclass(frozen=True)
class Evaluation:
    task: str
    measure: Measure

    def run(self, engine: "LLM", reporter: Reporter) -> EvalResult:
        if self.task not in (*GAP_TASKS, CORRECTION):
            engine.runner.require_causal(f"be measured on {self.task}")
        measurement = self.measure(engine, reporter)
        circumstances = {
            "window": engine.window,
            "method": engine.trained_by,
            "device": str(engine.runner.device),
            "dtype": engine.precision,
            "version": __version__,
        } | ({} if engine.proposer is None else {"proposer": engine.proposer.name})
        fields: dict[str, Any] = asdict(measurement) | {"settings": measurement.settings | circumstances}
        return EvalResult(self.task, engine.name, **fields)


def options_of(task: str) -> list[str]:
    """The options that a task takes, besides its data, a limit and the effort."""
    if task in TEXT_TASKS:
        return [*TextTaskSettings.names(), *(DECODING if task == "decoding" else ())]
    if task == CORRECTION:
        return ["threshold"]
    if task == "spectrum":
        return SpectrumSettings.names()
    if task.startswith(HARNESS):
        return [*DECODING, *CHAT]
    if task in TASKS or task == TRIPS:
        return [*DECODING, *CHAT, "max_tokens", *(["column"] if task == TRIPS else [])]
    if task not in GAP_TASKS:
        raise BothwaysError(
            f"Unknown task {task!r}{suggest(task, TASK_NAMES)}", f"use {', '.join(TASK_NAMES)}"
        )
    return []


def prepare_evaluation(
    task: str,
    data: Data | None = None,
    limit: int | None = None,
    effort: int = DEFAULT_EFFORT,
    **options: Any,
) -> Evaluation:
    takes = options_of(task)
    if others := [name for name in options if name not in takes]:
        raise BothwaysError(f"{task} takes no {others[0]}{suggest(others[0], takes)}", "drop it")
    limit = None if limit is None else in_range("limit", limit, 1, limits.EXAMPLES)
    if task in TEXT_TASKS or task == "spectrum":
        values = {"data": data or (), "limit": limit, **options}
        return Evaluation(task, _on_gradients(values) if task == "spectrum" else _on_text(task, values))

    sources = [data] if data is None or isinstance(data, DataName | Path) else list(data)
    if len(sources) != 1:
        raise BothwaysError(f"{task} reads one file or folder", "give --data once")
    source = str(sources[0]) if isinstance(sources[0], Path) else sources[0]
    options = {name: value for name, value in options.items() if value is not None}
    if task in GAP_TASKS:
        return Evaluation(
            task, _on_gaps(GAP_TASKS[task], source, limit, SearchSettings(effort=effort).effort)
        )
    if task == CORRECTION:
        return Evaluation(task, _on_pairs(source, limit, CorrectSettings(**options)))
    column = options.pop("column", None) if task == TRIPS else None
    settings = GenerateSettings(**options, draft_slots=0)  # so that the passes are the method's own
    if task == TRIPS:
        return Evaluation(task, _on_trips(source, column, limit, settings))
    if task == "sudoku":
        return Evaluation(task, _on_puzzles(source or f"{TASK_PREFIX}{task}", limit, settings))
    if task in TASKS:
        return Evaluation(task, _on_problems(TASKS[task], source, limit, settings))
    return Evaluation(task, _in_harness(task.removeprefix(HARNESS), source, limit, settings))


def require_harness() -> None:
    if find_spec("lm_eval") is None:
        raise BothwaysError(
            "The harness is not installed", "run `pip install lm-eval`, which is the extra [harness]"
        )


def _on_text(task: str, values: dict[str, Any]) -> Measure:
    settings = TextTaskSettings.picked_from(values)
    decoding = GenerateSettings(**{name: values[name] for name in DECODING if name in values}, draft_slots=0)
    if task == "mauve" and find_spec("mauve") is None:
        raise BothwaysError(
            "MAUVE is not installed", "run `pip install mauve-text`, which is the extra [mauve]"
        )
    has_prompts = Corpus(settings, "test").check()

    def measure(engine: "LLM", reporter: Reporter) -> Measurement:
        from bothways.evaluation.likelihood import measure_text

        return measure_text(task, engine, settings, decoding, has_prompts, reporter)

    return measure


def _on_gradients(values: dict[str, Any]) -> Measure:
    settings = SpectrumSettings(**values)
    Corpus(settings).check()

    def measure(engine: "LLM", reporter: Reporter) -> Measurement:
        from bothways.evaluation.spectrum import measure_spectrum

        found = measure_spectrum(engine, settings, reporter)
        return Measurement(found["metrics"], found["passages"], settings=found["settings"])

    return measure


def _on_gaps(task: GapTask, source: DataName | None, limit: int | None, effort: int) -> Measure:
    items, skipped = task.items(source, limit)
    return lambda engine, reporter: task.measure(engine, items, effort, reporter).on(source, limit, skipped)


def _on_pairs(source: DataName | None, limit: int | None, settings: CorrectSettings) -> Measure:
    pairs, skipped = read_pairs(source, limit)
    return lambda engine, reporter: measure_correction(engine, pairs, settings, reporter).on(
        source, limit, skipped
    )


def _on_puzzles(source: DataName, limit: int | None, settings: GenerateSettings) -> Measure:
    puzzles, skipped = read_puzzles(source, limit)
    return lambda engine, reporter: measure_sudoku(engine, puzzles, settings, reporter).on(
        source, limit, skipped
    )


def _on_trips(
    source: DataName | None, column: str | None, limit: int | None, settings: GenerateSettings
) -> Measure:
    trips, skipped = read_trips(source, column, limit)
    return lambda engine, reporter: measure_trips(engine, trips, settings, reporter).on(
        source, limit, skipped
    )


def _on_problems(
    task: Task, source: DataName | None, limit: int | None, settings: GenerateSettings
) -> Measure:
    read, default = cache(partial(read_problems, task, limit=limit)), f"{TASK_PREFIX}{task.name}"
    read(source or default)

    def measure(engine: "LLM", reporter: Reporter) -> Measurement:
        """Without --data, a run is measured on the test split of the variant that it was trained on."""
        trained_on = [] if engine.record is None else engine.record.settings.get("data", [])
        variants = (held_out(name, "test") for name in trained_on if task_of(name) is task)
        data = source or next(variants, None) or default
        problems, skipped = read(data)
        is_generated = task_of(str(data)) is not None
        return measure_problems(task, engine, problems, settings, reporter, is_generated).on(
            data, limit, skipped
        )

    return measure


def _in_harness(name: str, data: DataName | None, limit: int | None, settings: GenerateSettings) -> Measure:
    require_harness()
    folder = None if data is None else str(data)
    if (
        name.startswith(NEED_MATH) and find_spec("math_verify") is None
    ):  # before a comparison trains for hours
        raise missing_for_task(ImportError(f"{name} needs math_verify"))
    if folder is not None and not Path(folder).is_dir():
        raise BothwaysError(f"{folder} is not a folder", "for the harness, --data is a folder of task files")
    from bothways.evaluation.harness import find_task, measure_harness

    manager = find_task(name, folder)
    return lambda engine, reporter: measure_harness(name, manager, engine, limit, settings, reporter)
