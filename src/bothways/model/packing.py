"""Faster small matrix products on x86 CPUs.

A search runs many passes of 4 to 50 tokens. At those sizes PyTorch's default kernel spends most of
its time rearranging the weights, so oneDNN's layout, made once, halves a pass. It is still float32.
At one token a pass the plain layout is a quarter faster, so weights can go back to it.
"""

import platform
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

FEW_ROWS = 32
TYPICAL_ROWS = 64
SMALLEST_WEIGHT = 2**16  # below this the call itself costs more than the product


class PlainLinear(nn.Linear):
    """With the weights as the left operand, a product of few rows does not rearrange them."""

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.in_features < inputs.numel() <= FEW_ROWS * self.in_features:
            return nn.functional.linear(inputs, self.weight, self.bias)
        rows = inputs.reshape(-1, self.in_features)
        outputs = (self.weight @ rows.T).T.contiguous().view(*inputs.shape[:-1], -1)
        return outputs if self.bias is None else outputs + self.bias


class PackedLinear(nn.Module):
    """Stands in for a Linear layer in inference. It has no gradient and cannot be saved."""

    def __init__(self, linear: nn.Linear, is_tied: bool) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), TYPICAL_ROWS)
        self.bias = linear.bias
        self._tied = linear.weight if is_tied else None

    def plain(self) -> PlainLinear:
        linear = PlainLinear(self.packed.shape[1], self.packed.shape[0], bias=False, device="meta")
        linear.weight = nn.Parameter(self.weight) if self._tied is None else self._tied
        linear.bias = self.bias
        return linear

    @property
    def weight(self) -> Tensor:
        dense: Tensor = self.packed.to_dense()
        return dense

    def forward(self, inputs: Tensor) -> Tensor:
        count = inputs.numel() // inputs.shape[-1]
        # oneDNN keeps megabytes of compiled kernel for each number of rows, so large ones are rounded up.
        spare = -count % (1 << count.bit_length() >> 4) if count > TYPICAL_ROWS else 0
        if not spare:
            return self._product(inputs)
        padded = nn.functional.pad(inputs.reshape(count, -1), (0, 0, 0, spare))
        return self._product(padded)[:count].view(*inputs.shape[:-1], -1)

    def _product(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise.default(
            inputs, self.packed, self.bias, "none", [], ""
        )
        return outputs


def arrange_linear_layers(model: Any, packed: bool) -> None:
    """This replaces the model's layers, so it is only for one that we loaded ourselves."""
    if not _is_supported():
        return
    embeddings = model.get_input_embeddings().weight
    for parent in [module for module in model.modules() if not isinstance(module, nn.Linear | PackedLinear)]:
        # One layer at a time, so that each weight is freed before the next is copied.
        for name in [name for name, _ in parent.named_children()]:
            child = getattr(parent, name)
            if (norm := _as_one_call(child)) is not None:
                setattr(parent, name, norm)
            elif type(child) is PackedLinear and not packed:
                setattr(parent, name, child.plain().eval())
            elif type(child) in (nn.Linear, PlainLinear) and _is_worth_it(child.weight):
                child.__class__ = PlainLinear
                if packed:
                    setattr(parent, name, PackedLinear(child, child.weight is embeddings).eval())


@torch.no_grad()
def _as_one_call(module: nn.Module) -> nn.Module | None:
    """PyTorch's own RMS norm, for a module that proves to be one. Families spell it in eight calls."""
    weight, epsilon = (
        getattr(module, "_parameters", {}).get("weight"),
        getattr(module, "variance_epsilon", None),
    )
    if weight is None or epsilon is None or not type(module).__name__.endswith("RMSNorm"):
        return None
    if weight.ndim != 1 or weight.dtype != torch.float32 or len(signature(module.forward).parameters) != 1:
        return None
    norm = nn.RMSNorm(len(weight), epsilon, device="meta").eval()
    norm.weight = weight
    probe = torch.linspace(-1, 3, len(weight), device=weight.device)[None, None]
    return norm if torch.allclose(norm(probe), module(probe), rtol=1e-5) else None


def _is_worth_it(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= SMALLEST_WEIGHT


def _is_supported() -> bool:
    """These operators are private to PyTorch's compiler, so a later version may lack them."""
    return (
        platform.machine().lower() in ("x86_64", "amd64")
        and torch.backends.mkldnn.is_available()
        and all(hasattr(torch.ops.mkldnn, name) for name in ("_reorder_linear_weight", "_linear_pointwise"))
    )
