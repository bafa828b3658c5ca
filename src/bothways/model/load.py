"""Loading a model and its tokenizer from the hub, a folder or a run, with no remote code and no pickles."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Final, Literal, TypeVar, cast

import torch
from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, snapshot_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError
from transformers import AutoConfig, AutoTokenizer, BitsAndBytesConfig, GenerationConfig
from transformers.utils import cached_file, find_adapter_config_file, logging

from bothways.config import FRESH_RATES
from bothways.errors import BothwaysError, first_line
from bothways.hub import HubUnreachableError, is_not_found
from bothways.model.device import NARROW, free_memory, is_out_of_memory, merged
from bothways.model.formats import (
    Published,
    UnknownAttentionError,
    gguf_config,
    gguf_file,
    gguf_model,
    gguf_tokenizer,
    model_class,
    recognised,
    unknown_variant,
)
from bothways.model.hooks import gate_adapter
from bothways.model.shards import LATER, deferred_model, read_whole
from bothways.model.tokenizer import Tokenizer, grow_embeddings
from bothways.runs import (
    EXPORT_FILE,
    WEIGHT_SHARDS,
    Checkpoint,
    RunFolder,
    RunRecord,
    is_gguf,
    split_attention,
    stored_record,
    weights_checksum,
)

T = TypeVar("T")

FOUR_BIT_DEVICES = ("cuda",)
SPREAD_DEVICES = ("cuda",)
EXPORT_MARK = "bothways_method"
BASE_CURE = 'correct "base_model_name_or_path" in its adapter_config.json'

# A device, or accelerate's name for spreading the layers evenly over all the GPUs.
Place = torch.device | Literal["balanced"]
AS_STORED: Final = "auto"  # transformers' name for the precision of a checkpoint's own weights
Precision = torch.dtype | Literal["auto"]
FLOAT32_SHARE = 0.7  # of the free memory, that float32 weights may take; keys and values need the rest


def load_pretrained(
    name: str,
    device: Place,
    dtype: Precision,
    four_bit: bool = False,
    attention: str | None = None,
    revision: str | None = None,
) -> tuple[Any, Any, RunRecord | None]:
    """The model, its tokenizer, and its record if it is an export or a published diffusion model."""
    _check_weights(Path(name))
    placement = _placement(device, dtype, four_bit)
    if is_gguf(name):
        file = gguf_file(name, revision)
        with quiet():
            return (
                gguf_model(file, {"dtype": dtype} if device == LATER else placement),
                gguf_tokenizer(file),
                None,
            )

    def read(**options: Any) -> tuple[Any, Any, RunRecord | None]:
        options["revision"] = revision
        record = _adapter_record(name, options)
        if record is not None:
            model = _with_exported_adapter(name, record, options, device, dtype, four_bit)
            return model, _tokenizer(name, options), record
        adapter = _peft_config(name, options)
        if adapter is not None:
            return _with_plain_adapter(name, adapter, options, device, dtype, four_bit)
        known = recognised(name, attention, options)
        tokenizer = _tokenizer(name, options, known)
        model = _model(name, placement | options, known)
        return model, tokenizer, known.record(tokenizer) if known else _record(name, model.config, options)

    return _from_anywhere(name, read)


def _record(name: str, config: Any, options: dict[str, Any]) -> RunRecord | None:
    """An export's config says that it has one, so that other hub models are not asked for the file."""
    if Path(name).is_dir() or not hasattr(config, EXPORT_MARK):
        return stored_record(Path(name))
    return RunRecord.read(Path(hf_hub_download(name, EXPORT_FILE, **_where(options))))


def _adapter_record(name: str, options: dict[str, Any]) -> RunRecord | None:
    """None unless it is an adapter that `export` wrote."""
    if find_adapter_config_file(name, **_where(options)) is None:
        return None
    if Path(name).is_dir():
        return stored_record(Path(name))
    with suppress(EntryNotFoundError):
        return RunRecord.read(Path(hf_hub_download(name, EXPORT_FILE, **_where(options))))
    return None


