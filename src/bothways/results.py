"""What `fill`, `score` and `evaluate` return. The fields are the keys of the command line's JSON."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from bothways.report import html, terminal


@dataclass(frozen=True)
class Fill:
    text: str
    gaps: list[str]
    logprob: float  # natural log, of the whole text
    probability: float  # a share among the candidates found
    offsets: list[tuple[int, int]]  # where each gap's fill lies in `text`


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


class Result:
    def to_dict(self: Any) -> dict[str, Any]:
        """The object that `--json` prints."""
        return asdict(self)

    def __str__(self: Any) -> str:
        return terminal.as_text(self)

    def _repr_html_(self: Any) -> str:
        return html.fragment(self)


@dataclass(frozen=True)
class FillResult(Result):
    input: str
    fills: list[Fill]  # best first, or in the order drawn
    windowed: bool  # if so, `logprob` covers only the text near the gaps

    @property
    def best(self) -> Fill:
        return max(self.fills, key=lambda fill: fill.probability)


@dataclass(frozen=True)
class ScoreResult(Result):
    input: str
    text: str  # the input without markup, which the offsets count in
    logprob: float
    words: list[Word]
    spans: list[Span]
    both_kind: Literal["estimate", "given_length", "bound"] | None
    windowed: bool  # if so, later words saw only the most recent text


@dataclass(frozen=True)
class EvalResult(Result):
    task: str
    model: str
    metrics: dict[str, float]
    settings: dict[str, Any]  # what it takes to get these numbers again
