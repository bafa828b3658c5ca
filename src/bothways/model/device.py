"""Which device to run on, and in what precision."""

import ctypes
import platform
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from bothways.config import AUTO_DEVICE, FASTEST
from bothways.errors import BothwaysError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
FOUR_BIT = "4bit"  # of the weights; the arithmetic is in the usual precision of the device
CPU_CHUNK_LOGITS, GPU_CHUNK_LOGITS = 2**24, 2**28  # how many logits a loss holds at once
OUT_OF_MEMORY = ("out of memory", "allocate memory", "not enough memory")
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
KEEPING = {M_TRIM_THRESHOLD: 2**31 - 1, M_MMAP_MAX: 0}
RETURNING = {M_MMAP_THRESHOLD: 2**20}
OMP_PAUSE_SOFT = 1
USUAL = {M_TRIM_THRESHOLD: 2**26, M_MMAP_THRESHOLD: 2**25, M_MMAP_MAX: 2**16}  # where glibc's own settle


def choose_device(name: str | None) -> torch.device:
    """The named device, or the best one here."""
    if name == AUTO_DEVICE:
        raise BothwaysError(
            "--device auto is only for running a model", "name one device, or train with torchrun and --fsdp"
        )
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda", "mps"):
        raise BothwaysError(f"Unknown device {name!r}", "use cpu, cuda, cuda:N or mps")
    missing_cuda = device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count()
    if missing_cuda or (device.type == "mps" and not torch.backends.mps.is_available()):
        raise BothwaysError(f"PyTorch finds no {name} device here", "use --device cpu")
    return device


def choose_dtype(name: str | None, device: torch.device) -> torch.dtype:
    """The named precision, or the fastest on the device. A checkpoint's own is ignored.

    Most CPUs emulate half precision, many times slower, and MPS has it on some systems only.
    """
    if name not in (None, FASTEST):
        if name not in DTYPES:
            raise BothwaysError(f"Unknown dtype {name!r}", f"use {', '.join(DTYPES)} or {FASTEST}")
        return DTYPES[name]
    if device.type == "cuda":
        with torch.cuda.device(device):  # or the first card would answer for it
            if torch.cuda.is_bf16_supported(including_emulation=False):
                return torch.bfloat16
    return torch.float32


def has_native_bfloat16() -> bool:
    """Whether this CPU multiplies bfloat16 faster than float32."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@contextmanager
def with_gradients() -> Iterator[None]:
    """Whatever the caller has set. Notebooks often turn them off, or work in inference mode."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Numbers from the host as a tensor, without waiting for the work that the device has queued."""
    host = torch.from_numpy(np.asarray(values)).to(dtype=dtype)
    if device.type == "cuda":
        return host.pin_memory().to(device, non_blocking=True)
    return host.to(device)


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an error class of its own."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(words in str(error) for words in OUT_OF_MEMORY)
    )


def require_memory(needed: int, device: torch.device, what: str, cure: str) -> None:
    free = free_memory(device)
    if needed > free:
        raise BothwaysError(
            f"{what} needs about {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB is free", cure
        )


def activation_bytes(config: Any, tokens: int, layers: int | None = None) -> int:
    """Roughly how much memory the activations for a backward pass take, in float32."""
    logits = min(tokens * config.vocab_size, CPU_CHUNK_LOGITS)
    return int(96 * tokens * (layers or config.num_hidden_layers) * config.hidden_size + 12 * logits)


@cache
def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The device's peak arithmetic in operations a second, as the best of a few large matmuls."""
    size = 8192 if device.type == "cuda" else 128 if device.type == "cpu" and dtype != torch.float32 else 768
    matrix = torch.full((size, size), 1 / size, device=device, dtype=dtype).triu()

    def seconds() -> float:
        started = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        return time.perf_counter() - started

    return 2 * size**3 / min(seconds() for _ in range(5))


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + reusable
    free = int(psutil.virtual_memory().available)
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.is_file() else ""
    return min(free, int(limit) - int(psutil.Process().memory_info().rss)) if limit.isdigit() else free


def release_free_memory() -> None:
    """Batches of changing size leave holes in glibc's heap, which it would keep: half a gigabyte."""
    _call("malloc_trim", 0)


@contextmanager
def allocating_for_training(is_sharded: bool) -> Iterator[None]:
    """Each step wants back what the last one freed, and faulting it in again costs a tenth of the step.

    But FSDP frees whole layers between shards that stay, and glibc would keep every one of those holes.
    """
    for option, value in (RETURNING if is_sharded else KEEPING).items():
        _call("mallopt", option, value)
    try:
        yield
    finally:
        for option, value in USUAL.items():
            _call("mallopt", option, value)
        release_free_memory()


def _call(name: str, *arguments: int) -> None:
    if platform.system() == "Linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)


# Float32 arithmetic on weights that are kept in 16 bits.
#
# bfloat16 can move a surprisal by more than a bit, and the cause is the rounding of activations. Most weights
# were published in 16 bits, so they lose nothing there. Each is widened only for the operation that uses it.

NARROW = (torch.bfloat16, torch.float16)
# These read only part of a tensor, or none of it, so it is their result that is widened.
READ_A_PART = {"embedding", "index_select", "__getitem__", "size", "dim", "numel", "is_floating_point"}


class Widening(TorchFunctionMode):
    """While it is active, every 16-bit tensor says that it is float32, and is when an operation gets it."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__":  # an attribute: a view such as `T` stays narrow until it is used
            value = function(*args)
            return value if isinstance(value, Tensor) else _widened(value)
        if name in READ_A_PART:
            return _widened(function(*args, **kwargs))
        args, kwargs = tree_map(_widened, (args, kwargs))
        return function(*args, **kwargs)


class Widened(nn.Module):
    """Runs a module in float32 without changing it."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        with Widening(), _without_flash_attention(getattr(self.module, "config", None)):
            return self.module(*arguments, **keywords)


@contextmanager
def _without_flash_attention(config: Any) -> Iterator[None]:
    """Its kernels take only 16 bits."""
    native = getattr(config, "_attn_implementation_internal", None)
    if "flash" not in str(native):
        yield
        return
    config._attn_implementation_internal = "sdpa"
    try:
        yield
    finally:
        config._attn_implementation_internal = native


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in NARROW else value
    return torch.float32 if isinstance(value, torch.dtype) and value in NARROW else value


def is_narrow(model: Any) -> bool:
    """Whether it can be widened. Quantised weights have kernels of their own."""
    return not getattr(model, "is_quantized", False) and any(
        parameter.dtype in NARROW for parameter in model.parameters()
    )


def merged(model: Any, dtype: torch.dtype) -> Any:
    """The base of a peft model with its adapter added in float32, a layer at a time, and rounded once."""
    from peft.tuners.lora import LoraLayer

    stored = model.dtype
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            layer.get_base_layer().float()
            layer.merge()
            layer.get_base_layer().to(dtype)
    with warnings.catch_warnings(action="ignore"):  # peft notes that those layers are merged already
        model = model.merge_and_unload()
    for weight in model.parameters():  # not the buffers, since rotary frequencies need all their bits
        if weight.dtype == stored:
            weight.data = weight.data.to(dtype)
    model.config.dtype = dtype
    return model.requires_grad_()


def release_threads() -> None:
    """End this thread's team of OpenMP threads, before another thread takes over the model.

    With more threads than cores, OpenMP sleeps between operations, which doubles the time of a decode step.
    """
    with suppress(AttributeError, OSError):  # other runtimes lack it
        ctypes.CDLL(torch._C.__file__).omp_pause_resource_all(OMP_PAUSE_SOFT)
