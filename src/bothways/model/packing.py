"""Faster small matrix products on x86 CPUs.

A search runs many passes of 4 to 50 tokens. At those sizes PyTorch's default kernel spends most of
its time rearranging the weights, so oneDNN's layout, made once, halves a pass. It is still float32.
"""

import platform

import torch
from torch import Tensor, nn

TYPICAL_ROWS = 64
SMALLEST_WEIGHT = 2**16  # below this the call itself costs more than the product


class PackedLinear(nn.Module):
    """Stands in for a Linear layer in inference. It has no gradient and cannot be saved."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), TYPICAL_ROWS)
        self.bias = linear.bias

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


def pack_linear_layers(model: nn.Module) -> None:
    """This changes the model for good, so it is only for one that we loaded ourselves."""
    if not _is_supported():
        return
    for parent in [module for module in model.modules() if not isinstance(module, nn.Linear)]:
        # One layer at a time, so that each dense weight is freed before the next is copied.
        for name in [name for name, child in parent.named_children() if type(child) is nn.Linear]:
            weight = getattr(parent, name).weight
            if weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= SMALLEST_WEIGHT:
                setattr(parent, name, PackedLinear(getattr(parent, name)).eval())


def _is_supported() -> bool:
    """These operators are private to PyTorch's compiler, so a later version may lack them."""
    return (
        platform.machine().lower() in ("x86_64", "amd64")
        and torch.backends.mkldnn.is_available()
        and all(hasattr(torch.ops.mkldnn, name) for name in ("_reorder_linear_weight", "_linear_pointwise"))
    )
