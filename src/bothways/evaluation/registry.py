"""The table of `eval`'s tasks."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bothways import __version__, limits
from bothways.config import (
    CHAT,
    DECODING,
    DEFAULT_EFFORT,
    DataName,
    GenerateSettings,
    SpectrumSettings,
    TextTaskSettings,
)
from bothways.data.corpus import Corpus
from bothways.errors import BothwaysError, suggest
from bothways.evaluation.base import Asked, Measure, Measurement, Task, missing_for_task
from bothways.evaluation.correction import CorrectionTask
from bothways.evaluation.drafting import DraftingTask
from bothways.evaluation.infilling import CLOZE, CODE_INFILL, WINOGRANDE
from bothways.evaluation.problems import ProblemTask, SudokuTask
from bothways.evaluation.trips import TripTask
from bothways.options import in_range
from bothways.report.terminal import Reporter
from bothways.results import EvalResult
from bothways.tasks.registry import TASKS as GENERATORS

if TYPE_CHECKING:
    from bothways.llm import LLM

# The tasks whose measuring lies in files that import PyTorch. Their input is checked here, before that.

HARNESS = "harness:"
NEED_MATH = ("minerva_math", "leaderboard_math")


@dataclass(frozen=True)
class TextTask:
    """On the windows of a running text."""

    decodes: bool = False
    package: tuple[str, str] | None = None  # that it needs, as it is imported and as it is installed
    takes_masked_models = False

    @property
    def options(self) -> Sequence[str]:
        return [*TextTaskSettings.names(), *(DECODING if self.decodes else ())]

    def prepare(self, asked: Asked) -> Measure:
        values = {"data": asked.data, "limit": asked.limit, **asked.options}
        settings = TextTaskSettings.picked_from(values)
        decoding = GenerateSettings(**{name: values[name] for name in DECODING if name in values})
        if self.package is not None and find_spec(self.package[0]) is None:
            cure = f"run `pip install {self.package[1]}`, which is the extra [{asked.task}]"
            raise BothwaysError(f"{asked.task.upper()} is not installed", cure)
        has_prompts = Corpus(settings, "test").check()

        def measure(engine: "LLM", reporter: Reporter) -> Measurement:
            from bothways.evaluation.likelihood import measure_text

            return measure_text(asked.task, engine, settings, decoding, has_prompts, reporter)

        return measure


class SpectrumTask:
    options, takes_masked_models = SpectrumSettings.names(), False

    def prepare(self, asked: Asked) -> Measure:
        settings = SpectrumSettings(data=asked.data, limit=asked.limit, **asked.options)
        Corpus(settings).check()

        def measure(engine: "LLM", reporter: Reporter) -> Measurement:
            from bothways.evaluation.spectrum import measure_spectrum

            found = measure_spectrum(engine, settings, reporter)
            return Measurement(found["metrics"], found["passages"], settings=found["settings"])

        return measure


class HarnessTask:
    options, takes_masked_models = (*DECODING, *CHAT), False

    def prepare(self, asked: Asked) -> Measure:
        name, folder = asked.task.removeprefix(HARNESS), asked.source and str(asked.source)
        settings = GenerateSettings(**asked.options)
        require_harness()
        if name.startswith(NEED_MATH) and find_spec("math_verify") is None:
            raise missing_for_task(ImportError(f"{name} needs math_verify"))
        if folder and not Path(folder).is_dir():
            raise BothwaysError(
                f"{folder} is not a folder", "for the harness, --data is a folder of task files"
            )
        from bothways.evaluation.harness import find_task, measure_harness

        return partial(measure_harness, name, find_task(name, folder or None), asked.limit, settings)


def require_harness() -> None:
    if find_spec("lm_eval") is None:
        raise BothwaysError(
            "The harness is not installed", "run `pip install lm-eval`, which is the extra [harness]"
        )


TASKS: dict[str, Task] = {
    "cloze": CLOZE,
    "winogrande": WINOGRANDE,
    "code-infill": CODE_INFILL,
    "correction": CorrectionTask(),
    "perplexity": TextTask(),
    "conditionals": TextTask(),
    "mauve": TextTask(package=("mauve", "mauve-text")),
    "decoding": TextTask(decodes=True),
    "drafting": DraftingTask(),
    "spectrum": SpectrumTask(),
    "sudoku": SudokuTask(GENERATORS["sudoku"]),
    "stg": ProblemTask(GENERATORS["stg"]),
    "order": ProblemTask(GENERATORS["order"]),
    "gsm8k": ProblemTask(GENERATORS["gsm8k"]),
    "trip-planning": TripTask(),
    f"{HARNESS}NAME": HarnessTask(),
}

Paths = str | Path | Sequence[str | Path]
Data = DataName | Path | Sequence[DataName | Path]


@dataclass(frozen=True)
class Evaluation:
    task: str
    measure: Measure

    def run(self, engine: "LLM", reporter: Reporter) -> EvalResult:
        if not find_task(self.task).takes_masked_models:
            engine.runner.require_causal(f"be measured on {self.task}")
        measurement = self.measure(engine, reporter)
        circumstances = {
            "window": engine.window,
            "method": engine.trained_by,
            "device": str(engine.runner.device),
            "dtype": engine.precision,
            "version": __version__,
        }
        if engine.proposer is not None:
            circumstances["proposer"] = engine.proposer.name
        fields: dict[str, Any] = asdict(measurement) | {"settings": measurement.settings | circumstances}
        return EvalResult(self.task, engine.name, **fields)


def find_task(name: str) -> Task:
    task = TASKS.get(f"{HARNESS}NAME" if name.startswith(HARNESS) else name)
    if task is None:
        raise BothwaysError(f"Unknown task {name!r}{suggest(name, TASKS)}", f"use {', '.join(TASKS)}")
    return task


def options_of(name: str) -> Sequence[str]:
    return find_task(name).options


def prepare_evaluation(
    name: str,
    data: Data | None = None,
    limit: int | None = None,
    effort: int = DEFAULT_EFFORT,
    **options: Any,
) -> Evaluation:
    task = find_task(name)
    others = [option for option in options if option not in task.options]
    if others:
        raise BothwaysError(f"{name} takes no {others[0]}{suggest(others[0], task.options)}", "drop it")
    limit = None if limit is None else in_range("limit", limit, 1, limits.EXAMPLES)
    sources = [] if data is None else [data] if isinstance(data, DataName | Path) else data
    names = tuple(str(source) if isinstance(source, Path) else source for source in sources)
    given = {option: value for option, value in options.items() if value is not None}
    return Evaluation(name, task.prepare(Asked(name, names, limit, effort, given)))
