"""What a loss is made of: examples, their shared forward pass, the terms, and cross-entropy in chunks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from bothways.layout.core import NO_TARGET, Layout, packed_slots
from bothways.model.attention import AttentionMetadata, SequenceInput
from bothways.model.device import to_device
from bothways.model.hooks import HiddenStateHook, hook_hidden_states
from bothways.model.kernels import AttentionInputs, attention_shares
from bothways.model.runner import ModelRunner

if TYPE_CHECKING:
    from bothways.graphs.graph import Graph

# What a loss is computed from: examples, their layouts, and the forward pass that its terms share.


@dataclass(frozen=True)
class Example:
    """The tokens of one text, and the special tokens that a layout of it may need."""

    tokens: Sequence[int]
    prompt: int  # this many tokens at the start are always given, and never predicted
    bos: int
    mask: int = NO_TARGET  # a real token only for a method that sets `needs_mask`
    eos: int = NO_TARGET  # a text that ends here, and is not merely cut, has this as its last token
    graph: "Graph | None" = None  # over the tokens, for a method that sets `needs_graphs`
    # A conversation's later prompts, as [start, end), for a method that sets `takes_several_turns`.
    unpredicted: Sequence[tuple[int, int]] = ()

    @property
    def predicted(self) -> list[int]:
        """The indices of the tokens that may be predicted."""
        ends = [self.prompt, *chain(*self.unpredicted), len(self.tokens)]
        return list(chain(*map(range, ends[::2], ends[1::2])))


class Batch:
    """A micro-batch: some examples and their layouts. The forward pass runs when it is first needed.

    With many predictions it stops short of the logits. `cross_entropy` and `entropies` then make them a chunk
    at a time, and only reading `logits` or `logprobs` makes them all at once.
    """

    def __init__(self, examples: list[Example], layouts: list[Layout], runner: ModelRunner) -> None:
        self.examples, self.layouts, self._runner = examples, layouts, runner
        self._attention: list[AttentionInputs] = []
        self._output: Tensor | None = None  # the logits, or the input of `_head` if there is one

    @cached_property
    def logits(self) -> Tensor:
        """[predictions, vocabulary], for each layout in turn."""
        with torch.set_grad_enabled(
            self._forward_output.requires_grad
        ):  # it may be read first only to be logged
            return self._forward_output if self._head is None else self._head(self._forward_output)

    @cached_property
    def logprobs(self) -> Tensor:
        """The log-softmax of `logits`. It has no gradient, so any number of terms can share it."""
        return detached_log_softmax(self.logits)

    @cached_property
    def targets(self) -> Tensor:
        return self.to_device(torch.cat([layout.targets for layout in self.layouts]))

    @cached_property
    def weights(self) -> Tensor:
        return self.to_device(torch.cat([layout.weights for layout in self.layouts]))

    @cached_property
    def slots(self) -> Tensor:
        """[predictions]: the slot of each prediction, counted over the whole packed row."""
        return self.to_device(packed_slots(self.layouts))

    @property
    def entropies(self) -> Tensor:
        """[predictions], in nats, with no gradient."""
        return self._measures[2]

    def to_device(self, values: Tensor) -> Tensor:
        """Unlike `Tensor.to`, it does not wait for the work that the device has queued."""
        return to_device(values, self._runner.device)

    def cross_entropy(self, smoothing: float = 0.0, logits: Tensor | None = None) -> Tensor:
        """The weighted sum over the predictions, with label smoothing. `logits` replaces the batch's own."""
        if logits is not None:
            return cross_entropy(logits, detached_log_softmax(logits), *self._scored, smoothing)
        if self._head is None or "logits" in vars(self):
            return cross_entropy(self.logits, self.logprobs, *self._scored, smoothing)
        if torch.is_grad_enabled():
            return self.cross_entropy_through(self._head, self._forward_output, smoothing)
        of_target, mean, _ = self._measures.unbind()
        return -(self._scored[1] * of_target.lerp(mean, smoothing)).sum()

    def cross_entropy_through(self, head: nn.Module, states: Tensor, smoothing: float = 0.0) -> Tensor:
        """The same for the logits `head(states)`, summed over any layers: [layers, predictions, width]."""
        targets, weights = (scored.expand(states.shape[:-1]).flatten() for scored in self._scored)
        return chunked_cross_entropy(
            head, states.flatten(0, -2), targets, weights, smoothing, self._runner.chunk_rows
        )

    def soft_cross_entropy(self, rows: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum for those predictions, each with several targets: both are [rows, tokens]."""
        head, states = self._head or nn.Identity(), self._forward_output.index_select(0, rows)
        return chunked_cross_entropy(head, states, targets, weights, 0.0, self._runner.chunk_rows)

    def likeliest(self, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The logits and the ids of those predictions' likeliest tokens: [rows, count], with no gradient."""
        head, states = self._head or nn.Identity(), self._forward_output.detach().index_select(0, rows)
        with torch.no_grad():
            chunks = (head(chunk).float() for chunk in states.split(self._runner.chunk_rows))
            logits, tokens = zip(*(chunk.topk(min(count, chunk.shape[1])) for chunk in chunks), strict=True)
        return torch.cat(logits), torch.cat(tokens)

    @cached_property
    def best_tokens(self) -> Tensor:
        """[predictions]: the likeliest token of each."""
        return self.likeliest(self.to_device(torch.arange(len(self.targets))), 1)[1][:, 0]

    def attention(
        self, rows: Sequence[Tensor], layers: Sequence[int] = (), by_value: bool = True
    ) -> tuple[Tensor, Tensor]:
        """The attention weights of some predictions, and their attention mask: both [rows, longest layout].

        `rows` picks the predictions of each layout. The weights are a mean over heads and `layers` (by
        default all), scaled to sum to 1. A term that calls this must set `reads_attention`.
        """
        inputs = [self._attention[layer] for layer in layers] or self._attention
        return attention_shares(inputs, self.layouts, rows, by_value)

    def run(
        self, layouts: Sequence[Layout], visit: HiddenStateHook | None = None, fused: bool = True
    ) -> Tensor:
        """Logits for any other layouts, with gradients.

        `visit(depth, states)` may replace the hidden states [slots, width] after each layer, where depth 0 is
        the embeddings. Fused attention kernels have no second derivative, so pass `fused=False` for one.
        """
        with self._visiting(visit):
            return self._runner.run(AttentionMetadata(list(map(SequenceInput, layouts)), fused=fused))

    def forward(self, visit: HiddenStateHook | None = None, keeps_attention: bool = False) -> None:
        """Run the forward pass now, for terms that need its hidden states or its attention."""
        collector = self._attention.append if keeps_attention else None
        metadata = AttentionMetadata(list(map(SequenceInput, self.layouts)), collector)
        run = self._runner.run if self._head is None else self._runner.run_to_states
        with self._visiting(visit):
            self._output = run(metadata)
        metadata.collector = None  # checkpointed layers run again in the backward pass

    @property
    def _forward_output(self) -> Tensor:
        if self._output is None:
            self.forward()
        assert self._output is not None
        return self._output

    @cached_property
    def _head(self) -> nn.Module | None:
        """What is left to run a chunk at a time, or None if the forward pass makes all the logits."""
        is_large = sum(len(layout.slots) for layout in self.layouts) > self._runner.chunk_rows
        return self._runner.output_layer if is_large else None

    @cached_property
    def _scored(self) -> tuple[Tensor, Tensor]:
        """The targets and weights, with a weight of 0 in place of a missing target."""
        return self.targets.clamp(min=0), self.weights * (self.targets != NO_TARGET)

    @cached_property
    def _measures(self) -> Tensor:
        """[3, predictions]: the target's log probability, the mean of all tokens', and the entropy."""
        head, rows, targets = self._head, self._runner.chunk_rows, self._scored[0]
        chunks = [self.logprobs] if head is None else chunked_logprobs(head, self._forward_output, rows)
        measured, start = torch.empty(3, len(targets), device=targets.device), 0
        for chunk in chunks:
            span = slice(start, start := start + len(chunk))
            of_target = chunk.gather(1, targets[span, None])[:, 0]
            measured[:, span] = torch.stack([of_target, chunk.mean(1), -chunk.exp().mul_(chunk).sum(1)])
        return measured

    def _visiting(self, visit: HiddenStateHook | None) -> AbstractContextManager[None]:
        return nullcontext() if visit is None else hook_hidden_states(self._runner.model, visit)


# The terms that a loss is the sum of. They share one forward pass.


class Term(ABC):
    """One term of a loss: the sum of `total` over a whole step, divided by the sum of `count`.

    Keeping the two apart makes the loss the same however a step is split into micro-batches and over devices.
    """

    name: str
    reads_attention: ClassVar[bool] = False  # whether it calls `Batch.attention`
    share_name: ClassVar[str | None] = None  # under which a spectrum reports its share of the gradient
    is_held_out_measure: ClassVar[bool] = False  # if so, training steps leave it out

    def count(self, batch: Batch) -> float:
        """The denominator. It is asked for before the forward pass, so it must not read the logits."""
        return sum(float(layout.weights.sum()) for layout in batch.layouts)

    @abstractmethod
    def total(self, batch: Batch) -> Tensor: ...

    def weight(self, progress: float) -> float:
        """The term's factor in the loss, once that fraction of the run is done. At 0 it is only logged."""
        return 1.0

    def check(self, runner: ModelRunner) -> None:  # noqa: B027 (most terms suit any model)
        """Raise BothwaysError for a model that the term cannot work with."""

    def attach(self, runner: ModelRunner) -> nn.Module | None:
        """Called once before training. A module that it returns is trained and saved, but never exported."""
        return None


class LayerTerm(Term):
    """A term that is a mean over layers, so that each layer can learn from its own part."""

    @abstractmethod
    def layer_total(self, batch: Batch, first: int, states: Tensor) -> Tensor:
        """The sum over layers from `first` on, whose outputs are `states` [layers, predictions, width]."""

    def total(self, batch: Batch) -> Tensor:
        raise TypeError("a LayerTerm is computed during the forward pass")


class CrossEntropy(Term):
    """The layouts' weighted cross-entropy, which is every method's default loss."""

    name = "cross_entropy"

    def total(self, batch: Batch) -> Tensor:
        return batch.cross_entropy()


# Cross-entropy that holds the logits of only one chunk of predictions at a time.
#
# A chunk's gradient is taken as soon as its loss is known, so the head's matmul never has to run again.


def chunked_cross_entropy(
    head: nn.Module, states: Tensor, targets: Tensor, weights: Tensor, smoothing: float, rows: int
) -> Tensor:
    """The weighted sum over `states` [predictions, width], `rows` of them at a time."""

    def total_of(hidden: Tensor, start: int) -> Tensor:
        logits, chunk = head(hidden), slice(start, start + rows)
        return cross_entropy(logits, detached_log_softmax(logits), targets[chunk], weights[chunk], smoothing)

    trained = [parameter for parameter in head.parameters() if parameter.requires_grad]
    starts = range(0, len(states), rows)
    if len(states) <= rows:
        return total_of(states, 0)
    # Nothing that a chunk allocates outlives it, or the holes of its logits could not be used again.
    so_far = states.new_zeros((), dtype=torch.promote_types(states.dtype, torch.float32))
    if not torch.is_grad_enabled():
        for start in starts:
            so_far += total_of(states[start : start + rows], start)
        return so_far

    of_states = torch.empty_like(states)
    of_head = [
        torch.zeros_like(parameter, dtype=torch.promote_types(parameter.dtype, torch.float32))
        for parameter in trained
    ]
    for start in starts:
        chunk_states = states[start : start + rows].detach().requires_grad_()
        total = total_of(chunk_states, start)
        of_states[start : start + rows], *parts = torch.autograd.grad(
            total, [chunk_states, *trained], materialize_grads=True
        )
        for gradient in reversed(of_head):
            gradient += parts.pop()
        so_far += total.detach()
        del total
    whole: Tensor = _KnownGradients.apply(so_far, states, *trained, of_states, *of_head)  # type: ignore[no-untyped-call]
    return whole


def chunked_logprobs(head: nn.Module, states: Tensor, rows: int) -> Iterator[Tensor]:
    for chunk in states.detach().split(rows):
        with torch.no_grad():
            logprobs = detached_log_softmax(head(chunk))
        yield logprobs


def cross_entropy(
    logits: Tensor, logprobs: Tensor, targets: Tensor, weights: Tensor, smoothing: float
) -> Tensor:
    """`targets` and `weights` are [predictions], or for soft targets [predictions, tokens]."""
    if targets.ndim == 1:
        targets, weights = targets[:, None], weights[:, None]
    total: Tensor = FusedCrossEntropy.apply(logits, logprobs, targets, weights.to(logprobs.dtype), smoothing)  # type: ignore[no-untyped-call]
    return total


def detached_log_softmax(logits: Tensor) -> Tensor:
    return logits.detach().log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))


