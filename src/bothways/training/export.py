"""`export`: a run as a folder that plain transformers loads, with a model card and nothing private."""

import json
import os
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi, ModelCardData, hf_hub_url
from huggingface_hub.errors import HFValidationError
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer

from bothways import storage
from bothways.corpora.chat import Chat
from bothways.errors import BothwaysError, BothwaysWarning, attempt, first_line
from bothways.hub import DATASET_NAME, SECONDS_TO_ANSWER, is_not_found
from bothways.methods.registry import method_from_record
from bothways.model.description import EXPORT_MARK, Description, load_description, load_hf_tokenizer
from bothways.model.formats import is_masked, quiet
from bothways.model.load import load_model
from bothways.model.precision import choose_dtype
from bothways.model.tokenizer import Tokenizer, declared_ends
from bothways.model.tokenizer_files import splits_alike
from bothways.report.model_card import model_card
from bothways.runs import EXPORT_FILE, Checkpoint, RunFolder, RunRecord, split_attention
from bothways.settings.data import IN_PYTHON
from bothways.settings.train import ExportSettings, TrainSettings

LOCAL = "local"  # in place of the name of a file or a model that only its owner has
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
CPU = torch.device("cpu")
OWN_CLASS = (
    "AutoTokenizer gives this family a class of its own, which splits text otherwise than the run does; "
    "load the tokenizer of {} with PreTrainedTokenizerFast."
)


def export_run(named: Path, out: Path, settings: ExportSettings) -> Path:
    run = RunFolder.holding(named)
    if run is None:
        raise BothwaysError(f"{named} is not a run folder", "name one that `bothways train` wrote")
    if storage.contents(out) or any(path.name != storage.UNFINISHED for path in out.glob(".*")):
        raise BothwaysError(f"{out} is not empty", "name a new or empty --out")
    if settings.push is not None:
        try:
            hf_hub_url(settings.push, EXPORT_FILE)  # checks the name
        except HFValidationError:
            raise BothwaysError(f"{settings.push!r} is not a name for the hub", "write OWNER/NAME") from None
        with suppress(ConnectionError):  # the export is still worth having, and the push asks again
            _refuse_public(settings.push, settings.public)
    checkpoint = run.checkpoint_to_use(named)
    record = _shareable(run.record(), settings.base)
    if record.adapts_only_copies and not settings.adapter:
        raise BothwaysError(
            "This run's adapter acts only on some slots, and cannot be merged", "add --adapter"
        )
    tokenizer = load_hf_tokenizer(run.tokenizer_folder)
    config = ADAPTER_CONFIG if settings.adapter else "config.json"  # nothing loads a folder without it
    with storage.whole_folder(out.resolve(), last=config) as folder, quiet():
        (_write_adapter if settings.adapter else _write_merged)(checkpoint, record, settings, folder)
        tokenizer.save_pretrained(folder)
        is_read_alike = splits_alike(
            tokenizer, AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        )
        record.write(folder / EXPORT_FILE)
        storage.write_text(
            folder / "README.md", _card(checkpoint, record, settings, settings.push or out.resolve().name)
        )
    if not is_read_alike:
        warnings.warn(OWN_CLASS.format(out), BothwaysWarning, stacklevel=3)
    if settings.push is not None:
        _push(out, settings.push, settings.public)
    return out


def _write_merged(checkpoint: Checkpoint, record: RunRecord, settings: ExportSettings, folder: Path) -> None:
    loaded = load_model(str(checkpoint.path), CPU, torch.float32)  # an adapter is merged before any rounding
    model = loaded.model
    if hasattr(model, "peft_config"):
        raise BothwaysError("This run's base is quantised, so its adapter cannot be merged", "add --adapter")
    setattr(model.config, EXPORT_MARK, record.method["name"])
    # Or `generate` would run on past the end of an answer.
    if record.corpus.get("conversations") and model.can_generate():
        ends = declared_ends(model.generation_config)
        end_of_turn = Chat(
            Tokenizer(loaded.tokenizer, model.config.get_text_config(decoder=True))
        ).end_of_turn
        model.generation_config.eos_token_id = list(dict.fromkeys([*ends, end_of_turn]))
    model.to(choose_dtype(settings.dtype, CPU)).save_pretrained(folder)


def _write_adapter(checkpoint: Checkpoint, record: RunRecord, settings: ExportSettings, folder: Path) -> None:
    run = RunFolder(checkpoint.run_path)
    if not record.is_adapter:
        raise BothwaysError(f"{run.path} was tuned in full, and has no adapter", "drop --adapter")
    if record.base == LOCAL:
        raise BothwaysError(
            f"The adapter's base is {run.record().find_base(run.path)}, which others lack",
            "say with --base where they can find it"
            + (", or drop --adapter" if not record.adapts_only_copies else ""),
        )
    base = attempt(load_description, settings.base or str(record.base))
    if (
        isinstance(base, Description)
        and base.config.get_text_config(decoder=True).vocab_size < record.embedding_rows
    ):
        raise BothwaysError(
            "This run added a token to its base, which an adapter cannot hold", "drop --adapter"
        )
    dtype = choose_dtype(settings.dtype, CPU)
    weights = load_file(checkpoint.path / ADAPTER_WEIGHTS)
    save_file(
        {name: tensor.to(dtype) for name, tensor in weights.items()},
        folder / ADAPTER_WEIGHTS,
        {"format": "pt"},
    )
    place = {
        "base_model_name_or_path": split_attention(str(record.base))[0],
        "revision": record.base_revision,
    }
    config = json.loads((checkpoint.path / ADAPTER_CONFIG).read_bytes())
    storage.write_json(folder / ADAPTER_CONFIG, config | place | {"inference_mode": True})


