"""Loss terms, and the forward pass that they share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor, nn

from bothways.graphs.graph import Graph
from bothways.layout import NO_TARGET, Layout
from bothways.model.attention import Attending, Plan, Segment
from bothways.model.layers import Visitor, visiting
from bothways.model.network import Network


@dataclass(frozen=True)
class Example:
    """The tokens of one text, and the special tokens that a layout of it may need."""

    tokens: Sequence[int]
    prompt: int  # this many tokens at the start are always given, and never predicted
    bos: int
    mask: int = NO_TARGET  # a real token only for a method that sets `needs_mask`
    eos: int = NO_TARGET  # the last token, if the text ends here and is not merely cut
    graph: Graph | None = None  # over the tokens, for a method that sets `needs_graphs`


class Batch:
    """The examples of one forward pass and their layouts. The pass runs when `logits` is first read."""

    def __init__(self, examples: list[Example], layouts: list[Layout], network: Network) -> None:
        self.examples, self.layouts, self._network = examples, layouts, network
        self._visitor: Visitor | None = None
        self._attention: list[Attending] | None = None

    def run(self, layouts: Sequence[Layout], visit: Visitor | None = None, fused: bool = True) -> Tensor:
        """Logits for any other layouts, with gradients. Only without `fused` is there a second derivative."""
        return self._pass(Plan([Segment(built) for built in layouts], fused=fused), visit)

    @cached_property
    def logits(self) -> Tensor:
        """[predictions, vocabulary], for each layout in turn."""
        plan = Plan([Segment(built) for built in self.layouts])
        plan.collector = None if self._attention is None else self._attention.append
        logits = self._pass(plan, self._visitor)
        # Checkpointed layers run again in the backward pass, and the visitor holds this batch.
        plan.collector = self._visitor = None
        return logits

    @property
    def attention(self) -> list[Attending]:
        """For each layer. It is kept only if a term sets `reads_attention`."""
        _ = self.logits
        return self._attention or []

    @cached_property
    def logprobs(self) -> Tensor:
        return self.logits.to(torch.promote_types(self.logits.dtype, torch.float32)).log_softmax(-1)

    @cached_property
    def targets(self) -> Tensor:
        return torch.cat([built.targets for built in self.layouts]).to(self._network.device)

    @cached_property
    def weights(self) -> Tensor:
        return torch.cat([built.weights for built in self.layouts]).to(self._network.device)

    @cached_property
    def slots(self) -> Tensor:
        """[predictions]: where each is made, among all the slots of the pass."""
        lengths = torch.tensor([len(built) for built in self.layouts])
        starts = (lengths.cumsum(0) - lengths).tolist()
        own = [built.slots + start for built, start in zip(self.layouts, starts, strict=True)]
        return torch.cat(own).to(self._network.device)

    def _pass(self, plan: Plan, visit: Visitor | None) -> Tensor:
        with nullcontext() if visit is None else visiting(self._network, visit):
            return self._network.run(plan)


class Term(ABC):
    """One part of a loss: the sum of `total` over a whole step, divided by the sum of `count`.

    Keeping the two apart makes the loss the same however a step is split over passes and devices.
    """

    name: str
    reads_attention: ClassVar[bool] = False

    def count(self, batch: Batch) -> float:
        """Asked before anything runs, so it must not read the logits."""
        return sum(float(built.weights.sum()) for built in batch.layouts)

    @abstractmethod
    def total(self, batch: Batch) -> Tensor: ...

    def weight(self, progress: float) -> float:
        """Its factor in the loss, when that share of the run is done. At 0 it is only logged."""
        return 1.0

    def attach(self, network: Network) -> nn.Module | None:
        """Called once. Any weights that it returns are trained and checkpointed, but never exported."""
        return None


class LayerTerm(Term):
    """A mean over layers, of something that each layer can learn from alone."""

    @abstractmethod
    def in_layers(self, batch: Batch, first: int, states: Tensor) -> Tensor:
        """The sum over layers from `first` on, whose outputs are states [layers, predictions, width]."""

    def total(self, batch: Batch) -> Tensor:
        raise TypeError("a LayerTerm is computed while the pass runs")


class CrossEntropy(Term):
    name = "cross_entropy"

    def total(self, batch: Batch) -> Tensor:
        return cross_entropy(batch, batch.logprobs)


def cross_entropy(batch: Batch, logprobs: Tensor) -> Tensor:
    losses = nn.functional.nll_loss(logprobs, batch.targets, ignore_index=NO_TARGET, reduction="none")
    return (batch.weights * losses).sum()