def _with_exported_adapter(
    name: str, record: RunRecord, options: dict[str, Any], device: Place, dtype: Precision, four_bit: bool
) -> Any:
    """transformers would load the newest revision of the base, and would not check a folder's weights."""
    base = str(record.base)
    if Path(base).exists() and record.base_fingerprint not in (None, weights_checksum(base)):
        raise BothwaysError(
            f"{name} is an adapter for other weights than {base} has", "put the original back"
        )
    place = torch.device("cpu") if device == LATER else device  # merging needs the weights
    model = _base_model(base, place, _before_merging(record, dtype, four_bit), four_bit, record.base_revision)
    model = _adapted(model, name, **_where(options))
    return _for_inference(model, record, dtype, four_bit)


def _peft_config(name: str, options: dict[str, Any]) -> Any | None:
    """None unless it is an adapter alone, with its base elsewhere."""
    if any(Path(name).glob("model*.safetensors")) or not find_adapter_config_file(name, **_where(options)):
        return None
    from peft import PeftConfig

    adapter = PeftConfig.from_pretrained(name, **_where(options))
    if adapter.is_prompt_learning or adapter.task_type not in (None, "CAUSAL_LM"):
        kind = adapter.peft_type.value if adapter.is_prompt_learning else adapter.task_type
        raise BothwaysError(f"{name} is an adapter for {kind}", "use LoRA or DoRA on a language model")
    if Path(name).is_dir() and not (Path(name) / "adapter_model.safetensors").is_file():
        raise BothwaysError(
            f"{name} has no adapter_model.safetensors", "save it again with save_pretrained()"
        )
    if not adapter.base_model_name_or_path:
        raise BothwaysError(f"{name} does not name its base", BASE_CURE)
    return adapter


@contextmanager
def _as_base_of(name: str) -> Iterator[None]:
    try:
        yield
    except BothwaysError as error:
        raise BothwaysError(f"{name} is an adapter whose base fails. {error.cause}", BASE_CURE) from None


def _adapter_tokenizer(name: str, options: dict[str, Any], of_base: Any) -> Any:
    where = _where(options) | {"_raise_exceptions_for_missing_entries": False}
    return _tokenizer(name, options) if cached_file(name, "tokenizer_config.json", **where) else of_base


def _with_plain_adapter(
    name: str, adapter: Any, options: dict[str, Any], device: Place, dtype: Precision, four_bit: bool
) -> tuple[Any, Any, RunRecord | None]:
    """What peft itself saved. It is merged into its base, and is then used as that model is."""
    place = torch.device("cpu") if device == LATER else device
    stored = AS_STORED if dtype in NARROW and not four_bit else dtype
    with _as_base_of(name):
        base = load_model(adapter.base_model_name_or_path, place, stored, four_bit, adapter.revision)
    tokenizer = _adapter_tokenizer(name, options, base.tokenizer)
    grow_embeddings(base.model, len(tokenizer))
    model = _adapted(base.model, name, **_where(options))
    if not four_bit:
        model = merged(model, torch.float32 if dtype == AS_STORED else dtype)
    return model.eval(), tokenizer, base.record


def _adapted(base: Any, adapter: str | Path, **options: Any) -> Any:
    from peft import PeftModel, load_peft_weights  # it takes a second to import, and most commands do without

    with warnings.catch_warnings(record=True, action="always") as warned:
        model = PeftModel.from_pretrained(base, adapter, torch_device=str(base.device), **options)
    if any("missing adapter keys" in str(warning.message) for warning in warned):
        # peft renames keys as if they were an old checkpoint's, and so loses some that were right.
        stored = load_peft_weights(str(adapter), "cpu", **_where(options))
        named = {key.removesuffix("weight") + "default.weight": weight for key, weight in stored.items()}
        lost = [key for key in model.load_state_dict(named, strict=False).missing_keys if "lora_" in key]
        if lost:
            raise ValueError(f"the adapter lacks {lost[0]}")
    return model


