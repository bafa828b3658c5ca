"""Settings as frozen dataclasses that check their own types and ranges, whoever supplies the values."""

import math
import os
import re
import tomllib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin, get_type_hints

from bothways.errors import BothwaysError, first_line, suggest

RECIPE_FORMAT = 1
CODE_FENCE = re.compile(r"\A\s*```\w*|```\s*\Z")  # as when it is copied from these docs
KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def within(default: Any, low: float, high: float = math.inf) -> Any:
    """A setting with a range, both ends included."""
    return field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True)
class Checked:
    def __post_init__(self) -> None:
        hints = get_type_hints(type(self))
        for setting in fields(self):
            value = _conformed(setting.name, getattr(self, setting.name), hints[setting.name])
            low, high = setting.metadata.get("range", (None, None))
            if value is not None and low is not None and not low <= value <= high:
                span = f"of at least {low:,}" if high == math.inf else f"from {low:,} to {high:,}"
                raise BothwaysError(f"{setting.name} is {value!r}; give a value {span}.")
            object.__setattr__(self, setting.name, value)

    @classmethod
    def setting_names(cls) -> list[str]:
        return [setting.name for setting in fields(cls)]

    @classmethod
    def picked_from(cls, values: Mapping[str, Any]) -> Self:
        """From those of the values that it has a setting for."""
        return cls(**{name: values[name] for name in cls.setting_names() if name in values})


def refuse_unknown(names: Iterable[str], known: Collection[str], hint: str) -> None:
    for name in names:
        if name not in known:
            raise BothwaysError(f"Unknown setting {name!r}{suggest(name, known)}; {hint}.")


def read_recipe_file(path: Path) -> dict[str, Any]:
    """A recipe of `train` or of `compare`, without its format. One that names none has format 1."""
    values = underscored(_read_toml(path))
    if _conformed("format", version := values.pop("format", 1), int) > RECIPE_FORMAT:
        raise BothwaysError(
            f"{path} has format {version}, and this bothways reads up to {RECIPE_FORMAT}; upgrade bothways."
        )
    return values


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise BothwaysError(f"Cannot open {path}: {error.strerror}; check the path.") from None
    try:
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        raise BothwaysError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    if not text.strip():
        raise BothwaysError(f"{path} is empty; write the recipe's settings in it.")
    try:
        return tomllib.loads(CODE_FENCE.sub("", re.sub("\r\n?", "\n", text)))
    except (ValueError, RecursionError) as error:
        raise BothwaysError(f"{path} is not valid TOML: {first_line(error)}; mend that line.") from None


def underscored(values: Mapping[str, Any]) -> dict[str, Any]:
    """A setting may be spelled as its flag is."""
    return {name.replace("-", "_"): value for name, value in values.items()}


def assignments(written: Iterable[str]) -> dict[str, Any]:
    """NAME=VALUE pairs from a command line. A value is TOML, or else plain text."""
    values = {}
    for assignment in written:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise BothwaysError(f"--set {assignment} has no value; write it as NAME=VALUE.")
        try:
            values[name.strip()] = tomllib.loads(f"value = {text}")["value"]
        except (ValueError, RecursionError):
            values[name.strip()] = text
    return underscored(values)


def _conformed(name: str, value: Any, hint: Any) -> Any:
    if get_origin(hint) in (Union, UnionType) and NoneType in get_args(hint):
        return None if value is None else _conformed(name, value, get_args(hint)[0])
    if get_origin(hint) is tuple:
        several = value if isinstance(value, list | tuple) else [value]
        return tuple(_conformed(name, one, get_args(hint)[0]) for one in several)
    if get_origin(hint) is Literal:
        choices = get_args(hint)
        if value not in choices:
            listed = ", ".join(map(str, choices))
            raise BothwaysError(f"{name} is {value!r}{suggest(str(value), map(str, choices))}; use {listed}.")
        return value
    if hint is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    if hint is float and type(value) is int:
        return float(value)
    if hint is int and isinstance(value, float) and value.is_integer():  # as in tokens = 1e9
        return int(value)
    if hint in KINDS and (
        not isinstance(value, hint)
        or isinstance(value, bool) != (hint is bool)
        or (hint is float and not math.isfinite(value))
    ):
        raise BothwaysError(f"{name} is {value!r}; give {KINDS[hint]}.")
    return value
