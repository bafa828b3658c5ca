"""LoRA on linear layers, through peft."""

import warnings
from typing import Any

from peft import LoraConfig, get_peft_model
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from bothways.attention.recurrent import find_mixers
from bothways.errors import BothwaysError, suggest
from bothways.model.formats import is_masked, unused_modules, without_hub_kernels
from bothways.settings.train import TrainSettings

ALL = "all-linear"
ADAPTER = "default"
SCALE = 2  # alpha over rank


@without_hub_kernels()  # peft imports bitsandbytes
def with_adapter(model: Any, settings: TrainSettings, mask_token: int | None) -> Any:
    layers = [name for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)]
    for target in settings.target_modules:  # peft is content if any one of them matches
        if target != ALL and not any(f".{name}".endswith(f".{target}") for name in layers):
            names = dict.fromkeys(name.rpartition(".")[2] for name in layers)
            raise BothwaysError(
                f"The model has no linear layer {target!r}{suggest(target, names)}",
                f"give --target-modules once for each of any of {', '.join(names)}",
            )
    excluded = _unadaptable(model, layers)
    for target in settings.target_modules:
        if target != ALL and all(name in excluded for name in layers if f".{name}".endswith(f".{target}")):
            raise BothwaysError(
                f"An adapter on {target} would have no effect on text", "drop it, or use --tuning full"
            )
    targets = list(settings.target_modules) or [ALL]
    learns_mask = mask_token is not None and not is_masked(model.config)
    config = LoraConfig(
        task_type="CAUSAL_LM" if model.can_generate() else None,
        r=settings.rank,
        lora_alpha=settings.lora_alpha or SCALE * settings.rank,
        lora_dropout=settings.lora_dropout,
        target_modules=ALL if ALL in targets else targets,
        exclude_modules=excluded or None,
        trainable_token_indices=[mask_token] if learns_mask else None,
    )
    head = model.get_output_embeddings()
    if any(model.get_submodule(name) is head and name.endswith(settings.target_modules) for name in layers):
        raise BothwaysError("The output head cannot have an adapter", "drop it, or use --tuning full")
    with warnings.catch_warnings(action="ignore"):  # peft announces each default that it corrects
        return get_peft_model(model, config)


def _unadaptable(model: Any, layers: list[str]) -> list[str]:
    """Layers that text never reaches, and those that a state-space scan reads without calling them."""
    modules = unused_modules(model)
    # A router may subclass Linear, and return more than a product.
    modules |= {layer for layer in model.modules() if type(layer).__name__.endswith("Router")}
    for mixer in find_mixers(model):
        if hasattr(mixer, "D"):
            modules |= {layer for name, layer in mixer.named_children() if name in ("out_proj", "dt_proj")}
    return [name for name in layers if model.get_submodule(name) in modules]


class _AddingInPlace(lora.Linear):  # type: ignore[misc]
    """peft scales the update and adds it in two more sweeps over the output. One addmm can do all three."""

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        down, up = self.lora_A[ADAPTER], self.lora_B[ADAPTER]
        low_rank = down(self.lora_dropout[ADAPTER](rows.to(down.weight.dtype))) * self.scaling[ADAPTER]
        outputs: Tensor = self.base_layer(rows)
        # Autocast does not reach operations in place.
        outputs.addmm_(low_rank.to(outputs.dtype), up.weight.T.to(outputs.dtype))
        return outputs.view(*inputs.shape[:-1], -1)


def speed_up(model: Any) -> None:
    for module in model.modules():
        if type(module) is lora.Linear and type(module.base_layer) is nn.Linear:
            module.__class__ = _AddingInPlace
