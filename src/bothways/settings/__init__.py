"""Every command's settings. They check themselves, so a mistake shows before a model loads."""

from bothways.settings.decoding import (
    DEFAULT_EFFORT,
    DEFAULT_FILLS,
    DEFAULT_MODEL,
    FillOptions,
    FillSettings,
    Punctuation,
    ScoreOptions,
    ScoreSettings,
)

__all__ = [
    "DEFAULT_EFFORT",
    "DEFAULT_FILLS",
    "DEFAULT_MODEL",
    "FillOptions",
    "FillSettings",
    "Punctuation",
    "ScoreOptions",
    "ScoreSettings",
]
