"""What every reader of a corpus yields, and the count of what it could not use as it was."""

from collections import Counter
from dataclasses import dataclass, field

Message = dict[str, str]


@dataclass(frozen=True)
class Passage:
    """Text to predict: a stretch of a document, or the response to a prompt or a conversation."""

    text: str
    prompt: str | list[Message] | None = None
    begins: bool = True  # a long document comes in several passages
    ends: bool = True
    place: str = ""


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    firsts: dict[str, str] = field(default_factory=dict)

    def add(self, what: str, example: str) -> None:
        self.counts[what] += 1
        self.firsts.setdefault(what, example)

    def lines(self) -> list[str]:
        return [f"{what}: {count:,}. The first: {self.firsts[what]}" for what, count in self.counts.items()]
