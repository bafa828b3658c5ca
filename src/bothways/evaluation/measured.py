"""What any task hands back, before it is labelled with the model."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Measured:
    metrics: dict[str, float]
    examples: int
    skipped: list[str]
    settings: dict[str, Any]
