"""A continuation in the terminal while it is being unmasked."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.text import Text

from bothways.report.text import visible

MASKED = "░"
SHOWN_PROMPT = 200


def frame(prompt: str, text: str, later: list[str | None]) -> Text:
    pieces = ((MASKED, "dim") if piece is None else (visible(piece, "\n"), "cyan") for piece in later)
    return Text.assemble((visible(prompt[-SHOWN_PROMPT:], "\n"), "dim"), visible(text, "\n"), *pieces)


@contextmanager
def unmasking(prompt: str) -> Iterator[Callable[[str, list[str | None]], None]]:
    """The view goes when the text is finished, and the result is printed in its place."""
    console = Console(stderr=True)

    def show(text: str, later: list[str | None]) -> None:
        lines = frame(prompt, text, later).wrap(console, console.width)
        live.update(Text("\n").join(lines[-max(1, console.height - 2) :]))

    with Live(console=console, transient=True, redirect_stdout=False, refresh_per_second=15) as live:
        yield show
