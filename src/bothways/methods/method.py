"""What a method is: a way to turn examples into layouts, loss terms, and a way to ask for a conditional."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from bothways import layout
from bothways.layout import NO_TARGET, Layout
from bothways.settings.checked import Checked

METHODS: dict[str, type["Method"]] = {}


@dataclass(frozen=True)
class Example:
    """The tokens of one text, and the special tokens that a layout of it may need."""

    tokens: Sequence[int]
    prompt: int  # this many tokens at the start are always given, and never predicted
    bos: int
    mask: int = NO_TARGET  # a real token only for a method that sets `needs_mask`
    eos: int = NO_TARGET  # the last token, if the text ends here and is not merely cut


@dataclass(frozen=True)
class Decoding:
    """Which of `generate`'s decoders suits a method."""

    kind: Literal["causal", "blocks", "canvas"] = "causal"
    size: int = 1  # of a block
    shift: bool = False  # whether a token is predicted from the slot before it


class Batch:
    """The examples of one forward pass and their layouts. The pass runs when `logits` is first read."""

    def __init__(
        self, examples: list[Example], layouts: list[Layout], run: Callable[[Sequence[Layout]], Tensor]
    ) -> None:
        self.examples, self.layouts = examples, layouts
        self.run = run  # logits for any other layouts, with gradients

    @cached_property
    def logits(self) -> Tensor:
        """[predictions, vocabulary], for each layout in turn."""
        return self.run(self.layouts)


class Term(ABC):
    """One part of a loss: the sum of `total` over a whole step, divided by the sum of `count`.

    Keeping the two apart makes the loss the same however a step is split over passes and devices.
    """

    name: str

    def count(self, batch: Batch) -> float:
        """Asked before anything runs, so it must not read the logits."""
        return sum(float(built.weights.sum()) for built in batch.layouts)

    @abstractmethod
    def total(self, batch: Batch) -> Tensor: ...


class CrossEntropy(Term):
    name = "cross_entropy"

    def total(self, batch: Batch) -> Tensor:
        logits = batch.logits.float()
        targets = torch.cat([built.targets for built in batch.layouts]).to(logits.device)
        weights = torch.cat([built.weights for built in batch.layouts]).to(logits.device)
        losses = torch.nn.functional.cross_entropy(logits, targets, ignore_index=NO_TARGET, reduction="none")
        return (weights * losses).sum()


@dataclass(frozen=True)
class Method(Checked, ABC):
    """Subclass it as a frozen dataclass with a `name`. Its fields are its settings, stored with each run."""

    name: ClassVar[str]
    needs_mask: ClassVar[bool] = False
    stays_causal: ClassVar[bool] = True  # whether the model still predicts the next token by a plain pass

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "name" in vars(cls):
            METHODS[cls.name] = cls

    @property
    def overhang(self) -> int:
        """How many positions past an example's end its layouts may reach."""
        return 0

    @property
    def decoding(self) -> Decoding:
        return Decoding()

    @property
    def sees_ahead(self) -> bool:
        """Whether it learns to predict a token from later ones, beyond its own block."""
        return not self.stays_causal and self.decoding.kind in ("causal", "canvas")

    def starting_from(self, is_pretrained: bool, base: "Method | None") -> Self:
        """Settle any setting that depends on the model, which `base` trained if it is a run."""
        return self

    @abstractmethod
    def layouts(self, example: Example, chance: Random) -> list[Layout]:
        """What to train on. All randomness must come from `chance`, or a run cannot resume exactly."""

    def terms(self) -> list[Term]:
        return [CrossEntropy()]

    def query(self, example: Example, given: Sequence[int], asked: Sequence[int]) -> list[Layout]:
        """Layouts that predict the tokens at `asked` in turn, each from `given` and those before it.

        Both lists are `arranged`, and `asked` may stop early.
        The default is the anchored layout, which works to a degree with no training.
        """
        whole = layout.conditional(example.tokens, set(given), example.bos)
        return [whole.keeping(slice(len(asked))).trimmed()]

    def likelihood(self, example: Example) -> list[Layout]:
        """Layouts whose log probabilities add up to the response's, exactly."""
        return self.query(example, range(example.prompt), range(example.prompt, len(example.tokens)))

    def arranged(self, indices: Collection[int], chance: Random) -> list[int]:
        """The order in which it reads or predicts a set of tokens."""
        return sorted(indices)
