"""Readying a model for a method that it was not trained by."""

from bothways.methods import Method, restored
from bothways.model.layers import untie_head
from bothways.model.mask import claim_mask_token
from bothways.model.opening import Opened


def adapt(opened: Opened, method: Method, is_pretrained: bool) -> tuple[Method, int | None]:
    """Changes the model. Returns the method with every setting settled, and its mask token."""
    base = None if opened.record is None else restored(opened.record.method).plain
    method = method.starting_from(is_pretrained, base)
    mask = claim_mask_token(opened.model, opened.tokenizer) if method.plain.needs_mask else None
    if method.gradient_cut != "none":
        untie_head(opened.model)  # or the head's gradient would reach the first layer's input
    return method, mask
