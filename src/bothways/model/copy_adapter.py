"""A LoRA adapter that acts on a layout's copies alone, so that all other slots run on the base weights.

It cannot be merged. A forward pass says which of its slots are copies. One that has none, such as
transformers' own, is exactly the base model's.
"""

from typing import Any

import torch
from torch import Tensor

from bothways.errors import BothwaysError
from bothways.model.current import CurrentPass


class _OnCopies:
    """Stands in for the forward method of one of peft's layers."""

    def __init__(self, layer: Any) -> None:
        [self._name] = layer.lora_A
        self._layer, self._dtype = layer, layer.lora_A[self._name].weight.dtype

    def __call__(self, inputs: Tensor) -> Tensor:
        layer, name, current = self._layer, self._name, CurrentPass.metadata
        outputs: Tensor = layer.base_layer(inputs)
        if current is None or current.copies is None:
            return outputs
        if len(rows := inputs.flatten(0, -2)) != current.slots:  # as in an expert
            raise BothwaysError(
                "A layer of this model gets only some of the tokens, so it cannot tell which are copies",
                "name other --target-modules, or add --set adapter=all",
            )
        copies = current.copies.to(inputs.device)
        low_rank = layer.lora_A[name](layer.lora_dropout[name](rows.index_select(0, copies).to(self._dtype)))
        update = layer.lora_B[name](low_rank * layer.scaling[name]).to(outputs.dtype)
        return torch.index_add(outputs.flatten(0, -2), 0, copies, update).view(outputs.shape)


def restrict_to_copies(model: Any) -> None:
    """`model` is peft's."""
    for module in model.modules():
        if hasattr(module, "lora_A"):
            module.forward = _OnCopies(module)
