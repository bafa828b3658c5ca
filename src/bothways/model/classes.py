"""Which of transformers' classes holds a config's language model, and which of its modules read text."""

from typing import Any

from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForMaskedLM
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)


def is_masked(config: Any) -> bool:
    is_decoder = any(getattr(config, mark, False) for mark in ("is_decoder", "is_encoder_decoder", "causal"))
    return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not is_decoder


def is_multimodal(config: Any) -> bool:
    """Whether its language model loads only together with the other parts."""
    families = {config.model_type, config.get_text_config(decoder=True).model_type}
    return (
        config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        and not families <= MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()
        and not config.is_encoder_decoder
    )


def model_class(config: Any) -> Any:
    if is_masked(config):
        return AutoModelForMaskedLM
    return AutoModelForImageTextToText if is_multimodal(config) else AutoModelForCausalLM


def unused_modules(model: Any) -> set[nn.Module]:
    """Those that text never reaches, such as a vision tower and its projector."""
    if not model.config.sub_configs or model.get_decoder() is model:
        return set()
    used = {*model.get_decoder().modules(), *model.get_output_embeddings().modules()}
    return {module for module in model.modules() if used.isdisjoint(module.modules())}
