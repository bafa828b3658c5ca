"""A model with its optimizer: measuring a loss, and taking a step."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bothways import layout
from bothways.methods import Batch, Example, Method
from bothways.methods.objective import Objective
from bothways.model.memory import activation_bytes
from bothways.model.network import Network
from bothways.settings.training import TrainSettings
from bothways.training.cluster import Cluster
from bothways.training.rows import Row, laid_out

TERMS_PREFIX = "terms"
BETAS = 0.9, 0.99
CPU_ACTIVATION_BYTES = 2**30
GPU_ACTIVATION_SHARE = 8


class Learner:
    def __init__(
        self,
        model: Any,
        method: Method,
        settings: TrainSettings,
        cluster: Cluster,
        blank: Example,
    ) -> None:
        self.model, self.method, self.settings, self.cluster = model, method, settings, cluster
        self._blank = blank
        self.peak_memory = 0
        self.network = Network(model)
        self.objective = Objective(method, self.network, settings.seed)
        if method.is_one_graph:
            self.network.forward = cluster.spread(model)
        self.model_parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        own = dict(self.objective.modules.named_parameters(TERMS_PREFIX))
        self.parameters = self.model_parameters | own
        self._averaged_by_hand = [*(own if method.is_one_graph else self.parameters).values()]
        groups = [
            {
                "params": [p for p in self.parameters.values() if (p.ndim > 1) == is_matrix],
                "weight_decay": decay,
            }
            for is_matrix, decay in ((True, settings.weight_decay), (False, 0.0))
        ]
        self.adam = torch.optim.AdamW(groups, betas=BETAS, fused=not cluster.is_sharded)
        self._optimizer = cluster.accelerator.prepare_optimizer(self.adam, device_placement=False)
        self._passes = settings.accumulation or self._passes_that_fit()

    def step(self, rows: Sequence[Row], rate: float, progress: float) -> dict[str, float]:
        """Learn from this process's rows of a batch. A loss that is not finite changes nothing."""
        self.model.train()
        with self.network.obeying_layouts():
            losses = self._losses(rows, self._passes, progress, learns=True)
        self.cluster.average_gradients(self._averaged_by_hand)
        accelerator, limit = self.cluster.accelerator, self.settings.clip or math.inf
        accelerator.unscale_gradients(self._optimizer)
        norm = float(self.cluster.whole(torch.nn.utils.clip_grad_norm_(self.parameters.values(), limit)))
        # float16 overflows now and then on purpose, to find its scale, and skips those steps by itself.
        if not math.isfinite(norm) and accelerator.scaler is None:
            losses["loss"] = math.nan
        if math.isfinite(losses["loss"]):
            for group in self.adam.param_groups:
                group["lr"] = rate
            self._optimizer.step()
        self.adam.zero_grad()
        return losses | ({"gradient_norm": norm} if math.isfinite(norm) else {})

    def measure(self, rows: Sequence[Row]) -> float:
        """The loss on rows that every process has, with its terms weighted as at the start."""
        passes = math.ceil(len(rows) * self._passes / self.settings.batch_size)
        own = rows[self.cluster.rank :: self.cluster.size]
        with self.network.inferring():
            return self._losses(own, passes, 0.0, learns=False)["loss"]

    def _losses(self, rows: Sequence[Row], passes: int, progress: float, learns: bool) -> dict[str, float]:
        batches, terms = [self._batch(rows[part::passes]) for part in range(passes)], self.objective.terms
        counts = self.cluster.total([sum(term.count(batch) for batch in batches) for term in terms])
        shares = torch.zeros(len(terms), device=self.cluster.device)
        backward = self._backward if learns else None
        while batches:
            with self.cluster.accumulating(self.network.forward, is_last=len(batches) == 1):
                with self.cluster.accelerator.autocast():  # popped, so that its logits are freed with it
                    loss, parts = self.objective.loss(batches.pop(0), counts, progress, backward)
                if learns and loss.requires_grad:
                    self._backward(loss)
            shares += parts
        self.peak_memory = max(self.peak_memory, self.cluster.memory_in_use())
        values = dict(zip((term.name for term in terms), self.cluster.total(shares.tolist()), strict=True))
        whole = sum(term.weight(progress) * values[term.name] for term in terms)
        return {"loss": whole, **(values if len(values) > 1 else {})}

    def _backward(self, share: Tensor) -> None:
        """The processes' gradients are averaged, and this is a share of a sum."""
        self.cluster.accelerator.backward(share * self.cluster.size)

    def _batch(self, rows: Sequence[Row]) -> Batch:
        built = list(laid_out(rows, self.method, self._blank))
        layouts = [one for _, several in built for one in several]
        if not any(len(one.slots) for one in layouts):  # every process must run as many passes as the others
            bos = self._blank.bos
            layouts.append(replace(layout.causal([bos], bos), weights=torch.zeros(1)))
        return Batch([example for example, _ in built], layouts, self.network)

    def _passes_that_fit(self) -> int:
        device, settings = self.cluster.device, self.settings
        room = CPU_ACTIVATION_BYTES
        if device.type == "cuda":
            room = torch.cuda.get_device_properties(device).total_memory // GPU_ACTIVATION_SHARE
        rows_a_pass = max(1, room // bytes_a_row(self.network.config, self.method, settings))
        return math.ceil(math.ceil(settings.batch_size / self.cluster.size) / int(rows_a_pass))


def bytes_a_row(config: Any, method: Method, settings: TrainSettings) -> int:
    holds_few = settings.activation_checkpointing or method.gradient_cut == "layers"
    return activation_bytes(config, settings.length, 2 if holds_few else None)
