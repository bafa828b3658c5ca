"""Data parallelism, by DDP or FSDP2.

There is usually one process; `torchrun` and `accelerate launch` make more.
"""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar, cast

import psutil
import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.state import AcceleratorState
from accelerate.utils import broadcast_object_list, patch_environment
from torch import Tensor, distributed, nn

from bothways.devices import choose_device
from bothways.errors import BothwaysError
from bothways.model.hooks import decoder_layers
from bothways.model.precision import WideningAroundMatmuls, choose_dtype, has_fast_bfloat16
from bothways.model.shards import materialising
from bothways.settings.train import TrainSettings
from bothways.startup import launched_processes

T = TypeVar("T")

MIXED_PRECISION = {torch.float32: "no", torch.bfloat16: "bf16", torch.float16: "fp16"}
LAUNCHER_PRECISION = {"bf16": "bfloat16", "fp16": "float16"}
COLLECTIVE_TIMEOUT = timedelta(days=1)  # the others wait while rank 0 tokenises the corpus


class Distributed:
    def __init__(self, settings: TrainSettings, tolerates_rounding: bool = False) -> None:
        device = choose_device("cpu" if _launcher_says("USE_CPU") else settings.device)
        precision = settings.precision or LAUNCHER_PRECISION.get(os.getenv("ACCELERATE_MIXED_PRECISION", ""))
        if precision is None and tolerates_rounding and device.type == "cpu" and has_fast_bfloat16(device):
            precision = "bfloat16"
        self.dtype = choose_dtype(precision, device)
        is_launched = launched_processes() > 1
        self.is_sharded = is_launched and (settings.fsdp or _launcher_says("USE_FSDP"))
        if self.dtype == torch.float16 and (device.type == "cpu" or self.is_sharded):
            raise BothwaysError("float16 needs a GPU and no FSDP", "use --precision bfloat16 or float32")

        # A CPU's other bfloat16 kernels are slower than its float32 ones, above all attention's backward.
        self._widens = (
            device.type == "cpu"
            and self.dtype == torch.bfloat16
            and settings.tuning == "lora"
            and not self.is_sharded
        )

        # accelerate allows a process one precision and device, and a notebook or a script wants more.
        AcceleratorState._reset_state(reset_partial_state=not is_launched)
        # accelerate shards only on GPUs. Doing it ourselves gives one path, which CPUs can test.
        placement = {} if is_launched else {"accelerate_torch_device": str(device)}
        with patch_environment(accelerate_use_fsdp="false", **placement):
            self.accelerator = Accelerator(
                cpu=device.type == "cpu",
                mixed_precision="no" if self._widens else MIXED_PRECISION[self.dtype],
                gradient_accumulation_steps=1,
                kwargs_handlers=[InitProcessGroupKwargs(timeout=COLLECTIVE_TIMEOUT)] if is_launched else [],
            )
        self.device: torch.device = device if device.type == "cpu" else self.accelerator.device
        self.size: int = self.accelerator.num_processes
        self.rank: int = self.accelerator.process_index
        if self.size > 1:
            atexit.register(self.accelerator.state.destroy_process_group)
        if self.device.type == "cuda":
            torch.cuda.init()  # a card has no statistics before that
            torch.cuda.reset_peak_memory_stats(self.device)
        self._process = psutil.Process()
        self.queues_work = self.device.type != "cpu"  # if so, reading a tensor waits for all that is queued

    def arithmetic(self) -> AbstractContextManager[Any]:
        """The context in which a forward pass has the run's precision."""
        return WideningAroundMatmuls() if self._widens else self.accelerator.autocast()

    def on_rank_zero(self, action: Callable[[], T]) -> T:
        """Run an action on rank 0 while the others wait. All ranks get its result, or its error."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [action()]
            except (BothwaysError, OSError) as error:
                outcome = [error]
        result = broadcast_object_list(outcome)[0]
        if isinstance(result, Exception):
            raise result
        return cast(T, result)

    def all_reduce(self, numbers: Sequence[float]) -> list[float]:
        """Sum each number over all ranks, between their hosts, so that no device is waited for."""
        if self.size == 1:
            return list(numbers)
        summed = torch.tensor(numbers, dtype=torch.float64)
        distributed.all_reduce(summed, group=_host_group())
        return summed.tolist()

    def all_gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, group=_host_group())
        return values

    def replicate(self, model: Any) -> Any:
        """Wrap the model for DDP, if there are several processes."""
        return model if self.size == 1 else self.accelerator.prepare_model(model, device_placement=False)

    def shard(self, model: Any) -> None:
        """A layer at a time, reading any that was deferred. This replaces the model's parameters."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = init_device_mesh(self.device.type, (self.size,))
        # Weights are gathered in the precision of the arithmetic, and gradients are summed in float32.
        policy = MixedPrecisionPolicy(self.dtype, torch.float32, cast_forward_inputs=False)
        for layer in decoder_layers(model):
            with materialising(layer, self.device):
                fully_shard(layer, mesh=mesh, mp_policy=policy)
        fully_shard(model, mesh=mesh, mp_policy=policy)

    @contextmanager
    def accumulating(self, module: nn.Module, is_last: bool) -> Iterator[None]:
        """DDP reduces gradients only after the last micro-batch. FSDP has no memory to wait with."""
        waits = isinstance(module, nn.parallel.DistributedDataParallel) and not is_last
        with self.accelerator.no_sync(module) if waits else nullcontext():
            yield

    def average_gradients(self, parameters: Sequence[Tensor]) -> None:
        """All-reduce the gradients of weights that are neither replicated nor sharded."""
        if self.size == 1 or not parameters:
            return
        # An expert may be idle in this process, and busy in another.
        users = self.all_reduce([parameter.grad is not None for parameter in parameters])
        for parameter in (parameter for parameter, count in zip(parameters, users, strict=True) if count):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            distributed.all_reduce(parameter.grad.div_(self.size))

    def gathered(self, tensor: Tensor) -> Tensor:
        """The full tensor. Every rank must call this, since each holds a shard."""
        full: Tensor = cast(Any, tensor.detach()).full_tensor() if is_shard(tensor) else tensor
        return full.detach()

    def memory_in_use(self) -> int:
        """Bytes, for this process: the peak on CUDA, and what is resident now anywhere else."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        return int(self._process.memory_info().rss)


def is_shard(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


@cache
def _host_group() -> Any:
    return distributed.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)


def _launcher_says(name: str) -> bool:
    return os.getenv(f"ACCELERATE_{name}", "").lower() in ("true", "1")
