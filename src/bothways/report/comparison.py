"""A comparison as terminal tables, and as one HTML page with its plots inside it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from bothways.report import html
from bothways.report.text import duration, figure, visible, without_future

if TYPE_CHECKING:
    from bothways.results import CompareResult

HOW_TO_READ = (
    "Each figure is a mean over seeds, with their standard deviation. A change is against {baseline} on the "
    "same seeds, with a 95% interval; the held-out text is fixed, so the interval does not cover another "
    "choice of it. Where the baseline never trained on the future, a figure with the future is set against "
    "the baseline's without it. Lower is better, except for MAUVE."
)
STYLE = """<style>
.bothways h2 { margin: 1.6em 0 0; font-size: 1.2em; overflow-wrap: anywhere }
.bothways p { line-height: 1.5 }
.bothways img { max-width: 100%; background: white; border-radius: 4px; margin-top: 1em }
.bothways .wide { overflow-x: auto; white-space: nowrap; font-size: 15px }
.bothways .wide td { line-height: 1.3; padding: .35em 0 .35em .9em; border-top: 1px solid #8884 }
.bothways .wide th { padding: .2em 0 .2em 1em }
.bothways .wide small { font-size: 12px }
.bothways .wide .clear { opacity: 1; font-weight: 600 }
</style>"""


@dataclass(frozen=True)
class _Group:
    heading: str
    rows: list[dict[str, Any]]
    runs: list[dict[str, Any]]

    @property
    def metrics(self) -> list[str]:
        return list(self.rows[0]["metrics"])


def tables(result: "CompareResult") -> RenderableType:
    """Names go down the side, as a terminal has no room for every metric in one row."""
    parts: list[RenderableType] = []
    for group in _groups(result):
        parts.append(Text(visible(group.heading), "bold"))
        for metric in (name for name in group.metrics if not name.endswith("_no_future")):
            headings = [
                "mean",
                "±",
                *["no future"] * (without_future(metric) in group.metrics),
                "change",
                "95% interval",
            ]
            table = _table(metric, headings)
            for row in group.rows:
                own, twin = row["metrics"][metric], row["metrics"].get(without_future(metric))
                cells = [figure(own["mean"]), _deviation(own), *([figure(twin["mean"])] if twin else [])]
                table.add_row(Text(visible(row["name"])), *cells, *map(Text, _change(own)))
            parts += [table, Text()]
        table = _table("cost", list(_costs(group.rows[0])))
        for row in group.rows:
            table.add_row(Text(visible(row["name"])), *_costs(row).values())
        parts += [table, Text()]
    notes = [*result.notes, HOW_TO_READ.format(baseline=result.baseline)]
    return Group(*parts, *(Text(visible(note), "dim") for note in notes))


def page(result: "CompareResult") -> str:
    start = html.PAGE_START.replace("max-width: 60em", "max-width: 76em")
    return start + html.section(body(result)) + html.PAGE_END


def body(result: "CompareResult") -> str:
    from bothways.report import plots

    words = [result.description, *result.notes, HOW_TO_READ.format(baseline=result.baseline)]
    parts = [
        STYLE,
        f"<h1>{html.escaped(result.title)}</h1>",
        *(f"<p>{html.escaped(text)}</p>" for text in words if text),
    ]
    for group in _groups(result):
        by_name = {
            row["name"]: [run for run in group.runs if run["name"] == row["name"]] for row in group.rows
        }
        metrics = [
            (row["name"], [_cell(row["metrics"][name]) for name in group.metrics]) for row in group.rows
        ]
        costs = [(row["name"], list(_costs(row).values())) for row in group.rows]
        panels = {
            metric: {name: [run["metrics"][metric] for run in runs] for name, runs in by_name.items()}
            for metric in group.metrics
        }
        lines = {
            name: [([x for x, _ in run["curve"]], [y for _, y in run["curve"]]) for run in runs]
            for name, runs in by_name.items()
            if runs[0]["curve"]
        }
        parts += [
            f"<h2>{html.escaped(group.heading)}</h2>",
            _html_table(group.metrics, metrics),
            f'<img alt="Each metric by method, a dot for each seed" src="{plots.dots(panels)}">',
            _html_table(list(_costs(group.rows[0])), costs),
        ]
        if lines:
            address = plots.curves(lines, "tokens of text", "training loss (each method's own)")
            parts.append(f'<img alt="Training loss against tokens" src="{address}">')
    return "\n".join(parts)


def _groups(result: "CompareResult") -> Iterator[_Group]:
    for place in dict.fromkeys((row["corpus"], row["variation"]) for row in result.summary):
        rows, runs = (
            [one for one in several if (one["corpus"], one["variation"]) == place]
            for several in (result.summary, result.runs)
        )
        yield _Group(f"{place[0].rsplit('/', 1)[-1]}: {place[1]}", rows, runs)


def _deviation(metric: dict[str, Any]) -> str:
    return (
        "" if metric["deviation"] is None else f"{metric['deviation']:,.{3 if metric['mean'] < 10 else 2}f}"
    )


def _change(metric: dict[str, Any]) -> tuple[str, str]:
    if (change := metric["change"]) is None:
        return "", ""
    return f"{change['mean']:+.1%}", "" if change[
        "low"
    ] is None else f"[{change['low']:+.1%}, {change['high']:+.1%}]"


def _costs(row: dict[str, Any]) -> dict[str, str]:
    is_trained = row["tokens"] is not None
    return {
        "seeds": str(row["seeds"]),
        "tokens": f"{row['tokens']:,.0f}" if is_trained else "",
        "time": duration(row["seconds"]) if is_trained else "",
        "tokens a second": f"{row['tokens_per_second']:,.0f}" if is_trained else "",
        "peak memory": f"{row['peak_memory'] / 1e9:.2f} GB" if is_trained else "",
    }


def _table(title: str, headings: list[str]) -> Table:
    numbers = (Column(heading, justify="right", no_wrap=True) for heading in headings)
    return Table(
        Column(title, min_width=16, overflow="fold"), *numbers, box=None, pad_edge=False, header_style="dim"
    )


def _cell(metric: dict[str, Any]) -> str:
    change, (mean, interval) = metric["change"], _change(metric)
    is_clear = change is not None and change["low"] is not None and change["low"] * change["high"] > 0
    spread = f" <small>± {_deviation(metric)}</small>" if metric["deviation"] is not None else ""
    emphasis = ' class="clear"' if is_clear else ""
    return f"{figure(metric['mean'])}{spread}" + (
        f"<br><small{emphasis}>{mean}</small><br><small>{interval}</small>" if mean else ""
    )


def _html_table(headings: list[str], rows: list[tuple[str, list[str]]]) -> str:
    head = "".join(f'<th class="number">{html.escaped(heading)}</th>' for heading in headings)
    lines = (
        f"<tr><td>{html.escaped(name)}</td>"
        + "".join(f'<td class="number">{cell}</td>' for cell in cells)
        + "</tr>"
        for name, cells in rows
    )
    return f'<div class="wide"><table><tr><th></th>{head}</tr>{"".join(lines)}</table></div>'
