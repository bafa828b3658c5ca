"""What earlier releases stored, turned into today's records as it is read.

No other module knows an old format. Each function takes a record as JSON gives it, and leaves one that is
already of today's format as it is.
"""

import json
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from bothways.errors import BothwaysError

Record = dict[str, Any]

# The settings that built-in methods gained after format 1, with the values that its runs had.
ADDED_SETTINGS: dict[str, Record] = {
    "acgpt": {"copy_prompt": True, "adapter": "all"},
    "greenshell": {"readouts": "zero", "untie": False},
    "mlm": {"shift": False},
}
# A plug-in that extends one of them has another name, and is known by these settings.
FAMILY_SETTINGS = {"acgpt": {"most_given", "layout"}, "greenshell": {"cut", "renormalise"}}
# How runs read their data before these had other defaults.
BEFORE_FORMAT_4: Record = {"skip_unreadable": True, "chat": False}
RENAMED_TRAITS = {"is_drafter": "learns_own_answers"}
LEFT_OUT = ("Rows skipped", "Blank rows", "Files skipped")
# Format 2 passed over these columns and roles, or took them for something else.
READ_DIFFERENTLY = ("history", "context", "documents", "functions")
ROLES_READ_DIFFERENTLY = {
    "function_call",
    "function",
    "function_response",
    "model",
    "bot",
    "chatgpt",
    "bing",
    "bard",
}


def run_record(stored: Record) -> Record:
    """Of run.json, or of an export's bothways.json."""
    if stored["format"] >= 4:
        return stored
    method = {RENAMED_TRAITS.get(name, name): value for name, value in stored["method"].items()}
    stored = stored | {
        "method": method,
        "starts_from_eos": True,
        "settings": BEFORE_FORMAT_4 | stored["settings"],
    }
    if stored["format"] == 3:
        return stored | {"corpus": {"reader": 3} | stored["corpus"]}
    # `reader` stays until the data has been tokenised again. Any responses had at least one token.
    marks = {"reader": stored["format"], "openings": [], "longest_response": 1}
    if stored["format"] == 1:
        stored = _run_of_format_1(stored)
    return {"bos_before_chat": False} | stored | {"corpus": stored["corpus"] | marks}


