"""What can be known of a model without reading its weights: its config, its tokenizer and its record."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from transformers import AutoConfig, AutoTokenizer
from transformers.utils import find_adapter_config_file

from bothways.errors import BothwaysError
from bothways.model.adapters import adapter_config, as_base_of
from bothways.model.gguf import gguf_config, gguf_file, gguf_tokenizer
from bothways.model.published import Published, recognised
from bothways.model.sources import from_anywhere, where_from
from bothways.model.tokenizer import Tokenizer, keep_first_token
from bothways.model.tokenizer_files import has_file, read_tokenizer
from bothways.runs import (
    EXPORT_FILE,
    RunFolder,
    RunRecord,
    is_gguf,
    local_copy,
    split_attention,
    stored_record,
)

EXPORT_MARK = "bothways_method"


def export_record(name: str, config: Any, options: dict[str, Any]) -> RunRecord | None:
    """An export's config says that it has one, so that other hub models are not asked for the file."""
    if Path(name).is_dir() or not hasattr(config, EXPORT_MARK):
        return stored_record(Path(name))
    return RunRecord.read(Path(hf_hub_download(name, EXPORT_FILE, **where_from(options))))


def adapter_record(name: str, options: dict[str, Any]) -> RunRecord | None:
    """None unless it is an adapter that `export` wrote."""
    if find_adapter_config_file(name, **where_from(options)) is None:
        return None
    if Path(name).is_dir():
        return stored_record(Path(name))
    with suppress(EntryNotFoundError):
        return RunRecord.read(Path(hf_hub_download(name, EXPORT_FILE, **where_from(options))))
    return None


def adapter_tokenizer(name: str, options: dict[str, Any], of_base: Any) -> Any:
    return read_tokenizer(name, options) if has_file(name, "tokenizer_config.json", options) else of_base


def load_hf_tokenizer(folder: Path) -> Any:
    if not folder.is_dir():
        raise BothwaysError(f"{folder} is missing", "restore it from a copy")
    return from_anywhere(str(folder), lambda **options: read_tokenizer(str(folder), options))


def stock_tokenizer(name: str, options: dict[str, bool], known: Published | None) -> Any:
    return read_tokenizer(name, options) if known is None else known.tokenizer(name, options)


def load_config(name: str) -> Any:
    if is_gguf(name):
        return gguf_config(gguf_file(name))
    run = RunFolder.holding(Path(name))
    (place, attention) = split_attention(name)
    place = place if run is None else str(run.tokenizer_folder)

    def read(**options: bool) -> Any:
        known = recognised(place, attention, options)
        return AutoConfig.from_pretrained(place, **options) if known is None else known.config

    return from_anywhere(place, read)


def weights_source(name: str) -> str:
    """The model whose files hold most of the weights: an adapter's base, or else the model itself."""
    run = RunFolder.holding(Path(name))
    if run is not None:
        return weights_source(run.record().find_base(run.path)) if run.record().is_adapter else name
    place = split_attention(name)[0]
    adapter = (
        None if is_gguf(name) else from_anywhere(place, lambda **options: adapter_config(place, options))
    )
    return name if adapter is None else weights_source(adapter.base_model_name_or_path)


class Description(NamedTuple):
    config: Any
    tokenizer: Any
    record: RunRecord | None  # None for a stock model


def load_description(name: str) -> Description:
    if is_gguf(name):
        return Description(load_config(name), gguf_tokenizer(gguf_file(name)), None)
    run = RunFolder.holding(Path(name))
    (place, attention) = split_attention(name)
    place = place if run is None else str(run.tokenizer_folder)

    def read(**options: bool) -> Description:
        adapter = adapter_config(place, options)
        if adapter is not None:
            with as_base_of(name):
                config, of_base, record = load_description(adapter.base_model_name_or_path)
            return Description(
                config,
                adapter_tokenizer(place, options, of_base),
                adapter_record(place, options) or record,
            )
        known = recognised(place, attention, options)
        tokenizer = stock_tokenizer(place, options, known)
        if known is not None:
            return Description(known.config, tokenizer, known.record(tokenizer))
        config = AutoConfig.from_pretrained(place, **options)
        return Description(config, tokenizer, export_record(name, config, options))

    description = from_anywhere(place, read)
    keep_first_token(*description)
    return description


def load_tokenizer(name: str) -> Tokenizer:
    config, tokenizer, _ = load_description(name)
    return Tokenizer(tokenizer, config.get_text_config(decoder=True))


def tokenizer_contents(name: str) -> str | None:
    """None for a model that is not on this machine."""
    return None if local_copy(name)[0] is None else load_tokenizer(name).contents


def former_tokenizer_contents(name: str) -> str | None:
    """The same for work that an earlier release began, which left a stock tokenizer to its class."""
    if is_gguf(name):
        return "unknown"  # the model itself may have been read differently
    if local_copy(name)[0] is None:
        return None
    config, tokenizer, record = load_description(name)
    if record is None:  # a run has kept its tokens
        place = tokenizer.name_or_path
        tokenizer = from_anywhere(place, partial(AutoTokenizer.from_pretrained, place))
        keep_first_token(config, tokenizer, replace(RunRecord.of_untrained(0), starts_from_eos=True))
    return Tokenizer(tokenizer, config.get_text_config(decoder=True)).contents
