"""A comparison as one HTML page, with its plots inside it."""

from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any

from bothways.report import charts, html
from bothways.report.summary import (
    HOW_TO_READ,
    against_baseline,
    change_text,
    cost_texts,
    deviation_text,
    groups_of,
)
from bothways.report.text import figure

if TYPE_CHECKING:
    from bothways.results import CompareResult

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
    for group in groups_of(result):
        metrics = [
            (row["name"], [_cell(name, row["metrics"].get(name)) for name in group.metrics])
            for row in group.rows
        ]
        costs = [(row["name"], list(cost_texts(row).values())) for row in group.rows]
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
        parts.append(_html_table(list(cost_texts(group.rows[0])), costs))
        pictures = charts.pictures(group.runs_by_name, group.metrics)
        parts += [f'<img alt="{html.escaped(caption)}" src="{address}">' for caption, address in pictures]
    return "\n".join(parts)


def _spread(values: list[float]) -> str:
    deviation = f" <small>± {figure(stdev(values))}</small>" if len(values) > 1 else ""
    return figure(fmean(values)) + deviation if values else ""


def _cell(name: str, metric: dict[str, Any] | None) -> str:
    if metric is None:
        return ""
    change, (mean, interval) = against_baseline(name, metric), change_text(name, metric)
    is_clear = change is not None and change["low"] is not None and change["low"] * change["high"] > 0
    spread = f" <small>± {deviation_text(metric)}</small>" if metric["deviation"] is not None else ""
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
