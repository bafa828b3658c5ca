"""Accuracy on problems whose answers the model generates, with the forward passes that it took."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean
from typing import TYPE_CHECKING

from bothways import limits
from bothways.config import DataName, DataSettings, GenerateSettings
from bothways.data.chat import given_text, prompt_and_response
from bothways.data.conversation import Conversation
from bothways.data.corpus import Corpus
from bothways.data.passages import Passage, SkipLog
from bothways.data.sources import read_tables
from bothways.errors import BothwaysError, unwrap
from bothways.evaluation.base import Measurement, usable_rows
from bothways.report.progress import Reporter
from bothways.results import GenerateResult
from bothways.tasks import sudoku
from bothways.tasks.base import Problem, Task
from bothways.tasks.registry import TASK_PREFIX, TaskData, task_of

if TYPE_CHECKING:
    from bothways.llm import LLM


@dataclass(frozen=True)
class PosedInChat(Problem):
    conversation: Conversation | None = None  # up to the answer


Problems = dict[str, list[Problem]]  # by the name of their metric


def read_problems(task: Task, data: DataName, limit: int | None) -> tuple[Problems, list[str]]:
    """Return the problems, and a description of what could not be used."""
    skip_log, generator = SkipLog(), task_of(str(data))
    if generator is None:
        groups = {"accuracy": _problems_in_file(task, data, skip_log)}
    elif generator is not task:
        raise BothwaysError(f"{task.name} cannot be measured on {data}", f"use task:{task.name}")
    else:
        named = TaskData.parse(str(data))
        variants = {name: named.from_distribution(name) for name in task.distributions} or {"accuracy": named}
        groups = {metric: variant.problems("test") for metric, variant in variants.items()}
    problems = {metric: limits.first(group, limit, str(data), "problems") for metric, group in groups.items()}
    if not all(problems.values()):
        raise skip_log.explaining(f"{data} has no {task.name} problem", "give prompts and responses")
    return problems, skip_log.lines()


def measure_problems(
    task: Task,
    engine: "LLM",
    problems: Problems,
    settings: GenerateSettings,
    reporter: Reporter,
    is_generated: bool,
) -> Measurement:
    everything = [problem for group in problems.values() for problem in group]
    texts, measured = _answers(task, engine, everything, settings, reporter, is_generated)
    remaining = iter(texts)
    responses = {metric: list(islice(remaining, len(group))) for metric, group in problems.items()}
    return replace(measured, metrics=task.score(problems, responses) | measured.metrics)


def read_puzzles(data: DataName, limit: int | None) -> tuple[list[str], list[str]]:
    """Return the Sudoku puzzles, and what is wrong with each row that is not one."""
    rows = limits.first(_puzzles_in(data), limit, str(data), "puzzles")
    return usable_rows(rows, f"{data} has no puzzle", "give a table with a puzzle column")


def measure_sudoku(
    engine: "LLM", puzzles: list[str], settings: GenerateSettings, reporter: Reporter
) -> Measurement:
    any_response = sudoku.response(sudoku.grids()[0])
    problems = [Problem(sudoku.prompt(puzzle), any_response, "") for puzzle in puzzles]
    responses, measured = _answers(sudoku.SUDOKU, engine, problems, settings, reporter, is_generated=True)
    return replace(measured, metrics=sudoku.score(puzzles, responses) | measured.metrics)


def _answers(
    task: Task,
    engine: "LLM",
    problems: list[Problem],
    settings: GenerateSettings,
    reporter: Reporter,
    is_generated: bool,
) -> tuple[list[str], Measurement]:
    """Each is posed as training would pose it. All get the same room, which so gives no answer away."""
    trained = {} if engine.record is None else engine.record.settings
    conversations = [
        problem.conversation if isinstance(problem, PosedInChat) else None for problem in problems
    ]
    is_chat = settings.chat or bool(trained.get("chat"))
    passages = [Passage(problem.response, problem.prompt) for problem in problems]
    longest = max(len(prompt_and_response(engine.tokenizer, passage)[1]) - 1 for passage in passages)
    if is_chat:
        alone = engine.tokenizer.encode_many([problem.response for problem in problems])
        longest = max(longest, *(len(encoding.tokens) for encoding in alone))

    # A run that has learned a generator's own responses writes none longer, unless they are free text.
    knows_form = is_generated and task.has_fixed_form and task in map(task_of, trained.get("data", []))
    is_exact = knows_form and "max_tokens" not in settings.model_fields_set
    if "max_tokens" not in settings.model_fields_set:
        room = longest if knows_form else _generous_room(task, engine, longest)
        settings = settings.replace(max_tokens=min(room, limits.GENERATED_TOKENS))
    settings = settings.replace(chat=is_chat)

    given = [
        one.prompt if is_chat else given_text(engine.tokenizer, passage)
        for one, passage in zip(problems, passages, strict=True)
    ]
    prompts = [conversation or text for conversation, text in zip(conversations, given, strict=True)]
    results = generate_responses(engine, prompts, settings, reporter)
    # The model writes the end of a prompt again, if that shares a token with the response.
    texts = [
        result.text.removeprefix(problem.prompt[len(text) :])
        for result, problem, text in zip(results, problems, given, strict=True)
    ]
    metrics = generation_metrics(results) | ({"truncated": 0.0} if is_exact else {})
    return texts, Measurement(metrics, len(problems), settings=settings.model_dump())


def _generous_room(task: Task, engine: "LLM", longest: int) -> int:
    """Under full attention the room is a canvas, and one far longer than those of training stays blank."""
    learned = 0 if engine.record is None else engine.record.corpus.get("longest_response", 0)
    if learned and engine.sampler.is_bidirectional:
        return int(max(longest, learned) + max(1, engine.method.overhang // 2))
    return max(task.max_tokens, 2 * longest)


def _problems_in_file(task: Task, data: DataName, skip_log: SkipLog) -> Iterator[Problem]:
    for passage in Corpus(DataSettings(data=(data,)), "test", skip_log=skip_log).passages():
        if passage.prompt is None or (answer := task.answer_in(passage.text)) is None:
            skip_log.add(
                "Rows skipped", f"{passage.place} has no prompt, or no answer in {task.name}'s form."
            )
        elif (conversation := passage.conversation) is None:
            yield Problem(passage.prompt, passage.text, answer)
        else:
            asked = conversation.up_to(conversation.answers[-1])
            yield PosedInChat(passage.prompt, passage.text, answer, conversation=asked)


def _puzzles_in(data: DataName) -> Iterator[tuple[str, str | BothwaysError]]:
    if isinstance(data, str) and data.startswith(TASK_PREFIX):
        if (named := TaskData.parse(data)).task is not sudoku.SUDOKU:
            raise BothwaysError(f"sudoku cannot be measured on {data}", "use task:sudoku")
        yield from ((data, puzzle) for puzzle, _ in sudoku.puzzles(named.split or "test", named.count))
    else:
        yield from read_tables(data, ("puzzle",), lambda row: sudoku.parse(row.label("puzzle")))


def generate_responses(
    engine: "LLM", prompts: Sequence[str | Conversation], settings: GenerateSettings, reporter: Reporter
) -> list[GenerateResult]:
    from bothways.inference.generate import generate_all  # the readers above run before PyTorch loads

    results: list[GenerateResult] = []
    with reporter.progress(lambda: ("problems", len(results), len(prompts))):
        for outcome in generate_all(engine, prompts, settings):
            results.append(unwrap(outcome))
    return results


def generation_metrics(results: list[GenerateResult]) -> dict[str, float]:
    passes = sum(result.passes for result in results)
    tokens = sum(result.tokens + (result.finish == "end") for result in results)
    return {
        "truncated": fmean(result.finish == "length" for result in results),
        "passes": passes / len(results),
        "tokens_per_pass": tokens / passes,
    }