def _run_of_format_1(stored: Record) -> Record:
    method = stored["method"]
    settings = stored["settings"]
    corpus = stored["corpus"]
    held_out = 0 if settings["validation"] else min(settings["validation_rows"], corpus["rows"] // 10)
    lacking = {
        "graphs": 0,
        "graphs_checksum": 0,
        "conversations": 0,
        "validation_checksum": None,
        "sources": [{"rows": corpus["rows"], "held_out_rows": held_out}],
    }
    added = _added_settings(method.get("used_as") or method["name"], method["settings"])
    return stored | {
        "method": method | {"settings": added | method["settings"]},
        "settings": settings | {"separate_turns": True, "join_lines": False, "hold_out": "rows"},
        "corpus": lacking | corpus,
        "base_fingerprint": None,
        "bos_before_chat": True,
    }


def _added_settings(method: str, settings: Mapping[str, Any]) -> Record:
    family = next((name for name, names in FAMILY_SETTINGS.items() if names <= settings.keys()), method)
    return ADDED_SETTINGS.get(family, {})


def was_read_differently(
    corpus: Mapping[str, Any], today: Mapping[str, Any], rows: Iterable[tuple[Record, bool]]
) -> bool:
    """Whether the release that tokenised a run's data got other tokens from these rows than today's does.

    Each row is the fields of a prompt or a conversation, and whether today it is a conversation.
    """
    if "reader" not in corpus:
        return False
    if any(today["not_used_whole"].get(what, 0) < corpus["not_used_whole"].get(what, 0) for what in LEFT_OUT):
        return True
    if corpus["reader"] == 3:
        return False
    for fields, is_conversation in rows:
        has_column = any(value for name, value in fields.items() if name.lower() in READ_DIFFERENTLY)
        written = json.dumps(fields, default=str).replace("\\", "").lower()
        has_role = is_conversation and any(f'"{role}"' in written for role in ROLES_READ_DIFFERENTLY)
        if has_column or has_role or (is_conversation and corpus["reader"] == 1):
            return True
    return False


def check_plugin(kind: type, settings: Mapping[str, Any]) -> None:
    """A setting that a run lacks takes its default, which is wrong if a plug-in still says otherwise."""
    for name, value in getattr(kind, "former_defaults", {}).items():
        if name not in settings and value != getattr(kind, name, None):
            raise BothwaysError(
                f"This run lacks the setting {name!r}, and {kind.__name__}.former_defaults is no longer read",
                f"make {value!r} the default of {name}, or add it to the method's settings in run.json",
            )


def train_state(stored: Record) -> Record:
    """Of a checkpoint's state.json."""
    return (
        {"best_step": None, "best_value": None, "since_best": 0} | stored if stored["format"] == 1 else stored
    )


def fingerprint(stored: Record, former_tokenizers: Callable[[], Sequence[tuple[str, Any]]]) -> Record:
    """Before format 3 it named no tokenizers, which were then as transformers' classes build them."""
    return stored if stored.get("tokenizers") else stored | {"tokenizers": former_tokenizers()}


def output_note(stored: Record) -> Record:
    """Of the hidden file beside an output. Format 1 knew a model only by its name."""
    if stored["format"] >= 2:
        return stored
    options = dict(stored["options"])
    models = [name for name in (options.pop("model"), options.pop("proposer")) if name is not None]
    settings = {
        name: value for name, value in options.items() if value is not None or name not in ("dtype", "window")
    }
    settings["a proposer"] = len(models) > 1
    return {"fingerprint": {"settings": settings, "models": [(name, None) for name in models]}}


def training_flags(stored: Record) -> list[Record | None]:
    """Of results.json: what each of its runs is trained with."""
    if stored["format"] >= 3:
        return list(stored["flags"])
    return [flags and BEFORE_FORMAT_4 | _former_adapter(flags) | flags for flags in stored["flags"]]


def _former_adapter(flags: Record) -> Record:
    """A drafter on a CPU had the adapter of any other method."""
    rank = flags.get("rank", 16)
    return {"rank": rank, "lora_alpha": 2 * rank} if "teacher_temperature" in flags else {}


def comparison(
    stored: Record, plan: Record, steps: Sequence[Sequence[int]], fingerprint: Record, is_data_newer: bool
) -> Record:
    """Of results.json. Format 1 kept only a checksum of its plan, so today's plan fills in the rest.

    `steps` has the newest step of each finished run that is measured. Nothing tells whether the data is still
    the same, apart from the times of its files.
    """
    if stored["format"] >= 2 or not is_comparison_of(stored, plan, steps):
        return stored
    entries = plan["entries"]
    flags = [entry["flags"] for entry in entries]
    if stored["runs"] and "scratch_defaults" not in stored:  # it began before methods had those
        flags = [
            entry["flags"] and entry["training"] | entry["flags"] | {"lr": entry["flags"].get("lr")}
            for entry in entries
        ]
    if is_data_newer:
        fingerprint = fingerprint | {"data": [(name, "unknown") for name, _ in fingerprint["data"]]}
    return stored | {"plan": plan["identity"], "fingerprint": fingerprint, "flags": flags}


def is_comparison_of(stored: Record, plan: Record, steps: Sequence[Sequence[int]]) -> bool:
    """Whether that results.json was begun with this plan."""
    if stored["format"] >= 2:
        return bool(stored.get("plan") == plan["identity"])
    entries = [_entry_of_format_1(entry) for entry in plan["entries"]]
    described = json.dumps([plan["tasks"], entries, steps, *plan["decodings"]], sort_keys=True)
    return stored.get("plan") == f"{zlib.crc32(described.encode()):08x}"


def _entry_of_format_1(entry: Record) -> Record:
    kept = {
        key: entry[key] for key in ("name", "method", "seed", "corpus", "variation", "model", "evaluation")
    }
    training = entry["training"]
    if training is None:
        return kept | {"training": None}
    left_out = _added_settings(entry["method"], training).keys() - entry["given"]
    return kept | {"training": {name: value for name, value in training.items() if name not in left_out}}
