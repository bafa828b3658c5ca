"""A model with its optimizer: measuring a loss, and taking a step."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bothways import layout
from bothways.layout import Layout
from bothways.methods import Batch, Example, Method
from bothways.model.attention import Plan, Segment
from bothways.model.network import Network
from bothways.settings.training import TrainSettings
from bothways.training.cluster import Cluster
from bothways.training.rows import Row, laid_out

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
        self.terms = method.terms()
        self.peak_memory = 0
        self.network = Network(model)
        self.network.forward = cluster.spread(model)
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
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

    def step(self, rows: Sequence[Row], rate: float) -> dict[str, float]:
        """Learn from this process's rows of a batch. A loss that is not finite changes nothing."""
        self.model.train()
        with self.network.obeying_layouts():
            losses = self._losses(rows, self._passes, learns=True)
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
        """The loss on rows that every process has."""
        passes = math.ceil(len(rows) * self._passes / self.settings.batch_size)
        with self.network.inferring():
            return self._losses(rows[self.cluster.rank :: self.cluster.size], passes, learns=False)["loss"]

    def _losses(self, rows: Sequence[Row], passes: int, learns: bool) -> dict[str, float]:
        batches = [self._batch(rows[part::passes]) for part in range(passes)]
        counts = self.cluster.total([sum(term.count(batch) for batch in batches) for term in self.terms])
        shares = torch.zeros(len(self.terms), device=self.cluster.device)
        while batches:
            batch = batches.pop(0)  # so that its logits are freed with it
            with self.cluster.accumulating(self.network.forward, is_last=not batches):
                with self.cluster.accelerator.autocast():
                    parts = [
                        term.total(batch) / (count or 1)
                        for term, count in zip(self.terms, counts, strict=True)
                    ]
                del batch
                if learns:  # the processes' gradients are averaged, and these are shares of a sum
                    self.cluster.accelerator.backward(sum(parts) * self.cluster.size)
            shares += torch.stack(parts).detach()
        self.peak_memory = max(self.peak_memory, self.cluster.memory_in_use())
        values = self.cluster.total(shares.tolist())
        each = {term.name: value for term, value in zip(self.terms, values, strict=True)}
        return {"loss": sum(values), **(each if len(each) > 1 else {})}

    def _batch(self, rows: Sequence[Row]) -> Batch:
        built = list(laid_out(rows, self.method, self._blank))
        layouts = [one for _, several in built for one in several]
        if not any(len(one.slots) for one in layouts):  # every process must run as many passes as the others
            bos = self._blank.bos
            layouts.append(replace(layout.causal([bos], bos), weights=torch.zeros(1)))
        return Batch([example for example, _ in built], layouts, self._run)

    def _run(self, layouts: Sequence[Layout]) -> Tensor:
        return self.network.run(Plan([Segment(built) for built in layouts]))

    def _passes_that_fit(self) -> int:
        config, device, settings = self.network.config, self.cluster.device, self.settings
        layers = 2 if settings.activation_checkpointing else config.num_hidden_layers
        bytes_a_token = 96 * layers * config.hidden_size + 12 * config.vocab_size  # roughly, in float32
        room = CPU_ACTIVATION_BYTES
        if device.type == "cuda":
            room = torch.cuda.get_device_properties(device).total_memory // GPU_ACTIVATION_SHARE
        rows_a_pass = max(1, room // (bytes_a_token * settings.length))
        return math.ceil(math.ceil(settings.batch_size / self.cluster.size) / int(rows_a_pass))
