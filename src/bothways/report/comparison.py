"""A comparison as terminal tables, and as one HTML page with its plots inside it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from bothways.report import charts, html
from bothways.report.text import duration, figure, visible, without_future

if TYPE_CHECKING:
    from bothways.results import CompareResult

HOW_TO_READ = (
    "Each figure is a mean over seeds, with their standard deviation. A change is against {baseline} on the "
    "same seeds, with a 95% interval; the held-out text is fixed, so the interval does not cover another "
    "choice of it. Where the baseline never trained on the future, a figure with the future is set against "
    "the baseline's without it. A change in a perplexity or a speed is relative; any other is a difference."
)
RELATIVE = re.compile("perplexity|unconditional|future|_per_|passes")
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
        return list(dict.fromkeys(name for row in self.rows for name in row["metrics"]))

    @property
    def runs_by_name(self) -> dict[str, list[dict[str, Any]]]:
        return {row["name"]: [run for run in self.runs if run["name"] == row["name"]] for row in self.rows}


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
            for row in (row for row in group.rows if metric in row["metrics"]):
                own, twin = row["metrics"][metric], row["metrics"].get(without_future(metric))
                cells = [figure(own["mean"]), _deviation(own), *([figure(twin["mean"])] if twin else [])]
                table.add_row(Text(visible(row["name"])), *cells, *map(Text, _change(metric, own)))
            parts += [table, Text()]
        if decodings := charts.decoding_rows(group.runs_by_name):
            table = _table("decoding", [*decodings[0][1]])
            for label, means in decodings:
                table.add_row(Text(visible(label)), *map(figure, means.values()))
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
    words = [result.description, *result.notes, HOW_TO_READ.format(baseline=result.baseline)]
    parts = [
        STYLE,
        f"<h1>{html.escaped(result.title)}</h1>",
        *(f"<p>{html.escaped(text)}</p>" for text in words if text),
    ]
    for group in _groups(result):
        metrics = [
            (row["name"], [_cell(name, row["metrics"].get(name)) for name in group.metrics])
            for row in group.rows
        ]
        costs = [(row["name"], list(_costs(row).values())) for row in group.rows]
        parts += [f"<h2>{html.escaped(group.heading)}</h2>", _html_table(group.metrics, metrics)]
        if decodings := charts.decoding_rows(group.runs_by_name):
            cells = [(label, [*map(figure, means.values())]) for label, means in decodings]
            parts.append(_html_table([*decodings[0][1]], cells))
        if monitored := charts.monitored_rows(group.runs_by_name):
            headings = [*monitored[-1][1]]
            cells = [
                (label, [_spread(seeds.get(name, [])) for name in headings]) for label, seeds in monitored
            ]
            parts.append(_html_table(headings, cells))
        parts.append(_html_table(list(_costs(group.rows[0])), costs))
        pictures = charts.pictures(group.runs_by_name, group.metrics)
        parts += [f'<img alt="{html.escaped(caption)}" src="{address}">' for caption, address in pictures]
    return "\n".join(parts)


def _groups(result: "CompareResult") -> Iterator[_Group]:
    for place in dict.fromkeys((row["corpus"], row["variation"]) for row in result.summary):
        rows, runs = (
            [one for one in several if (one["corpus"], one["variation"]) == place]
            for several in (result.summary, result.runs)
        )
        yield _Group(f"{place[0].rsplit('/', 1)[-1]}: {place[1]}", rows, runs)


def _spread(values: list[float]) -> str:
    deviation = f" <small>± {figure(stdev(values))}</small>" if len(values) > 1 else ""
    return figure(fmean(values)) + deviation if values else ""


def _deviation(metric: dict[str, Any]) -> str:
    return (
        "" if metric["deviation"] is None else f"{metric['deviation']:,.{3 if metric['mean'] < 10 else 2}f}"
    )


def _against_baseline(name: str, metric: dict[str, Any]) -> dict[str, float] | None:
    found: dict[str, float] | None = metric["change"] if RELATIVE.search(name) else metric.get("difference")
    return found


def _change(name: str, metric: dict[str, Any]) -> tuple[str, str]:
    if (change := _against_baseline(name, metric)) is None:
        return "", ""
    form = "+.1%" if RELATIVE.search(name) else "+.3f"
    interval = "" if change["low"] is None else f"[{change['low']:{form}}, {change['high']:{form}}]"
    return f"{change['mean']:{form}}", interval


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


def _cell(name: str, metric: dict[str, Any] | None) -> str:
    if metric is None:
        return ""
    change, (mean, interval) = _against_baseline(name, metric), _change(name, metric)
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