def _shareable(record: RunRecord, base: str | None) -> RunRecord:
    """Without the name of any file or folder."""

    def public(name: str | None) -> str | None:
        return LOCAL if name and (os.path.isabs(name) or name.startswith(IN_PYTHON)) else name  # noqa: PTH117

    if base is not None and record.base is None:
        raise BothwaysError("This run began from random weights", "drop --base")
    settings = dict(record.settings)
    settings |= {name: public(settings.get(name)) for name in ("model", "chat_template")}
    settings |= {
        name: [source for source in settings[name] if public(source) != LOCAL]
        for name in ("data", "validation")
    }
    name = base or public(record.base)
    revision = record.base_revision if name == record.base else None
    return replace(record, settings=settings, base=name, base_from_run=None, base_revision=revision)


def _card(checkpoint: Checkpoint, record: RunRecord, settings: ExportSettings, name: str) -> str:
    method = method_from_record(record.method)
    state = checkpoint.state()
    run = RunFolder(checkpoint.run_path)
    fills_masks = is_masked(AutoConfig.from_pretrained(run.tokenizer_folder, trust_remote_code=False))
    logged = [line for line in run.metrics() if line["step"] == state.step]
    base = None if record.base in (None, LOCAL) else split_attention(str(record.base))[0]
    sets = [found["name"] for name in record.settings["data"] if (found := DATASET_NAME.fullmatch(name))]
    adapter_library = "bothways" if record.adapts_only_copies else "peft"
    metadata = ModelCardData(
        library_name=adapter_library if settings.adapter else "transformers",
        pipeline_tag="fill-mask" if fills_masks else "text-generation",
        base_model=base if base and not Path(base).exists() else None,
        datasets=sets or None,
        tags=["bothways", record.method["name"]],
    )
    defaults = {name: field.default for name, field in TrainSettings.model_fields.items()}
    always = ("length", "batch_size", "seed")
    never = ("model", "data", "validation", "device", "track")
    chosen = {
        key: value
        for key, value in record.settings.items()
        if key not in never and (key in always or value not in (None, [], defaults.get(key)))
    }
    facts: dict[str, Any] = {
        "name": name,
        "method": record.method["name"],
        "base": base,
        "is_from_scratch": record.base is None,
        "revision": record.base_revision,
        "is_adapter": settings.adapter,
        "adapts_only_copies": record.adapts_only_copies,
        "stays_causal": method.plain.stays_causal,
        "is_masked": fills_masks,
        "chats": bool(record.corpus.get("conversations")),
        "keywords": record.settings.get("chat_template_kwargs") or {},
        "data": record.settings["data"],
        "steps": state.step,
        "tokens": state.tokens,
        "losses": {
            key: entry[key] for entry in logged for key in ("loss", "validation_loss") if key in entry
        },
        "settings": {key: value for key, value in record.method["settings"].items() if value is not None}
        | chosen,
        "versions": record.versions,
    }
    return f"---\n{metadata.to_yaml()}\n---\n\n{model_card(facts)}"


def _refuse_public(name: str, is_allowed: bool) -> None:
    """Anyone can see a public repository, so one that is not found is not public."""
    if is_allowed:
        return
    try:
        is_private = HfApi().model_info(name, timeout=SECONDS_TO_ANSWER).private
    except Exception as error:  # the hub's client raises many kinds of error
        if is_not_found(error):
            return
        raise ConnectionError(f"the hub does not say whether it is private: {first_line(error)}") from None
    if not is_private:
        raise BothwaysError(f"{name} is a public repository", "add --public, or push to another")


def _push(folder: Path, name: str, is_public: bool) -> None:
    hub = HfApi()
    try:
        made = hub.create_repo(name, private=not is_public, exist_ok=True)
        _refuse_public(made.repo_id, is_public)
        hub.upload_folder(
            repo_id=made.repo_id,
            folder_path=folder,
            commit_message="Export from bothways",
            ignore_patterns=f"{storage.MOUNT_POINTS_OWN}/*",
        )
    except BothwaysError:
        raise
    except Exception as error:  # the hub's client raises many kinds of error
        cause = "the hub refuses your token" if is_not_found(error) else first_line(error)
        raise BothwaysError(
            f"{folder} is written, but it cannot be pushed to {name} ({cause})",
            f"run `hf auth login`, and then `hf upload {name} {folder}{'' if is_public else ' --private'}`",
        ) from None
