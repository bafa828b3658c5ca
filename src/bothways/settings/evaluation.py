"""The settings of the tasks that measure a model on running text."""

from dataclasses import dataclass

from bothways import limits
from bothways.settings.checked import within
from bothways.settings.training import DataSettings

TEXT_TASKS = ("perplexity", "conditionals", "mauve", "decoding")
DEFAULT_JUDGE = "openai-community/gpt2-large"  # the default of the mauve-text package


@dataclass(frozen=True)
class TextTaskSettings(DataSettings):
    limit: int | None = within(None, 1, limits.EXAMPLES)
    spread: bool = False
    length: int | None = within(None, limits.SMALLEST_WINDOW, limits.ROW_TOKENS)
    seed: int = within(0, 0, 2**32 - 1)
    draws: int = within(8, 2, 10_000)
    judge: str = DEFAULT_JUDGE