def _is_merged(record: RunRecord, dtype: Precision, four_bit: bool) -> bool:
    """An adapter is, unless it acts on the copies alone, or its base must stay as narrow as it is."""
    return record.is_adapter and not record.adapts_only_copies and not four_bit and dtype != AS_STORED


def _before_merging(record: RunRecord, dtype: Precision, four_bit: bool) -> Precision:
    """Nothing is rounded until the adapter has been added."""
    return AS_STORED if dtype in NARROW and _is_merged(record, dtype, four_bit) else dtype


def _for_inference(model: Any, record: RunRecord, dtype: Precision, four_bit: bool) -> Any:
    if record.adapts_only_copies:
        gate_adapter(model)
    elif _is_merged(record, dtype, four_bit):
        model = merged(model, cast(torch.dtype, dtype))
    return model.eval()


def _where(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options.get(key) for key in ("revision", "local_files_only")}


def load_weights(folder: Path, device: Place, dtype: Precision, four_bit: bool = False) -> Any:
    placement = _placement(device, dtype, four_bit)
    return _from_anywhere(str(folder), lambda **options: _model(str(folder), placement | options))


def load_hf_tokenizer(folder: Path) -> Any:
    if not folder.is_dir():
        raise BothwaysError(f"{folder} is missing", "restore it from a copy")
    return _from_anywhere(str(folder), lambda **options: _tokenizer(str(folder), options))


def _placement(device: Place, dtype: Precision, four_bit: bool) -> dict[str, Any]:
    """Each tensor goes from its shard straight to the device, so the whole model is never in memory twice."""
    placement: dict[str, Any] = {"dtype": dtype} | ({} if str(device) == "cpu" else {"device_map": device})
    if not four_bit:
        return placement
    if isinstance(device, torch.device) and device.type not in FOUR_BIT_DEVICES:
        raise BothwaysError("4-bit weights need a CUDA device", "use another --dtype, or --tuning lora")
    if find_spec("bitsandbytes") is None:
        raise BothwaysError("4-bit weights need bitsandbytes", "run `pip install bitsandbytes`")
    quantization = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    return placement | {"quantization_config": quantization, "device_map": device}


def _from_anywhere(name: str, read: Callable[..., T]) -> T:
    def read_once(is_local: bool) -> T:
        try:
            with quiet(progress=not (is_local or Path(name).is_dir())):
                return read(trust_remote_code=False, local_files_only=is_local)
        except BothwaysError:
            raise
        except Exception as error:  # transformers raises many kinds of error for a model it cannot use
            raise _unusable(name, error) from error

    if Path(name).is_dir():
        return read_once(is_local=False)  # an adapter's base model may be on the hub
    try:
        hf_hub_url(name, "config.json")  # checks that this could be a hub name
    except HFValidationError:
        raise _unknown(name) from None
    try:
        # A model that was downloaded once needs no network, and does not change under its user.
        return read_once(is_local=True)
    except UnknownAttentionError:
        raise
    except BothwaysError:
        _check_hub(name)
    return read_once(is_local=False)


