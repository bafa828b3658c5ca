"""Decode steps of a fixed shape, which CUDA replays as graphs and which `--cache static` compiles.

A small decode step on a GPU spends most of its time launching kernels. So its batch is padded to one of a few
buckets, and each bucket's kernels are recorded once. Recording costs about three forward passes, and needs no
compiler.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from bothways.errors import BothwaysError, first_line
from bothways.model.device import is_out_of_memory, to_device
from bothways.model.kv_cache import KVPool
from bothways.model.paged import BatchShape, Costs, PagedSequence, fixed_batch, fixed_shape
from bothways.model.runner import ModelRunner

GRAPH_DEVICES = ("cuda",)
MOST_TOKENS = 512  # beyond this, the arithmetic hides the launches
BACKEND = "inductor"
MOST_SHAPES = 64  # that are compiled in one process, over all its models

Replay = Callable[[], object]


class StaticSteps:
    """The recorded steps of one model. They hold the addresses of its weights and of the pool's storage."""

    def __init__(self, runner: ModelRunner, pool: KVPool, costs: Costs) -> None:
        self._runner, self._pool, self._costs = runner, pool, costs
        devices = {weight.device for weight in runner.model.parameters()}
        # Why steps are not replayed, or None if they are.
        self.graph_error: str | None = None
        if runner.device.type not in GRAPH_DEVICES:
            self.graph_error = f"{runner.device.type} has no graphs"
        elif len(devices) > 1:
            self.graph_error = "the model is on several devices"
        elif runner.mixers:
            self.graph_error = "the model has recurrent layers"
        self.replays = 0
        self._steps: dict[tuple[BatchShape, bool], tuple[Tensor, Replay]] = {}
        self._logits: Tensor | None = None  # one buffer for all buckets, or each would keep its own
        self._graph_memory: Any = None
        self._stream: Any = None  # graphs reuse each other's memory only on one stream

    def forget(self) -> None:
        """The pool's storage has moved, so each step is recorded again when it is next needed."""
        self._steps, self._graph_memory = {}, None

    def run(self, sequences: Sequence[PagedSequence], rows: Sequence[int], compiled: bool) -> Tensor | None:
        """The logits, which the next call overwrites. None if this batch should run as it is."""
        if compiled and self._runner.mixers:
            raise BothwaysError("A model with recurrent layers has no static cache", "drop --cache static")
        if (self.graph_error and not compiled) or not self._pool.layers:
            return None
        shape = fixed_shape(sequences)
        if shape is None or shape.tokens > MOST_TOKENS:
            return None
        if (
            len(sequences) > 1
            and shape.groups[0].sequences * shape.groups[0].columns > self._costs.most_columns
        ):
            return None
        values = to_device(fixed_batch(sequences, rows, shape).values, self._runner.device)
        if (shape, compiled) not in self._steps:
            self._steps[shape, compiled] = (inputs := values.clone()), self._prepared(shape, inputs, compiled)
        inputs, replay = self._steps[shape, compiled]
        inputs.copy_(values)
        replay()
        self.replays += self.graph_error is None
        assert self._logits is not None
        return self._logits[: len(rows)]

    def _prepared(self, shape: BatchShape, inputs: Tensor, compiled: bool) -> Replay:
        def step() -> None:
            forward = _run_compiled if compiled else ModelRunner.paged_logits
            logits = forward(self._runner, shape, inputs, self._pool.layers, self._pool.rows)
            if self._logits is None:
                self._logits = logits.new_empty(MOST_TOKENS, logits.shape[1])
            self._logits[: shape.rows] = logits

        if self.graph_error is None:
            try:
                return self._captured(step)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                self.graph_error = first_line(error)  # such as experts that are chosen on the host
        return step

    def _captured(self, step: Replay) -> Replay:
        """Running a step again is harmless, since it writes the same values to the same pages."""
        with torch.cuda.device(self._runner.device):
            stream = self._stream = self._stream or torch.cuda.Stream()
            usual = torch.cuda.get_sync_debug_mode()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream), warnings.catch_warnings(action="ignore"):
                step()  # libraries allocate their workspaces on first use
                # A wait for the device cannot be recorded, and it is safer to find one before recording.
                torch.cuda.set_sync_debug_mode("error")
                try:
                    step()
                finally:
                    torch.cuda.set_sync_debug_mode(usual)
            torch.cuda.current_stream().wait_stream(stream)
            graph = torch.cuda.CUDAGraph()
            self._graph_memory = self._graph_memory or torch.cuda.graph_pool_handle()
            with torch.cuda.graph(graph, self._graph_memory, stream, "thread_local"):
                step()
        return graph.replay


def _run_compiled(*arguments: Any) -> Tensor:
    try:
        with (
            torch._dynamo.config.patch(recompile_limit=MOST_SHAPES),
            warnings.catch_warnings(action="ignore"),
        ):
            logits: Tensor = _compiled(BACKEND)(*arguments)
    except torch._dynamo.exc.TorchDynamoException as error:
        raise BothwaysError(
            f"Cannot compile this model ({first_line(error)})", "drop --cache static"
        ) from None
    return logits


@cache
def _compiled(backend: str) -> Any:
    return torch.compile(ModelRunner.paged_logits, backend=backend, fullgraph=True, dynamic=False)
