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

    @property
    def whole_text(self) -> str:
        if not self.prompt:
            return self.text
        return f"{self.prompt if isinstance(self.prompt, str) else self.prompt[-1]['content']}\n{self.text}"


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    firsts: dict[str, str] = field(default_factory=dict)

    def add(self, what: str, example: str) -> None:
        self.counts[what] += 1
        self.firsts.setdefault(what, example)

    def lines(self) -> list[str]:
        return [f"{what}: {count:,}. The first: {self.firsts[what]}" for what, count in self.counts.items()]
