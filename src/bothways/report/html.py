"""Results as HTML: a heat map for scores and a table for fills. No scripts, and nothing to fetch."""

from html import escape
from typing import TYPE_CHECKING, Any

from bothways.report.text import stretches, visible

if TYPE_CHECKING:
    from bothways.results import FillResult, ScoreResult, Span, Word

HOTTEST_BITS = 16
SHOWN_CONTEXT = 200
STYLE = """<style>
.bothways { font: 16px/1.9 system-ui, sans-serif; margin: 0 0 1.6em }
.bothways table { border-collapse: collapse }
.bothways td, .bothways th { padding: .1em 1em .1em 0; text-align: left; vertical-align: baseline }
.bothways th, .bothways small { font-size: 13px; font-weight: normal; opacity: .7 }
.bothways th { white-space: nowrap }
.bothways .text { white-space: pre-wrap; overflow-wrap: anywhere }
.bothways .number { text-align: right; font-variant-numeric: tabular-nums }
.bothways .word { padding: .15em 0; border-radius: 3px }
.bothways .marked { text-decoration: underline 2px; text-underline-offset: 5px }
.bothways mark { background: rgb(0 150 200 / .25); color: inherit; border-radius: 3px }
.bothways .error { color: #d33 }
</style>"""
PAGE_START = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>bothways</title>
{STYLE}
<body style="max-width: 60em; margin: 2em auto; padding: 0 1em">
"""
PAGE_END = "</body>\n</html>\n"


def section(body: str, fields: dict[str, Any] | None = None) -> str:
    heading = " · ".join(f"{escaped(name)}: {escaped(str(value))}" for name, value in (fields or {}).items())
    return f'<div class="bothways">{f"<small>{heading}</small>" if heading else ""}{body}</div>\n'


def legend() -> str:
    steps = " ".join(
        f'<span class="word" style="{_heat(bits)}">&ensp;{bits}&ensp;</span>' for bits in (0, 2, 4, 8, 12, 16)
    )
    return section(f"Surprisal in bits: {steps} <small>Point at a word for its figures.</small>")


def fill_table(result: "FillResult") -> str:
    rows = []
    for fill in result.fills:
        pieces = stretches(fill.text, fill.offsets, SHOWN_CONTEXT)
        text = "".join(
            f"<mark>{escaped(piece)}</mark>" if is_fill else escaped(piece) for piece, is_fill in pieces
        )
        figures = _numbers(f"{fill.probability:.1%}", f"{fill.logprob:.2f}")
        rows.append(f'<tr>{figures}<td class="text">{text}</td></tr>')
    return f"<table><tr><th>probability</th><th>logprob</th><th>text</th></tr>{''.join(rows)}</table>"


def heat_map(result: "ScoreResult") -> str:
    sides = {"left": "left only"} | ({"both": f"both sides ({result.both_kind})"} if result.both_kind else {})
    rows = "".join(
        f'<tr><th>{label}</th><td class="text">{_heated(result, side)}</td></tr>'
        for side, label in sides.items()
    )
    spans = "".join(
        f'<tr><th>span</th><td class="text">{escaped(span.text)} <small>{_figures(span)}</small></td></tr>'
        for span in result.spans
    )
    return f"<table>{rows}{spans}</table>"


def preformatted(text: str) -> str:
    return f"<pre>{escaped(text)}</pre>"


def failure(text: str, message: str) -> str:
    shown = text[: 3 * SHOWN_CONTEXT]
    return f'<div class="text">{escaped(shown)}</div><div class="error">{escaped(message)}</div>'


def _heated(result: "ScoreResult", side: str) -> str:
    marked = {at for span in result.spans for at in range(span.start, span.end)}
    scored: list[Word | Span] = [*(result.words or result.spans)]
    parts, at = [], 0
    for word in scored:
        classes = "word marked" if marked.intersection(range(word.start, word.end)) else "word"
        attributes = f'class="{classes}" style="{_heat(getattr(word, side))}" title="{_figures(word)}"'
        between, inside = result.text[at : word.start], result.text[word.start : word.end]
        parts.append(f"{escaped(between)}<span {attributes}>{escaped(inside)}</span>")
        at = word.end
    return "".join(parts) + escaped(result.text[at:])


def _figures(word: "Word | Span") -> str:
    both = "" if word.both is None else f", both {word.both:.2f}"
    return f"left {word.left:.2f}{both}, entropy {word.entropy:.2f}, rank {word.rank}"


def _heat(bits: float) -> str:
    return f"background: rgb(255 95 30 / {0.8 * min(bits / HOTTEST_BITS, 1):.2f})"


def _numbers(*cells: str) -> str:
    return "".join(f'<td class="number">{cell}</td>' for cell in cells)


def escaped(text: str) -> str:
    return escape(visible(text, keep="\t\n\r"))