def _model(name: str, options: dict[str, Any], known: Published | None = None) -> Any:
    if options.get("device_map") == LATER:
        options = {key: value for key, value in options.items() if key != "device_map"}
        model = _deferred(name, options, known)
        if model is not None:
            return model.eval()
    shards = Path(name) / WEIGHT_SHARDS
    if shards.is_dir():
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind = model_class(config)._model_mapping[type(config)]
        return _with_generation_config(
            kind.from_pretrained(None, config=config, state_dict=read_whole(shards), **options), Path(name)
        ).eval()
    safe = {"use_safetensors": True} if Path(name).is_dir() else {}
    as_stock = {} if known is None else {"config": known.config, "key_mapping": known.renames or None}
    model, report = _model_class(name, options, known).from_pretrained(
        name, output_loading_info=True, **options, **safe, **as_stock
    )
    if known is not None:
        extra = sorted(report["unexpected_keys"])
        if extra:
            raise unknown_variant(name, f"it has the weight {extra[0]}")
        model._weight_conversions = []  # or saving would bring the old names back, under a stock config
    missing = sorted(report["missing_keys"])
    if missing:
        raise BothwaysError(
            f"{name} lacks the weights of a language model, such as {missing[0]}",
            "use a checkpoint that was saved with its language-model head",
        )
    return model.eval()


def _deferred(name: str, options: dict[str, Any], known: Published | None) -> Any | None:
    folder, where = Path(name), _where(options)
    if not folder.is_dir():
        folder = Path(snapshot_download(name, allow_patterns=["model*.safetensors", "*.json"], **where))
    if not (folder / "config.json").is_file():  # an adapter
        return None
    config = known.config if known else AutoConfig.from_pretrained(name, trust_remote_code=False, **where)
    weights = folder / WEIGHT_SHARDS if (folder / WEIGHT_SHARDS).is_dir() else folder
    model = deferred_model(weights, config, options["dtype"], known.renames if known else {})
    return model and _with_generation_config(model, folder)


