"""What every job on one model shares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bothways import limits
from bothways.decode.tree import TokenTree
from bothways.layout import NO_TARGET
from bothways.methods import Causal, Example, Method, restored
from bothways.methods.objective import Objective
from bothways.model.check import checked_network
from bothways.model.network import Network
from bothways.model.vocabulary import Vocabulary
from bothways.runs.record import Record


@dataclass
class Decoder:
    network: Network
    vocabulary: Vocabulary
    window: int  # the most tokens that one text may have, the beginning-of-text token included
    record: Record | None = None  # None for a stock model
    method: Method = field(default_factory=Causal)
    origin: Path | None = None  # the run or checkpoint that it came from
    objective: Objective | None = None  # only while it is being trained
    before_pass: Callable[[], None] | None = None  # it may raise, to stop work that nobody wants
    expected_tokens: int = 0  # a rough total of the work asked for so far, for a progress bar

    @classmethod
    def checked(
        cls, model: Any, tokenizer: Any, window: int | None = None, record: Record | None = None
    ) -> "Decoder":
        """Wrap a model, after finding out whether it runs layouts or needs plain passes."""
        return cls.of(*checked_network(model, tokenizer), window, record)

    @classmethod
    def of(
        cls, network: Network, vocabulary: Vocabulary, window: int | None, record: Record | None
    ) -> "Decoder":
        method = Causal() if record is None else restored(record.method).plain
        if window is None:
            window = min(network.context or limits.DEFAULT_WINDOW, limits.DEFAULT_WINDOW)
            if record is not None and record.window is not None:
                window = min(record.window, network.context or record.window)
        limits.check_range(
            "window", window, limits.SMALLEST_WINDOW, network.context or limits.TEXT_CHARACTERS
        )
        return cls(network, vocabulary, window, record, method)

    @property
    def trained_length(self) -> int:
        """How many tokens a conditional query should have, where there is a choice."""
        return self.window - 1 if self.record is None else min(self.record.length, self.window - 1)

    def new_tree(self) -> TokenTree:
        return TokenTree(self.vocabulary.bos)

    def example(self, tokens: Sequence[int], prompt: int = 0) -> Example:
        blank = blank_example(self.vocabulary, None if self.record is None else self.record.mask_token)
        return replace(blank, tokens=tokens, prompt=prompt)


def blank_example(vocabulary: Vocabulary, mask: int | None) -> Example:
    return Example([], 0, vocabulary.bos, NO_TARGET if mask is None else mask, vocabulary.eos)
