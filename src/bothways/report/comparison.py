"""A comparison as terminal tables."""

from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.text import Text

from bothways.report import charts
from bothways.report.summary import (
    HOW_TO_READ,
    change_text,
    cost_texts,
    deviation_text,
    groups_of,
)
from bothways.report.tables import labelled_numbers
from bothways.report.text import figure, visible, without_future

if TYPE_CHECKING:
    from bothways.results import CompareResult


def tables(result: "CompareResult") -> RenderableType:
    """Names go down the side, as a terminal has no room for every metric in one row."""
    parts: list[RenderableType] = []
    for group in groups_of(result):
        parts.append(Text(visible(group.heading), "bold"))
        for metric in (name for name in group.metrics if not name.endswith("_no_future")):
            headings = [
                "mean",
                "±",
                *["no future"] * (without_future(metric) in group.metrics),
                "change",
                "95% interval",
            ]
            table = labelled_numbers(metric, headings)
            for row in (row for row in group.rows if metric in row["metrics"]):
                own, twin = row["metrics"][metric], row["metrics"].get(without_future(metric))
                cells = [figure(own["mean"]), deviation_text(own), *([figure(twin["mean"])] if twin else [])]
                table.add_row(Text(visible(row["name"])), *cells, *map(Text, change_text(metric, own)))
            parts += [table, Text()]
        if decodings := charts.decoding_rows(group.runs_by_name):
            table = labelled_numbers("decoding", [*decodings[0][1]])
            for label, means in decodings:
                table.add_row(Text(visible(label)), *map(figure, means.values()))
            parts += [table, Text()]
        table = labelled_numbers("cost", list(cost_texts(group.rows[0])))
        for row in group.rows:
            table.add_row(Text(visible(row["name"])), *cost_texts(row).values())
        parts += [table, Text()]
    notes = [*result.notes, HOW_TO_READ.format(baseline=result.baseline)]
    return Group(*parts, *(Text(visible(note), "dim") for note in notes))