def _with_generation_config(model: Any, folder: Path) -> Any:
    if (folder / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model


def _model_class(name: str, options: dict[str, Any], known: Published | None) -> Any:
    where = _where(options) | {"trust_remote_code": False}
    return model_class(AutoConfig.from_pretrained(name, **where) if known is None else known.config)


def _tokenizer(name: str, options: dict[str, bool], known: Published | None = None) -> Any:
    if known is None:
        tokenizer = AutoTokenizer.from_pretrained(name, **options)
    else:
        tokenizer = known.tokenizer(name, options)
    # Without tokenizer files, transformers builds an empty tokenizer rather than failing.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise BothwaysError(f"{name} has no tokenizer", "save one there with tokenizer.save_pretrained()")
    return tokenizer


def _check_weights(folder: Path) -> None:
    if not folder.is_dir():
        return
    if not any((folder / name).is_file() for name in ("config.json", "adapter_config.json")):
        raise BothwaysError(f"{folder} has no config.json", "name a folder written by save_pretrained()")
    if not any(folder.glob("*.safetensors")):
        raise BothwaysError(
            f"{folder} has no .safetensors weights, and pickled ones can run code",
            "save the model again with save_pretrained()",
        )


def _check_hub(name: str) -> None:
    """Ask once. transformers would retry for half a minute, then give one message for every cause."""
    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json"))
    except EntryNotFoundError:
        return  # an adapter has no config.json, and loading will say if it is something else
    except Exception as error:
        if is_not_found(error):
            raise _unknown(name) from None
        raise HubUnreachableError(
            f"Cannot reach the Hugging Face hub, and {name} is neither downloaded nor a folder",
            "connect to the network, or name a local folder with -m",
        ) from None


def _unknown(name: str) -> BothwaysError:
    return BothwaysError(
        f"No model {name!r}: it is not a folder, nor a hub model open to you",
        "check the spelling, or run `hf auth login` if it is gated",
    )


def _unusable(name: str, error: Exception) -> BothwaysError:
    if is_out_of_memory(error):
        return BothwaysError(
            f"Out of memory for the weights of {name}",
            "use --dtype bfloat16 or 4bit, or --device auto; in training, --tuning qlora or --fsdp",
        )
    if "trust_remote_code" in str(error):
        cause = "it needs remote code, which bothways never runs"
    elif "Unrecognized configuration class" in str(error):
        cause = "it is not a causal or masked language model"
    else:
        cause = first_line(error)
    return BothwaysError(f"Cannot load {name}: {cause}", "use a complete model that transformers supports")


@contextmanager
def quiet(progress: bool = False) -> Iterator[None]:
    """Keep download bars, and drop the rest: what matters in the load report becomes our own error."""
    verbosity, had_progress = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    if not progress:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress:
            logging.enable_progress_bar()


@dataclass(frozen=True)
class LoadedModel:
    model: Any
    tokenizer: Any
    record: RunRecord | None  # None for a stock model
    source: str  # what will give these same weights later, even if their run trains on


def exact_dtype(name: str, devices: list[torch.device]) -> Precision:
    """For float32 arithmetic: float32 weights if there is room, and otherwise the checkpoint's own."""
    try:
        config = load_config(name)
        with torch.device("meta"), quiet():
            sizes = [weight.numel() for weight in empty_model(config).parameters()]
    except HubUnreachableError:
        raise
    except Exception:  # loading will say what is wrong, or it is an adapter that names its base
        return torch.float32
    free = sum(map(free_memory, devices))
    if 4 * sum(sizes) <= FLOAT32_SHARE * free:
        return torch.float32
    record = stored_record(Path(name))
    is_narrow = config.dtype in NARROW or (record is not None and record.is_adapter)
    needed = 2 * sum(sizes) + 4 * max(sizes) if is_narrow else 4 * sum(sizes)
    if needed > free:
        raise BothwaysError(
            f"{name} needs {needed / 1e9:,.1f} GB for float32 figures, and {free / 1e9:,.1f} GB is free",
            "use a smaller model, or accept rounder figures with --dtype bfloat16 or 4bit",
        )
    return AS_STORED


def restore_buffers(model: Any) -> None:
    """A model that is built in 16 bits rounds the constants that it computes, such as a scale."""
    from accelerate import init_empty_weights

    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    with init_empty_weights(include_buffers=False), quiet():
        exact = empty_model(model.config)
    saved, buffers = exact.state_dict().keys(), dict(model.named_buffers())
    for name, buffer in exact.named_buffers():
        if name not in saved and name in buffers and buffers[name].dtype in NARROW:
            buffers[name].data = buffer.to(buffers[name].device)


def empty_model(config: Any) -> Any:
    return model_class(config).from_config(deepcopy(config), dtype=torch.float32, trust_remote_code=False)


def spread_over(device: torch.device) -> list[torch.device]:
    if device.type not in SPREAD_DEVICES or torch.cuda.device_count() < 2:
        return [device]
    return [torch.device(device.type, index) for index in range(torch.cuda.device_count())]


def load_spread(name: str, device: torch.device, dtype: Precision, four_bit: bool) -> LoadedModel:
    """Over all the GPUs if there are several, and otherwise on that device."""
    if len(spread_over(device)) == 1:
        return load_model(name, device, dtype, four_bit)
    loaded = load_model(name, "balanced", dtype, four_bit)
    if any(weight.is_meta for weight in loaded.model.parameters()):  # accelerate has offloaded them
        raise BothwaysError(
            f"{name} does not fit on the {torch.cuda.device_count()} GPUs",
            "use --dtype 4bit, or a smaller model",
        )
    return loaded


def load_model(
    name: str, device: Place, dtype: Precision, four_bit: bool = False, revision: str | None = None
) -> LoadedModel:
    path = Path(name)
    if name in FRESH_RATES and not path.is_dir():
        raise BothwaysError(f"{name} is a size of untrained model", "train it, and name its run folder")
    run = RunFolder.holding(path)
    if run is None:
        return _open_pretrained(name, device, dtype, four_bit, revision)
    record, checkpoint = run.record(), run.checkpoint_to_use(path)
    if record.is_adapter and device == LATER:  # merging needs the weights
        device = torch.device("cpu")
    model = load_checkpoint(run, checkpoint, device, _before_merging(record, dtype, four_bit), four_bit)
    return LoadedModel(
        _for_inference(model, record, dtype, four_bit),
        load_hf_tokenizer(run.tokenizer_folder),
        record,
        str(checkpoint.absolute_path),
    )


def _open_pretrained(
    name: str, device: Place, dtype: Precision, four_bit: bool, revision: str | None
) -> LoadedModel:
    place, attention = split_attention(name)
    model, tokenizer, record = load_pretrained(place, device, dtype, four_bit, attention, revision)
    source = str(Path(place).resolve()) if Path(place).exists() else place
    return LoadedModel(model, tokenizer, record, source + name.removeprefix(place))


def load_base(run: RunFolder, device: Place, dtype: Precision, four_bit: bool = False) -> Any:
    """The model that a run began from. One from the hub has the revision that it had then."""
    record = run.record()
    name = record.find_base(run.path)
    revision = None if Path(split_attention(name)[0]).exists() else record.base_revision
    return _base_model(name, device, dtype, four_bit, revision)


def _base_model(name: str, device: Place, dtype: Precision, four_bit: bool, revision: str | None) -> Any:
    """The weights that an adapter goes on."""
    record = stored_record(Path(name))
    if dtype == AS_STORED and record is not None and record.is_adapter:  # its own adapter must be merged
        dtype = torch.float32
    try:
        return load_model(name, device, dtype, four_bit, revision).model
    except UnknownAttentionError:  # any will do, since the adapter's own method sets it
        return load_model(f"{name}@full", device, dtype, four_bit, revision).model


def load_checkpoint(
    run: RunFolder, checkpoint: Checkpoint, device: Place, dtype: Precision, four_bit: bool = False
) -> Any:
    """The model as it was in training."""
    record = run.record()
    if not record.is_adapter:
        return load_weights(checkpoint.path, device, dtype, four_bit)
    base = load_base(run, device, dtype, four_bit)
    grow_embeddings(base, record.embedding_rows)
    try:
        with quiet():
            return _adapted(base, checkpoint.path, is_trainable=True)
    except (RuntimeError, ValueError):
        raise BothwaysError(
            f"The adapter in {run.path} does not fit {record.base}, which has changed",
            "put the original back",
        ) from None


def load_config(name: str) -> Any:
    if is_gguf(name):
        with quiet():
            return gguf_config(gguf_file(name))
    run, (place, attention) = RunFolder.holding(Path(name)), split_attention(name)
    place = place if run is None else str(run.tokenizer_folder)

    def read(**options: bool) -> Any:
        known = recognised(place, attention, options)
        return AutoConfig.from_pretrained(place, **options) if known is None else known.config

    return _from_anywhere(place, read)


def load_description(name: str) -> tuple[Any, Any, RunRecord | None]:
    """A model's config, its tokenizer and its record, without its weights."""
    if is_gguf(name):
        with quiet():
            return load_config(name), gguf_tokenizer(gguf_file(name)), None
    run, (place, attention) = RunFolder.holding(Path(name)), split_attention(name)
    place = place if run is None else str(run.tokenizer_folder)

    def read(**options: bool) -> tuple[Any, Any, RunRecord | None]:
        adapter = _peft_config(place, options)
        if adapter is not None:
            with _as_base_of(name):
                config, of_base, record = load_description(adapter.base_model_name_or_path)
            return (
                config,
                _adapter_tokenizer(place, options, of_base),
                _adapter_record(place, options) or record,
            )
        known = recognised(place, attention, options)
        tokenizer = _tokenizer(place, options, known)
        if known is not None:
            return known.config, tokenizer, known.record(tokenizer)
        config = AutoConfig.from_pretrained(place, **options)
        return config, tokenizer, _record(name, config, options)

    return _from_anywhere(place, read)


def load_tokenizer(name: str) -> Tokenizer:
    config, tokenizer, _ = load_description(name)
    return Tokenizer(tokenizer, config.get_text_config(decoder=True))
