"""GGUF files, which transformers unpacks into ordinary weights."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GgufConfig

from bothways.errors import BothwaysError, first_line
from bothways.runs import GGUF_ON_HUB


def gguf_file(name: str, revision: str | None = None) -> Path:
    """The file that FILE or OWNER/NAME:FILE names. One that was downloaded once needs no network."""
    if Path(name).is_file():
        return Path(name).absolute()
    if (parts := GGUF_ON_HUB.fullmatch(name)) is None:
        raise BothwaysError(f"No file {name}", "check the path, or write OWNER/NAME:FILE for one on the hub")
    try:
        try:
            return Path(hf_hub_download(parts[1], parts[2], revision=revision, local_files_only=True))
        except LocalEntryNotFoundError:
            return Path(hf_hub_download(parts[1], parts[2], revision=revision))
    except Exception as error:  # the hub's client raises many kinds
        raise BothwaysError(
            f"Cannot get {parts[2]} from {parts[1]}: {first_line(error)}", "check both names, and the network"
        ) from None


def gguf_config(file: Path) -> Any:
    return _read(AutoConfig.from_pretrained, file)


def gguf_tokenizer(file: Path) -> Any:
    return _read(AutoTokenizer.from_pretrained, file)


def gguf_model(file: Path, placement: dict[str, Any]) -> Any:
    if "quantization_config" in placement:
        raise BothwaysError("A GGUF file cannot be quantised again", "use another --dtype, or --tuning lora")
    unpacked = GgufConfig(dequantize=True)
    options = {"quantization_config": unpacked, "output_loading_info": True}
    model, report = _read(AutoModelForCausalLM.from_pretrained, file, **options, **placement)
    if missing := sorted(report["missing_keys"]):
        raise BothwaysError(f"{file} lacks the weight {missing[0]}", "name a file that holds the whole model")
    # From here on it is a stock model, which can be trained and saved under the usual names.
    for mark in ("hf_quantizer", "is_quantized", "quantization_method"):
        vars(model).pop(mark, None)
    vars(model.config).pop("quantization_config", None)
    model._weight_conversions = []
    return model.eval().requires_grad_()


def _read(from_pretrained: Callable[..., Any], file: Path, **options: Any) -> Any:
    with TemporaryDirectory() as empty:  # or another model's files beside it would count too
        try:
            return from_pretrained(empty, gguf_file=str(file), trust_remote_code=False, **options)
        except Exception as error:  # transformers raises many kinds of error for a file it cannot use
            raise BothwaysError(
                f"Cannot load {file}: {first_line(error)}", "use a whole GGUF file that transformers supports"
            ) from None
