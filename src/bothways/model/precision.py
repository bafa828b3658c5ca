"""The precision of the arithmetic, and float32 arithmetic on weights that are kept in 16 bits.

bfloat16 can move a surprisal by more than a bit, and the cause is the rounding of activations. Most weights
were published in 16 bits, so they lose nothing there. Each is widened only for the operation that uses it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Final, Literal

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bothways.errors import BothwaysError
from bothways.model.formats import empty_model, quiet
from bothways.settings.model import FASTEST, USUAL

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
FOUR_BIT = "4bit"  # of the weights; the arithmetic is in the usual precision of the device


def choose_dtype(name: str | None, device: torch.device) -> torch.dtype:
    """The named precision, or the usual one of the device. A checkpoint's own is ignored.

    Most CPUs emulate half precision, many times slower, and MPS has it on some systems only.
    """
    if name not in (None, USUAL):
        if name not in DTYPES:
            raise BothwaysError(f"Unknown dtype {name!r}", f"use {', '.join(DTYPES)} or {FASTEST}")
        return DTYPES[name]
    return torch.bfloat16 if device.type == "cuda" and has_fast_bfloat16(device) else torch.float32


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 faster than float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):  # or the first card would answer for it
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def rounds_matmuls(name: str | None, device: torch.device) -> bool:
    """Whether the named precision has that device multiply in 16 bits, and do all else in 32."""
    return name == FASTEST and has_fast_bfloat16(device)


NARROW = (torch.bfloat16, torch.float16)
# These read only part of a tensor, or none of it, so it is their result that is widened.
READ_A_PART = {"embedding", "index_select", "__getitem__", "size", "dim", "numel", "is_floating_point"}
WEIGHT_ARGUMENT: dict[Any, int] = {nn.functional.linear: 1, torch.addmm: 2}  # GPT-2's layers call addmm


class Widening(TorchFunctionMode):
    """While it is active, every 16-bit tensor says that it is float32, and is when an operation gets it."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        kwargs = kwargs or {}
        if name == "__get__":  # an attribute: a view such as `T` stays narrow until it is used
            value = function(*args)
            return value if isinstance(value, Tensor) else _widened(value)
        if name in READ_A_PART:
            return _widened(function(*args, **kwargs))
        return function(*_widened(args), **{key: _widened(value) for key, value in kwargs.items()})


class WideningAroundMatmuls(Widening):
    """The same, but a linear layer multiplies in its weights' 16 bits, and only its result is widened.

    Most of bfloat16's error comes from the residual stream, the norms and attention, and most of its speed
    from these matmuls.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        weight_at = WEIGHT_ARGUMENT.get(function)
        if weight_at is None or kwargs or args[weight_at].dtype not in NARROW:
            return super().__torch_function__(function, types, args, kwargs)
        narrow = args[weight_at].dtype
        return function(*(None if given is None else given.to(narrow) for given in args)).float()


class Widened(nn.Module):
    """Runs a module in float32 without changing it."""

    def __init__(self, module: nn.Module, mode: type[Widening] = Widening) -> None:
        super().__init__()
        self.module = module
        self.mode = mode

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        with self.mode(), _without_flash_attention(getattr(self.module, "config", None)):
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
    if type(value) in (tuple, list):
        return type(value)(map(_widened, value))
    return torch.float32 if isinstance(value, torch.dtype) and value in NARROW else value


def is_narrow(model: Any) -> bool:
    """Whether it can be widened. Quantised weights have kernels of their own."""
    return not getattr(model, "is_quantized", False) and any(
        parameter.dtype in NARROW for parameter in model.parameters()
    )


AS_STORED: Final = "auto"  # transformers' name for the precision of a checkpoint's own weights
Precision = torch.dtype | Literal["auto"]


def restore_buffers(model: Any) -> None:
    """A model that is built in 16 bits rounds the constants that it computes, such as a scale."""
    from accelerate import init_empty_weights

    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    with init_empty_weights(include_buffers=False), quiet():
        exact = empty_model(model.config)
    saved = exact.state_dict().keys()
    buffers = dict(model.named_buffers())
    for name, buffer in exact.named_buffers():
        if name not in saved and name in buffers and buffers[name].dtype in NARROW:
            buffers[name].data = buffer.to(buffers[name].device)
