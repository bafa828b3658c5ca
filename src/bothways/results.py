"""What the commands return. The fields are the keys of the command line's JSON."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from rich.console import RenderableType

from bothways.report import comparison, comparison_page, html, terminal


@dataclass(frozen=True)
class Fill:
    text: str
    gaps: list[str]
    logprob: float  # natural log, of the whole text
    probability: float  # a share among the candidates found
    offsets: list[list[int]]  # the [start, end] of each gap's fill in `text`


@dataclass(frozen=True)
class Word:
    word: str
    start: int
    end: int
    left: float  # surprisal in bits, given the text before
    both: float | None  # ... and given the text after as well
    entropy: float  # in bits, of the prediction for the first token
    rank: int  # of the first token in that prediction, from 1


@dataclass(frozen=True)
class Span:
    text: str
    start: int
    end: int
    left: float
    both: float | None
    entropy: float
    rank: int
    word_index: int  # of its first word, from 0


class Result(ABC):
    """Prints as a table, in a terminal and in a notebook."""

    def to_dict(self: Any) -> dict[str, Any]:
        """The object that `--json` prints."""
        return asdict(self)

    @abstractmethod
    def __rich__(self) -> RenderableType: ...

    def __str__(self) -> str:
        return terminal.as_text(self.__rich__())

    def _repr_html_(self) -> str:
        return html.STYLE + html.section(self._html())

    def _html(self) -> str:
        return html.preformatted(str(self))


@dataclass(frozen=True)
class FillResult(Result):
    input: str
    fills: list[Fill]  # best first, or in the order drawn
    windowed: bool  # if so, `logprob` covers only the text near the gaps
    given_length: bool = False  # if so, `logprob` is of the fills alone, given the rest and their lengths

    def __rich__(self) -> RenderableType:
        return terminal.fill_table(self)

    def _html(self) -> str:
        return html.fill_table(self)


@dataclass(frozen=True)
class ScoreResult(Result):
    input: str
    text: str  # the input without markup, which the offsets count in
    logprob: float
    words: list[Word]
    spans: list[Span]
    both_kind: Literal["estimate", "given_length", "bound"] | None
    windowed: bool  # if so, later words saw only the most recent text

    def __rich__(self) -> RenderableType:
        return terminal.score_table(self)

    def _html(self) -> str:
        return html.heat_map(self)


@dataclass(frozen=True)
class GenerateResult(Result):
    input: str
    text: str  # the continuation
    tokens: int  # how many were written
    passes: int
    finish: Literal["end", "stop", "length"]
    approximate: bool  # if so, a cache stood in for part of each pass, and may have changed the text
    windowed: bool  # if so, the start of the text had gone out of view by the end

    def __rich__(self) -> RenderableType:
        return terminal.continuation(self)


@dataclass(frozen=True)
class EvalResult(Result):
    task: str
    model: str
    metrics: dict[str, float]
    examples: int
    skipped: list[str]  # for each row that could not be used, which one and why
    settings: dict[str, Any]  # what it takes to get these numbers again
    bound: bool = False  # if so, the true perplexity is no higher, apart from the error below
    standard_errors: dict[str, float] = field(default_factory=dict)  # of metrics that are random estimates

    def __rich__(self) -> RenderableType:
        return terminal.eval_table(self)


@dataclass(frozen=True)
class TrainResult(Result):
    run: str  # the folder, which `load` and -m take
    method: str
    steps: int
    tokens: int  # of text; a method may run more slots than that
    epochs: float
    seconds: float
    tokens_per_second: float  # without validating and saving
    peak_memory: int  # bytes, of one process or device
    loss: float | None  # over the last logged steps
    validation_loss: float | None
    not_used_whole: dict[str, int]  # how many examples were cut or skipped, by reason

    def __rich__(self) -> RenderableType:
        return terminal.train_table(self)


@dataclass(frozen=True)
class CompareResult(Result):
    title: str
    description: str
    size: str | None  # None for finished runs
    baseline: str
    notes: list[str]  # ways in which the runs were not treated alike
    planned: int  # more than there are runs, in the results.json of a comparison that has not finished
    runs: list[dict[str, Any]]
    summary: list[dict[str, Any]]  # over seeds

    def __rich__(self) -> RenderableType:
        return comparison.tables(self)

    def _html(self) -> str:
        return comparison_page.body(self)


@dataclass(frozen=True)
class AnnotateResult(Result):
    output: str
    labelled_by: str  # "rule:NAME" or "model:NAME"
    rows: int
    graphs: int
    repaired: int  # of those graphs
    rejected: int  # answered, but with no graph in the answer
    reused: int  # from an earlier call, and not paid for again
    failed: list[str]  # rows that got no answer, and will be asked again
    skipped: list[str]  # rows that could not be read
    input_tokens: int  # over all calls
    output_tokens: int
    cost: float | None
    agreement: dict[str, float] | None  # of the edges with a rule's

    def __rich__(self) -> RenderableType:
        return terminal.annotate_table(self)
