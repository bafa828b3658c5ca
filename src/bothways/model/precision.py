"""Float32 arithmetic on weights that are kept in 16 bits.

bfloat16 can move a surprisal by more than a bit, and the cause is the rounding of activations. Most weights
were published in 16 bits, so they lose nothing there. Each is widened only for the operation that uses it.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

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
        one.dtype in NARROW for one in model.parameters()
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