class FusedCrossEntropy(torch.autograd.Function):
    """Cross-entropy with its gradient written out, which saves two sweeps over [predictions, vocabulary]."""

    @staticmethod
    def forward(
        context: Any, logits: Tensor, logprobs: Tensor, targets: Tensor, weights: Tensor, smoothing: float
    ) -> Tensor:
        context.save_for_backward(logprobs, targets, weights)
        context.smoothing = smoothing
        expected = logprobs.gather(1, targets)
        if smoothing:
            expected = expected.lerp(logprobs.mean(-1, keepdim=True), smoothing)
        return -(weights * expected).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, scale: Tensor) -> tuple[Tensor, None, None, None, None]:
        (logprobs, targets, weights), smoothing = context.saved_tensors, context.smoothing
        gradient = logprobs.exp()  # the softmax, from which the smoothed one-hot target is subtracted
        if smoothing:
            gradient -= smoothing / gradient.shape[1]
        weights = scale * weights
        gradient.mul_(weights.sum(1, keepdim=True)).scatter_add_(1, targets, (smoothing - 1) * weights)
        return gradient, None, None, None, None


class _KnownGradients(torch.autograd.Function):
    """A value, followed by the tensors that it depends on and then by its gradient for each."""

    @staticmethod
    def forward(context: Any, value: Tensor, *tensors: Tensor) -> Tensor:
        context.save_for_backward(*tensors[len(tensors) // 2 :])
        return value.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients = context.saved_tensors
        return None, *(gradient * scale for gradient in gradients), *[None] * len(gradients)
