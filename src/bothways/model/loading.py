"""From a hub name or a folder to a model and its tokenizer. No remote code, no pickles from a folder."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from huggingface_hub import get_hf_file_metadata, hf_hub_url
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from bothways.errors import BothwaysError, first_line
from bothways.model.vocabulary import Vocabulary

T = TypeVar("T")


def load_pretrained(name: str, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any]:
    _check_weights(Path(name))
    model, tokenizer = _from_anywhere(
        name, lambda **options: (_model(name, dtype, options), _tokenizer(name, options))
    )
    return model.to(device), tokenizer


def load_model(folder: Path, device: torch.device, dtype: torch.dtype) -> Any:
    return _from_anywhere(str(folder), lambda **options: _model(str(folder), dtype, options)).to(device)


def load_tokenizer(folder: Path) -> Any:
    if not folder.is_dir():
        raise BothwaysError(f"{folder} is missing; restore it from a copy.")
    return _from_anywhere(str(folder), lambda **options: _tokenizer(str(folder), options))


def load_vocabulary(name: str) -> Vocabulary:
    return _from_anywhere(
        name,
        lambda **options: Vocabulary(
            _tokenizer(name, options),
            AutoConfig.from_pretrained(name, **options).get_text_config(decoder=True),
        ),
    )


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
    except BothwaysError:
        _check_hub(name)
    return read_once(is_local=False)


def _model(name: str, dtype: torch.dtype, options: dict[str, bool]) -> Any:
    safe = {"use_safetensors": True} if Path(name).is_dir() else {}
    model, report = AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, output_loading_info=True, **options, **safe
    )
    if missing := sorted(report["missing_keys"]):
        raise BothwaysError(
            f"{name} lacks the weights of a causal language model, such as {missing[0]}; "
            "use a checkpoint that was saved with its language-model head."
        )
    return model.eval()


def _tokenizer(name: str, options: dict[str, bool]) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(name, **options)
    # Without tokenizer files, transformers builds an empty tokenizer rather than failing.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise BothwaysError(f"{name} has no tokenizer; save one there with tokenizer.save_pretrained().")
    return tokenizer


def _check_weights(folder: Path) -> None:
    if not folder.is_dir():
        return
    if not any((folder / name).is_file() for name in ("config.json", "adapter_config.json")):
        raise BothwaysError(f"{folder} has no config.json; name a folder written by save_pretrained().")
    if not any(folder.glob("*.safetensors")):
        raise BothwaysError(
            f"{folder} has no .safetensors weights, and pickled ones can run code; "
            "save the model again with save_pretrained()."
        )


def _check_hub(name: str) -> None:
    """Ask once. transformers would retry for half a minute, then give one message for every cause."""
    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json"))
    except EntryNotFoundError:
        return  # an adapter has no config.json, and loading will say if it is something else
    except Exception as error:
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            raise _unknown(name) from None
        raise BothwaysError(
            f"Cannot reach the Hugging Face hub, and {name} is neither downloaded nor a folder; "
            "connect to the network, or name a local folder with -m."
        ) from None


def _unknown(name: str) -> BothwaysError:
    return BothwaysError(
        f"No model {name!r}: it is not a folder, nor a hub model open to you; "
        "check the spelling, or run `hf auth login` if it is gated."
    )


def _unusable(name: str, error: Exception) -> BothwaysError:
    if "trust_remote_code" in str(error):
        cause = "it needs remote code, which bothways never runs"
    elif "Unrecognized configuration class" in str(error):
        cause = "it is not a causal language model"
    else:
        cause = first_line(error)
    return BothwaysError(
        f"Cannot load {name}: {cause}; use a complete causal model that transformers supports."
    )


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
