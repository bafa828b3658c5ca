"""The settings of `generate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

from bothways import limits
from bothways.errors import BothwaysError
from bothways.settings.checked import Checked, within

DEFAULT_THRESHOLD = 0.9
DEFAULT_BLOCK = 32
DECODING = ("threshold", "per_pass", "block", "cache", "revise")  # the settings that a task may vary
CacheKind = Literal["exact", "static", "none", "prefix", "dual"]


class GenerateOptions(TypedDict, total=False):
    max_tokens: int
    temperature: float
    top_p: float
    seed: int | None
    stop: str | Sequence[str]
    chat: bool
    system: str | None
    threshold: float | None
    per_pass: int | None
    block: int | None
    cache: CacheKind
    revise: int | None


@dataclass(frozen=True)
class GenerateSettings(Checked):
    max_tokens: int = within(64, 1, limits.GENERATED_TOKENS)
    temperature: float = within(0.0, 0, 100)
    top_p: float = within(1.0, 0.001, 1)
    seed: int | None = None
    stop: tuple[str, ...] = ()
    chat: bool = False
    system: str | None = None
    threshold: float | None = within(None, 0, 1)
    per_pass: int | None = within(None, 1, limits.GENERATED_TOKENS)
    block: int | None = within(None, 1, limits.GENERATED_TOKENS)
    cache: CacheKind = "exact"
    revise: int | None = within(None, 1, limits.GENERATED_TOKENS)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.threshold is not None and self.per_pass is not None:
            raise BothwaysError("There is both --threshold and --per-pass; give one of them.")
        if self.temperature == 0 and (self.seed is not None or self.top_p < 1):
            raise BothwaysError("--seed and --top-p change nothing in greedy decoding; add --temperature.")
        if not all(self.stop):
            raise BothwaysError("A stop string is empty; give at least one character.")
        if self.system is not None and not self.chat:
            raise BothwaysError("A system message needs a conversation; add --chat.")

    @property
    def is_approximate(self) -> bool:
        return self.cache in ("prefix", "dual")
