"""From whatever `-m` names to a plain model: a hub name, a folder, a run, a checkpoint or an export."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from bothways.errors import BothwaysError
from bothways.model.loading import load_model, load_pretrained, load_tokenizer, load_vocabulary, quiet
from bothways.model.mask import grow_embeddings
from bothways.model.vocabulary import Vocabulary
from bothways.runs.folder import Checkpoint, RunFolder
from bothways.runs.record import IN_AN_EXPORT, Record
from bothways.settings.training import FRESH_RATES


@dataclass(frozen=True)
class Opened:
    model: Any
    tokenizer: Any
    record: Record | None  # None for a stock model
    source: str  # what will give these same weights later, even if their run trains on


def open_model(name: str, device: torch.device, dtype: torch.dtype) -> Opened:
    """An adapter comes back merged into its base."""
    path = Path(name)
    if name in FRESH_RATES and not path.is_dir():
        raise BothwaysError(f"{name} is a size of untrained model; train it, and name its run folder.")
    if (run := RunFolder.holding(path)) is None:
        record = Record.read(path / IN_AN_EXPORT) if (path / IN_AN_EXPORT).is_file() else None
        source = str(path.resolve()) if path.is_dir() else name
        return Opened(*load_pretrained(name, device, dtype), record, source)
    record, checkpoint = run.record(), run.checkpoint_to_use(path)
    model = open_checkpoint(run, checkpoint, device, dtype)
    merged = model.merge_and_unload().requires_grad_() if record.is_adapter else model
    return Opened(merged.eval(), load_tokenizer(run.tokenizer_folder), record, str(checkpoint.path.resolve()))


def open_checkpoint(run: RunFolder, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Any:
    """The model as it was in training."""
    record = run.record()
    if not record.is_adapter:
        return load_model(checkpoint.path, device, dtype)
    from peft import PeftModel  # it takes a second to import, and most commands do without

    base = open_model(record.find_base(run.path), device, dtype).model
    grow_embeddings(base, record.embedding_rows)
    try:
        with quiet():
            return PeftModel.from_pretrained(
                base, checkpoint.path, is_trainable=True, torch_device=str(device)
            )
    except (RuntimeError, ValueError):
        raise BothwaysError(
            f"The adapter in {run.path} does not fit {record.base}, which has changed; put the original back."
        ) from None


def open_vocabulary(name: str) -> Vocabulary:
    """A model's tokens, without its weights."""
    if (run := RunFolder.holding(Path(name))) is None:
        return load_vocabulary(name)
    return load_vocabulary(str(run.tokenizer_folder))
