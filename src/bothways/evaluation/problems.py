"""Accuracy on problems whose answers the model generates, with the forward passes that it took."""

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from bothways import limits
from bothways.config import DataSettings, GenerateSettings
from bothways.data.chat import prompt_and_response
from bothways.data.corpus import Corpus
from bothways.data.files import read_tables
from bothways.data.passages import Passage, SkipLog
from bothways.errors import BothwaysError, unwrap
from bothways.evaluation.base import Measurement, usable_rows
from bothways.report.progress import Reporter
from bothways.results import GenerateResult
from bothways.tasks import sudoku
from bothways.tasks.base import Problem, Task
from bothways.tasks.registry import TASK_PREFIX, TaskData, task_of

if TYPE_CHECKING:
    from bothways.engine.engine import Engine

Problems = dict[str, list[Problem]]  # by the name of their metric


def read_problems(task: Task, data: str, limit: int | None) -> tuple[Problems, list[str]]:
    """Return the problems, and a description of what could not be used."""
    skip_log, generator = SkipLog(), task_of(data)
    if generator is None:
        groups = {"accuracy": _problems_in_file(task, data, skip_log)}
    elif generator is not task:
        raise BothwaysError(f"{task.name} cannot be measured on {data}", f"use task:{task.name}")
    else:
        named = TaskData.parse(data)
        variants = {name: named.from_distribution(name) for name in task.distributions} or {"accuracy": named}
        groups = {metric: variant.problems("test") for metric, variant in variants.items()}
    problems = {metric: list(islice(group, limit or limits.EXAMPLES)) for metric, group in groups.items()}
    if not all(problems.values()):
        raise skip_log.explaining(f"{data} has no {task.name} problem", "give prompts and responses")
    return problems, skip_log.lines()


def measure_problems(
    task: Task, engine: "Engine", problems: Problems, settings: GenerateSettings, reporter: Reporter
) -> Measurement:
    """Every problem gets the same number of tokens, so that the number gives no answer away."""
    everything = [problem for group in problems.values() for problem in group]
    passages = (Passage(problem.response, problem.prompt) for problem in everything)
    longest = max(len(prompt_and_response(engine.tokenizer, passage)[1]) - 1 for passage in passages)
    settings = _as_trained(engine, settings, [problem.response for problem in everything], longest)
    settings = settings.replace(max_tokens=task.max_tokens or settings.max_tokens)
    texts, speed = generate_responses(engine, [problem.prompt for problem in everything], settings, reporter)
    remaining = iter(texts)
    responses = {metric: list(islice(remaining, len(group))) for metric, group in problems.items()}
    metrics = task.score(problems, responses) | speed
    return Measurement(metrics, len(everything), settings=settings.model_dump())


def read_puzzles(data: str, limit: int | None) -> tuple[list[str], list[str]]:
    """Return the Sudoku puzzles, and what is wrong with each row that is not one."""
    rows = limits.first(_puzzles_in(data), limit, data, "puzzles")
    return usable_rows(rows, f"{data} has no puzzle", "give a table with a puzzle column")


def measure_sudoku(
    engine: "Engine", puzzles: list[str], settings: GenerateSettings, reporter: Reporter
) -> Measurement:
    grid = sudoku.grids()[0]
    texts = sudoku.prompt(grid), sudoku.prompt(grid) + sudoku.response(grid)
    prompt_tokens, all_tokens = (len(engine.tokenizer.encode(text).tokens) for text in texts)
    settings = _as_trained(engine, settings, [sudoku.response(grid)], all_tokens - prompt_tokens)
    responses, speed = generate_responses(engine, [*map(sudoku.prompt, puzzles)], settings, reporter)
    return Measurement(sudoku.score(puzzles, responses) | speed, len(puzzles), settings=settings.model_dump())


def _as_trained(
    engine: "Engine", settings: GenerateSettings, responses: list[str], tokens: int
) -> GenerateSettings:
    """A run that was trained with --chat is asked with it. `tokens` is the longest response without it."""
    if settings.chat or (engine.record is not None and engine.record.settings.get("chat")):
        alone = (len(one.tokens) for one in engine.tokenizer.encode_many(responses))
        return settings.replace(chat=True, max_tokens=max(tokens, *alone))
    return settings.replace(max_tokens=tokens)


def _problems_in_file(task: Task, data: str, skip_log: SkipLog) -> Iterator[Problem]:
    for passage in Corpus(DataSettings(data=(data,)), "test", skip_log=skip_log).passages():
        if isinstance(passage.prompt, str) and (answer := task.answer_in(passage.text)) is not None:
            # The response sets how many tokens the model gets, so it must have room for the label.
            is_bare = task.label.strip() not in passage.text
            response = f" {task.label}{passage.text.lstrip()}" if is_bare else passage.text
            yield Problem(passage.prompt, response, answer)
        else:
            skip_log.add(
                "Rows skipped", f"{passage.place} has no prompt, or no answer in {task.name}'s form."
            )


def _puzzles_in(data: str) -> Iterator[tuple[str, str | BothwaysError]]:
    if data.startswith(TASK_PREFIX):
        if (named := TaskData.parse(data)).task is not sudoku.SUDOKU:
            raise BothwaysError(f"sudoku cannot be measured on {data}", "use task:sudoku")
        yield from ((data, puzzle) for puzzle, _ in sudoku.puzzles(named.split or "test", named.count))
    else:
        yield from read_tables(data, ("puzzle",), lambda row: sudoku.parse(row.label("puzzle")))


def generate_responses(
    engine: "Engine", prompts: list[str], settings: GenerateSettings, reporter: Reporter
) -> tuple[list[str], dict[str, float]]:
    from bothways.inference.generate import generate_all  # the readers above run before PyTorch loads

    results: list[GenerateResult] = []
    with reporter.progress(lambda: ("problems", len(results), len(prompts))):
        for outcome in generate_all(engine, prompts, settings):
            results.append(unwrap(outcome))
    passes = sum(result.passes for result in results)
    tokens = sum(result.tokens + (result.finish == "end") for result in results)
    speed = {"passes": passes / len(results), "tokens_per_pass": tokens / passes}
    return [result.text for result in results], speed
