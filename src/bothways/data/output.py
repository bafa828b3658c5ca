"""An output file that is written as results come, and never costs the user an earlier one."""

import gzip
from itertools import count
from pathlib import Path
from typing import TextIO

from bothways.errors import BothwaysError


class OutputFile:
    """A new file is written in place. An existing one stays untouched until the run is over."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()  # through a link, so that the link survives
        if self.path.exists() and not self.path.is_file():
            raise BothwaysError(
                f"{path} is not a plain file; name one for --output, or redirect standard output."
            )
        self._working = _unused(self.path, "partial") if self.path.exists() else self.path
        opener = gzip.open if path.suffix.lower() == ".gz" else open
        try:
            self.stream: TextIO = opener(
                self._working, "xt", encoding="utf-8", errors="backslashreplace", newline=""
            )
        except OSError as error:
            raise BothwaysError(f"Cannot write {path}: {error.strerror}; check its folder.") from None

    def finish(self, *, finished: bool, results: int, failures: int) -> str | None:
        """Close the file and put it in its place. Returns anything that the user should be told."""
        try:
            self.stream.close()
        except OSError:
            finished = False
        replaces = self._working != self.path
        if not results and (replaces or not finished):
            self._working.unlink(missing_ok=True)
            return f"{self.path} is unchanged." if replaces and finished else None
        if not finished:
            return f"The {results:,} finished results are in {self._working}."
        if not replaces:
            return None
        self._working.chmod(self.path.stat().st_mode)
        kept = self.path.rename(_unused(self.path, "previous")) if failures else None
        self._working.replace(self.path)
        return None if kept is None else f"The earlier output is kept as {kept}."


def _unused(path: Path, label: str) -> Path:
    """results.csv -> results.partial.csv, so that it still opens in the right program."""
    extension = "".join(path.suffixes[-2 if path.suffix.lower() == ".gz" else -1 :])
    names = (f"{path.name.removesuffix(extension)}.{label}{number or ''}{extension}" for number in count())
    return next(path.with_name(name) for name in names if not path.with_name(name).exists())
