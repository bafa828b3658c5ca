"""Measuring a model on the tasks of --monitor while it trains."""

from copy import deepcopy
from typing import Any

import torch
from torch import nn

from bothways.llm import LLM
from bothways.methods.base import Objective
from bothways.model.runner import ModelRunner
from bothways.report.progress import Reporter
from bothways.runs import RunFolder
from bothways.training.distributed import Distributed
from bothways.training.job import monitors
from bothways.training.setup import TrainingSetup


class Monitor:
    """Make it before the model is sharded.

    An evaluation's forward passes depend on its results and on free memory, so ranks could not make them in
    step. Under FSDP, rank 0 therefore gathers a copy of the model for as long as it measures.
    """

    def __init__(self, setup: TrainingSetup, world: Distributed, run: RunFolder) -> None:
        self._setup, self._world, self._run = setup, world, run
        self._evaluations = monitors(setup.settings)
        if self._evaluations and world.is_sharded:
            empty = {
                name: torch.empty_like(one, device="meta") for name, one in setup.model.named_parameters()
            }
            self._skeleton = _copy_with(setup.model, empty)

    def measure(self, objective: Objective) -> dict[str, float]:
        """Every rank must call this."""
        world, model = self._world, self._setup.model
        if not world.is_sharded:
            return world.on_rank_zero(lambda: self._measured(model, objective))
        gathered = ((name, world.gathered(one)) for name, one in model.named_parameters())
        weights = {name: one for name, one in gathered if world.rank == 0}

        def on_a_copy() -> dict[str, float]:
            whole = _copy_with(self._skeleton, weights).to(world.device)
            own = Objective(objective.method, ModelRunner(whole))
            own.modules.load_state_dict(objective.modules.state_dict())
            return self._measured(whole, own)

        return world.on_rank_zero(on_a_copy)

    def _measured(self, model: Any, objective: Objective) -> dict[str, float]:
        """A new engine each time, so that its KV pool is freed for the steps between."""
        engine = LLM.from_runner(ModelRunner(model), self._setup.tokenizer, None, self._run.record())
        engine.origin, engine.objective = self._run.path, objective
        measured = (evaluation.measure(engine, Reporter(quiet=True)) for evaluation in self._evaluations)
        return {name: value for one in measured for name, value in one.metrics.items()}


def _copy_with(model: Any, weights: dict[str, torch.Tensor]) -> Any:
    replaced = {
        id(one): nn.Parameter(weights[name], one.requires_grad) for name, one in model.named_parameters()
    }
    return deepcopy(model, replaced)
