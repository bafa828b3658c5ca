"""Finding a token to stand for a hidden one, in a model that was never given any."""

import re
from typing import Any

import torch

MASK = "<|mask|>"
SPARE = re.compile("reserved|unused", re.IGNORECASE)


def claim_mask_token(model: Any, tokenizer: Any) -> int:
    """The tokenizer's own, or a spare row, or a special token with no job. Only then does the model grow."""
    rows = model.get_input_embeddings().num_embeddings
    if tokenizer.mask_token_id is None:
        idle = _idle_special_tokens(tokenizer) if len(tokenizer) >= rows else []
        tokenizer.add_special_tokens({"mask_token": idle[-1] if idle else MASK})
    grow_embeddings(model, tokenizer.mask_token_id + 1)
    return int(tokenizer.mask_token_id)


def grow_embeddings(model: Any, rows: int) -> None:
    """New rows are the mean of the old, so that an adapter finds the same base every time it loads."""
    before = model.get_input_embeddings().num_embeddings
    if rows <= before:
        return
    model.resize_token_embeddings(rows, mean_resizing=False)
    with torch.no_grad():
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            for values in table.parameters():
                values[before:] = values[:before].mean(0)


def _idle_special_tokens(tokenizer: Any) -> list[str]:
    """The likeliest to be unused comes last."""
    busy = (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token)
    template = str(tokenizer.chat_template or "")
    special = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    idle = [name for name in special if name not in busy and name not in template]
    return sorted(idle, key=lambda name: SPARE.search(name) is not None)
