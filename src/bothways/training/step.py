"""One optimizer step, in micro-batches that fit the memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any

import torch
from torch import Tensor, nn

from bothways.config import VALIDATION_LOSS, TrainSettings
from bothways.errors import BothwaysError, attempt
from bothways.graphs.graph import Graph
from bothways.layout.builders import causal_layout
from bothways.methods.base import Method, Objective
from bothways.methods.batch import Batch, Example
from bothways.model.device import activation_bytes, free_memory, is_out_of_memory
from bothways.model.formats import unused_modules
from bothways.model.hooks import checkpoint_contexts
from bothways.model.runner import ModelRunner
from bothways.model.support import check_runner
from bothways.model.tokenizer import Tokenizer
from bothways.training.distributed import Distributed, is_shard
from bothways.training.rows import LaidOutRow

# How many rows a micro-batch can hold, and whether activations must be recomputed.
#
# Running out of memory in one process would leave the others waiting. So sizes are tried from a small one
# upward, each only if the last two say that it will fit. A real run measures its GPU, and a dry run measures
# fake tensors.

USABLE_SHARE = 0.88  # of a GPU; the rest is for fragmentation, and for rows with more slots than the trial's
CPU_ACTIVATION_BYTES = 2**30
FIRST_TRIAL = 128  # tokens
LEAST_GROWTH = 1.05
DRAWS = 8  # of a trial row's layouts, of which the largest is used
TRIAL_PROMPT = 4
CURE = "use a smaller model or --length, LoRA, --activation-checkpointing, or more devices with --fsdp"

# The peak bytes of a micro-batch with that many tokens, with or without activation checkpointing.
Trial = Callable[[int, bool], float]


@dataclass(frozen=True)
class Fit:
    rows: int  # in a micro-batch; 0 if not even one fits
    checkpointing: bool


def fit_by_trying(
    trial: Trial, method: Method, settings: TrainSettings, rows: int, room: float, is_fake: bool = False
) -> Fit:
    """`rows` is one device's share of a step. A fake trial cannot run out of memory."""
    choices = [bool(settings.activation_checkpointing)]
    is_refused = isinstance(
        attempt(method.check, settings.replace(activation_checkpointing=True)), BothwaysError
    )
    if settings.activation_checkpointing is None and not is_refused:
        choices.append(True)
    least = math.ceil(rows / settings.accumulation) if settings.accumulation else 1
    for checkpointing in choices:
        most = least if settings.accumulation else rows
        if is_fake and most == least:
            tokens = most * settings.length * (trial(most * settings.length, checkpointing) <= room)
        else:
            tokens = _most_tokens(trial, checkpointing, settings.length, most * settings.length, room)
        if tokens // settings.length >= least:
            return Fit(tokens // settings.length, checkpointing)
    return Fit(0, choices[-1])


def _most_tokens(trial: Trial, checkpointing: bool, length: int, wanted: int, room: float) -> int:
    def in_rows(tokens: float) -> int:
        return int(tokens if tokens < length else tokens - tokens % length)

    fitting = min(FIRST_TRIAL, length // 2)
    trial(fitting, checkpointing)  # this allocates the gradients, which later trials keep
    before, tokens = trial(fitting, checkpointing), 2 * fitting
    while tokens > fitting and (peak := trial(tokens, checkpointing)) <= room:
        allowed = tokens + (room - peak) / max(1.0, (peak - before) / (tokens - fitting))
        before, fitting, tokens = peak, tokens, in_rows(min(2 * tokens, wanted, allowed))
        if tokens < min(length, fitting * LEAST_GROWTH):
            break
    return fitting


def trial_rows(tokens: int, length: int, method: Method, blank: Example) -> list[LaidOutRow]:
    """Made-up rows, as large as the method's usually get. Half of each is an effect in its concept graph."""
    size = min(tokens, length)
    graph = Graph([(0, TRIAL_PROMPT), (size // 2, size)], [(0, 1)]) if method.needs_graphs else None
    token = next(place for place in range(4) if place not in (blank.mask, blank.eos))
    example = replace(blank, tokens=[token] * size, prompt=TRIAL_PROMPT, graph=graph)
    draws = (method.layouts(example, Random(seed)) for seed in range(DRAWS))
    largest = max(draws, key=lambda layouts: sum(len(layout) + len(layout.slots) / 4 for layout in layouts))
    return [[(example, largest)]] * (tokens // size)


def fit_by_estimate(config: Any, method: Method, settings: TrainSettings) -> Fit:
    """For a device that cannot report its peak. A CPU also runs small micro-batches faster."""
    rows = CPU_ACTIVATION_BYTES // activation_bytes_per_row(config, method, settings)
    return Fit(max(1, rows), bool(settings.activation_checkpointing))


def activation_bytes_per_row(config: Any, method: Method, settings: TrainSettings) -> int:
    holds_few = settings.activation_checkpointing or method.gradient_cut == "layers"
    return activation_bytes(config, settings.length, 2 if holds_few else None)


# One optimizer step: micro-batches, gradient accumulation, clipping and AdamW.
#
# Nothing in a step reads the device. Its losses stay there until `read` is asked for them.

TERMS_PREFIX = "terms"
BETAS = 0.9, 0.99
MOMENT_BYTES = 8


@dataclass(frozen=True)
class UnreadStep:
    values: Tensor  # this rank's share of each term, and then the norm of the whole gradient
    progress: float


class TrainStep:
    def __init__(
        self,
        model: Any,
        method: Method,
        settings: TrainSettings,
        world: Distributed,
        blank: Example,
        tokenizer: Tokenizer,
    ) -> None:
        self.model, self.method, self.settings, self.world = model, method, settings, world
        self.blank, self.peak_memory = blank, 0
        for module in unused_modules(model):
            module.requires_grad_(False)
        self.runner = runner = ModelRunner(model)
        self.objective = Objective(method, runner, settings.seed)
        self.objective.modules.to(world.device)
        if world.is_sharded:
            world.shard(model)
            runner.is_sharded = True
        check_runner(runner, tokenizer)
        method.check_model(runner)
        _ = (
            runner.output_layer,
            runner.footprint,
        )  # they need forward passes, which all ranks must make together
        self._reshard()
        if method.is_one_graph and not world.is_sharded:
            runner.forward = world.replicate(model)

        self.model_parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        of_terms = dict(self.objective.modules.named_parameters(TERMS_PREFIX))
        self.parameters = self.model_parameters | of_terms
        self._averaged_by_hand = list(
            (of_terms if method.is_one_graph or world.is_sharded else self.parameters).values()
        )
        # One kernel cannot take both shards and whole tensors.
        self._kinds = [
            alike
            for kind in (False, True)
            if (alike := [p for p in self.parameters.values() if is_shard(p) == kind])
        ]
        groups = [
            {"params": [p for p in alike if (p.ndim > 1) == is_matrix], "weight_decay": decay}
            for alike in self._kinds
            for is_matrix, decay in ((True, settings.weight_decay), (False, 0.0))
        ]
        self.adam = torch.optim.AdamW(groups, betas=BETAS, fused=True)
        self._optimizer = world.accelerator.prepare_optimizer(self.adam, device_placement=False)
        self._rows = math.ceil(settings.batch_size / world.size)
        self.micro_batches, self.is_checkpointed = 1, False

    def fit_to_memory(self) -> None:
        """Choose the micro-batches and activation checkpointing. Call it before restoring the optimizer."""
        settings, device = self.settings, self.world.device
        if device.type == "cuda":
            room = min(self.world.all_gather(free_memory(device) + torch.cuda.memory_allocated(device)))
            fit = fit_by_trying(self._trial, self.method, settings, self._rows, USABLE_SHARE * room)
            self.adam.zero_grad()
            torch.cuda.reset_peak_memory_stats(device)
            self.peak_memory = 0
            if not fit.rows:
                raise BothwaysError(
                    f"The smallest micro-batch does not fit in the {room / 1e9:.0f} GB that are free", CURE
                )
        else:
            fit = fit_by_estimate(self.runner.config, self.method, settings)
        self.micro_batches = settings.accumulation or math.ceil(self._rows / fit.rows)
        self._checkpoint_activations(fit.checkpointing)

    def optimize(self, rows: Sequence[LaidOutRow], learning_rate: float, progress: float) -> UnreadStep:
        """Take a step on this rank's rows of a batch."""
        self.model.train()
        while (shares := self._gradients(rows, progress)) is None:
            self.adam.zero_grad()
            self.micro_batches = min(self._rows, 2 * self.micro_batches)
        self.world.average_gradients(self._averaged_by_hand)
        self.world.accelerator.unscale_gradients(self._optimizer)
        norm = self._clip()
        for group in self.adam.param_groups:
            group["lr"] = learning_rate
        self._optimizer.step()
        self.adam.zero_grad()
        return UnreadStep(torch.cat([shares, norm[None]]), progress)

    def read(self, steps: Sequence[UnreadStep]) -> list[dict[str, float]]:
        """The metrics of each of those steps. This waits for the device."""
        metrics = []
        for step, (*shares, norm) in zip(
            steps, torch.stack([step.values for step in steps]).tolist(), strict=True
        ):
            loss, values = self._summed(shares, step.progress)
            logged = [term.name for term in self.objective.terms if not term.is_held_out_measure]
            losses = {"loss": loss} | {name: values[name] for name in logged if len(logged) > 1}
            if math.isfinite(norm):
                losses["gradient_norm"] = norm
            elif self.world.accelerator.scaler is None:  # float16 overflows on purpose, and skips those steps
                losses["loss"] = math.nan
            metrics.append(losses)
        return metrics

    def evaluate(self, rows: Sequence[LaidOutRow], total: int) -> dict[str, float]:
        """The loss on `total` rows, with its terms weighted as at the start. `rows` are this rank's part."""
        micro_batches = math.ceil(total * self.micro_batches / self.settings.batch_size)
        with self.runner.inference():
            shares = self._shares(rows, micro_batches, 0.0, is_training=False)
        self._reshard()
        loss, values = self._summed(shares.tolist(), 0.0)
        measures = {term.name: values[term.name] for term in self.objective.terms if term.is_held_out_measure}
        return {VALIDATION_LOSS: loss, **measures}

    def _gradients(self, rows: Sequence[LaidOutRow], progress: float) -> Tensor | None:
        """None if a lone GPU ran out of memory, and can try again with more micro-batches."""
        try:
            with self.runner.layout_attention():
                return self._shares(rows, self.micro_batches, progress, is_training=True)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            if self.world.size > 1 or self.settings.accumulation or self.micro_batches >= self._rows:
                tokens = math.ceil(self._rows / self.micro_batches) * self.settings.length
                raise BothwaysError(
                    f"Out of memory for the activations of {tokens:,} tokens at once",
                    "raise --accumulation, lower --length, or add --activation-checkpointing",
                ) from None
            return None

    def _shares(
        self, rows: Sequence[LaidOutRow], micro_batches: int, progress: float, is_training: bool
    ) -> Tensor:
        terms = self.objective.terms
        batches = [
            batch_of(rows[part::micro_batches], self.runner, self.blank) for part in range(micro_batches)
        ]
        counts = self.world.all_reduce([sum(term.count(batch) for batch in batches) for term in terms])
        shares = torch.zeros(len(terms), device=self.world.device)
        backward = self._backward if is_training else None
        while batches:
            with self.world.accumulating(self.runner.forward, is_last=len(batches) == 1):
                with self.world.accelerator.autocast():  # popped, so that its logits are freed with it
                    loss, parts = self.objective.loss(batches.pop(0), counts, progress, backward)
                if is_training and loss.requires_grad:
                    self._backward(loss)
            shares += parts
        self.peak_memory = max(self.peak_memory, self.world.memory_in_use())
        return shares

    def _summed(self, shares: list[float], progress: float) -> tuple[float, dict[str, float]]:
        """The loss and each term, over all ranks."""
        terms = self.objective.terms
        values = dict(zip((term.name for term in terms), self.world.all_reduce(shares), strict=True))
        return sum(term.weight(progress) * values[term.name] for term in terms), values

    def _backward(self, share: Tensor) -> None:
        """Gradients are averaged over the ranks, and this is a share of a sum."""
        self.world.accelerator.backward(share * self.world.size)

    def _clip(self) -> Tensor:
        """Returns the gradient's norm before clipping."""
        norms = (
            nn.utils.get_total_norm([p.grad for p in alike if p.grad is not None]) for alike in self._kinds
        )
        norm: Tensor = torch.stack([self.world.gathered(norm).to(self.world.device) for norm in norms]).norm()
        for alike in self._kinds if self.settings.clip else ():
            nn.utils.clip_grads_with_norm_(alike, self.settings.clip, norm)
        return norm

    def _trial(self, tokens: int, checkpointing: bool) -> float:
        self.model.train()
        self._checkpoint_activations(checkpointing)
        rows = trial_rows(tokens, self.settings.length, self.method, self.blank)
        torch.cuda.reset_peak_memory_stats(self.world.device)
        try:
            with self.runner.layout_attention():
                self._shares(rows, 1, 0.0, is_training=True)
        except RuntimeError as error:
            if self.world.size > 1 or not is_out_of_memory(error):
                raise
            return math.inf
        trained = sum(p.numel() / (self.world.size if is_shard(p) else 1) for p in self.parameters.values())
        return max(self.world.all_gather(self.world.memory_in_use())) + MOMENT_BYTES * trained

    def _checkpoint_activations(self, is_wanted: bool) -> None:
        if is_wanted != self.is_checkpointed:
            checkpoint_activations(self.model, is_wanted)
        self.is_checkpointed = is_wanted

    def _reshard(self) -> None:
        """FSDP leaves the embeddings and the head gathered after a forward pass that has no backward."""
        if self.world.is_sharded:
            self.model.reshard()


def checkpoint_activations(model: Any, is_wanted: bool) -> None:
    if is_wanted:
        # The reentrant kind silently drops the gradient of a term that reads inner activations.
        model.activation_checkpointing_enable({"use_reentrant": False, "context_fn": checkpoint_contexts})
    else:
        model.activation_checkpointing_disable()


def batch_of(rows: Sequence[LaidOutRow], runner: ModelRunner, blank: Example) -> Batch:
    pairs = [pair for row in rows for pair in row]
    layouts = [layout for _, several in pairs for layout in several]
    if not any(len(layout.slots) for layout in layouts):  # all ranks must run as many micro-batches
        layouts.append(causal_layout([blank.bos], blank.bos).replace(weights=torch.zeros(1)))
    return Batch([example for example, _ in pairs], layouts, runner)
