"""The settings of `fill` and `score`."""

from dataclasses import dataclass
from typing import Literal, TypedDict, get_args

from bothways import limits
from bothways.errors import BothwaysError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
DEFAULT_EFFORT = 3
DEFAULT_FILLS = 5

Punctuation = Literal["attach", "separate"]


class FillOptions(TypedDict, total=False):
    """FillSettings as keywords, for editors and type checkers."""

    n: int
    effort: int
    sample: bool
    seed: int | None
    gap: str | None
    max_tokens: int | None
    fast: bool


class ScoreOptions(TypedDict, total=False):
    left_only: bool
    spans_only: bool
    punctuation: Punctuation
    word_ending: bool
    markup: bool
    effort: int


@dataclass(frozen=True)
class FillSettings:
    n: int = DEFAULT_FILLS
    effort: int = DEFAULT_EFFORT
    sample: bool = False
    seed: int | None = None
    gap: str | None = None
    max_tokens: int | None = None
    fast: bool = False

    def __post_init__(self) -> None:
        limits.check_range("n", self.n, 1, limits.FILLS)
        limits.check_range("effort", self.effort, 1, limits.EFFORT)
        if self.max_tokens is not None:
            limits.check_range("max-tokens", self.max_tokens, 1, limits.GAP_TOKENS)
        if self.seed is not None and not self.sample:
            raise BothwaysError(
                "A seed changes nothing in a search for the best fills; add --sample, or drop it."
            )
        if self.gap is not None and (not self.gap.strip() or "\\" in self.gap):
            raise BothwaysError("The gap marker is blank or has a backslash; use one such as [MASK] or _.")


@dataclass(frozen=True)
class ScoreSettings:
    left_only: bool = False
    spans_only: bool = False
    punctuation: Punctuation = "attach"
    word_ending: bool = True
    markup: bool = True
    effort: int = DEFAULT_EFFORT

    def __post_init__(self) -> None:
        limits.check_range("effort", self.effort, 1, limits.EFFORT)
        if self.punctuation not in get_args(Punctuation):
            raise BothwaysError(f"Unknown punctuation rule {self.punctuation!r}; use attach or separate.")
