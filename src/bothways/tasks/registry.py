"""The tasks that have problems, and the names of their data."""

import re
from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from itertools import islice

from bothways import limits
from bothways.errors import BothwaysError, attempt, suggest
from bothways.graphs.graph import CALCULATION, calculator
from bothways.hub import stream_dataset
from bothways.options import in_range
from bothways.tasks.base import Problem, ProblemSet
from bothways.tasks.order import ORDER
from bothways.tasks.stg import STG
from bothways.tasks.sudoku import SUDOKU

# GSM8K (Cobbe et al. 2021), read from the hub, with graphs from its calculator annotations.

DATASET = "openai/gsm8k:main"
VALIDATION_PROBLEMS = 500  # taken from the start of the training split, since it has no other


def problems(split: str, count: int | None, options: Set[str]) -> Iterator[Problem]:
    start, stop = {"train": (VALIDATION_PROBLEMS, None), "validation": (0, VALIDATION_PROBLEMS)}.get(
        split, (0, None)
    )
    rows = islice(stream_dataset(DATASET, "test" if split == "test" else "train"), start, stop)
    for row in islice(rows, count):
        question, solution = row["question"], row["answer"]
        found = attempt(calculator, question, solution)
        graph = None if isinstance(found, BothwaysError) else found[1]
        yield Problem(question, CALCULATION.sub("", solution), solution.rpartition("####")[2].strip(), graph)


GSM8K = ProblemSet(
    "gsm8k",
    problems,
    answer_pattern=r"####\s*\$?(-?\d[\d,]*(?:\.\d+)?)",
    max_tokens=512,
    has_fixed_form=False,
)


# The name of a generated task's data: `task:NAME[:OPTION...][@SPLIT]`. An option is a word or a count.

TASKS = {task.name: task for task in (SUDOKU, STG, ORDER, GSM8K)}
TASK_PREFIX = "task:"
FORM = re.compile(r"task:(?P<name>[^:@]*)(?P<options>(?::[^:@]+)*)(?:@(?P<split>train|validation|test))?")


@dataclass(frozen=True)
class TaskData:
    task: ProblemSet
    count: int | None
    options: tuple[str, ...]
    split: str | None

    @classmethod
    def parse(cls, text: str) -> "TaskData":
        parts = FORM.fullmatch(text)
        if parts is None:
            raise BothwaysError(f"Cannot read {text}", "write it like task:stg or task:sudoku:200@validation")
        name = parts["name"]
        if name not in TASKS:
            raise BothwaysError(
                f"There is no generator {name!r}{suggest(name, TASKS)}", f"use {', '.join(TASKS)}"
            )
        given, sets = parts["options"].lower().split(":")[1:], TASKS[name].option_sets
        counts = [int(word) for word in given if re.fullmatch(r"\d{1,9}", word)]
        words = [word for word in given if not re.fullmatch(r"\d{1,9}", word)]
        known = [word for choices in sets for word in choices]
        word = next((word for word in words if word not in known), None)
        if word is not None:
            raise BothwaysError(
                f"{name} has no option {word!r}{suggest(word, known)}",
                f"use {', '.join([*known, 'a count'])}",
            )
        if len(counts) > 1 or any(len(set(words) & set(choices)) > 1 for choices in sets):
            raise BothwaysError(f"{text} has options that exclude each other", "keep one of them")
        count = in_range("The number of problems", counts[0], 1, limits.EXAMPLES) if counts else None
        return cls(TASKS[name], count, tuple(words), parts["split"])

    def from_distribution(self, distribution: str) -> "TaskData":
        others = (word for word in self.options if word not in self.task.distributions)
        return replace(self, options=(*others, distribution))

    def name_of(self, split: str) -> str:
        """The name of all the problems of that split, whatever this one's count."""
        return f"{TASK_PREFIX}{':'.join([self.task.name, *self.options])}@{split}"

    def problems(self, split: str) -> Iterator[Problem]:
        return self.task.generate(self.split or split, self.count, set(self.options))


def task_of(data: str) -> ProblemSet | None:
    """The task that generates this data, or None for any other corpus."""
    return TaskData.parse(data).task if data.startswith(TASK_PREFIX) else None


def held_out(data: str, split: str) -> str | None:
    """The name of a task's own validation or test data, or None for any other corpus."""
    return TaskData.parse(data).name_of(split) if data.startswith(TASK_PREFIX) else None
