"""Showing the edits of `correct`: in a terminal, and as a unified diff."""

import difflib
import io
from collections.abc import Iterator, Sequence
from typing import Any

from rich.text import Text

from bothways.report.text import visible


def pieces(text: str, edits: Sequence[Any]) -> list[tuple[str, Any]]:
    """Each unchanged stretch, with the edit after it or None."""
    starts, ends = [0, *(edit.end for edit in edits)], [*(edit.start for edit in edits), len(text)]
    return [(text[start:end], edit) for start, end, edit in zip(starts, ends, [*edits, None], strict=True)]


def marked(text: str, edits: Sequence[Any]) -> Text:
    """The marks are characters, so that they survive a pipe."""
    shown = Text()
    for plain, edit in pieces(text, edits):
        shown.append(visible(plain.replace("\r\n", "\n"), keep="\t\n"))
        if edit is not None:
            now = edit.now.rstrip()
            shown.append(f"[{visible(edit.was.rstrip())} → ", "red").append(visible(now), "bold green")
            shown.append(f" {edit.probability:.0%}]", "dim").append("\n" if now != edit.now else "")
    shown.rstrip()
    return shown.append(f"\n\n{len(edits):,} edit{'' if len(edits) == 1 else 's'}", "dim")


def unified_diff(before: str, after: str, name: str) -> Iterator[str]:
    """As `patch` reads it, for which only a line feed ends a line."""
    old, new = (io.StringIO(text, newline="\n").readlines() for text in (before, after))
    for line in difflib.unified_diff(old, new, name, name):
        yield line if line.endswith("\n") else line + "\n\\ No newline at end of file\n"
