"""Plots, drawn without pyplot so that they touch neither a display nor the user's own figures."""

import base64
import io
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from bothways.report.text import visible

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555", "#B8A800"]
DPI = 130

Line = tuple[Sequence[float], Sequence[float]]


def loss_figure(entries: list[dict[str, Any]]) -> Figure:
    watched = [entry for entry in entries if "monitored" in entry]
    names = list(watched[-1]["monitored"]) if watched else []
    columns = min(3, 1 + len(names))
    figure, [axes, *others] = _figure(1 + len(names), 2.4 + 4 * columns, 3.6 * (1 + len(names) // 3), columns)
    for other, metric in zip(others, names, strict=True):
        having = [entry for entry in watched if metric in entry["monitored"]]
        other.plot(
            [e["step"] for e in having], [e["monitored"][metric] for e in having], "o-", color=COLOURS[0]
        )
        other.set(xlabel="step", ylabel=plain(metric))
    for (name, label), colour in zip(
        {"loss": "training", "validation_loss": "validation"}.items(), COLOURS, strict=False
    ):
        points = [(entry["step"], entry[name]) for entry in entries if name in entry]
        if points:
            marker = "o" if len(points) < 30 else ""
            axes.plot(*zip(*points, strict=True), label=label, color=colour, marker=marker, markersize=4)
    axes.set(xlabel="step", ylabel="loss, in nats a token")
    axes.legend(frameon=False)
    return figure


@dataclass(frozen=True)
class Panel:
    """A colour for each name, and a line for each of its seeds."""

    lines: Mapping[str, Sequence[Line]]
    x_label: str
    y_label: str
    log_x: bool = False
    log_y: bool = False
    joined: bool = True


def curves(panels: Sequence[Panel], columns: int = 3) -> Figure:
    names = list(dict.fromkeys(name for panel in panels for name in panel.lines))
    columns = min(columns, len(panels))
    figure, grid = _figure(len(panels), 2.2 + 3.8 * columns, 3.4 * -(-len(panels) // columns), columns)
    handles = {}
    for axes, panel in zip(grid, panels, strict=True):
        for name, seeds in panel.lines.items():
            for xs, ys in seeds:
                style: dict[str, Any] = {
                    "linewidth": 1.1 * panel.joined,
                    "marker": "o",
                    "markersize": 4 if len(xs) < 20 else 1.5,
                }
                [handles[name]] = axes.plot(xs, ys, color=_colour(names.index(name)), **style)
        axes.set(xlabel=plain(panel.x_label), ylabel=plain(panel.y_label))
        axes.set(xscale="log" if panel.log_x else "linear", yscale="log" if panel.log_y else "linear")
        for axis in [axes.xaxis] if panel.log_x else []:
            axis.set_major_locator(LogLocator(base=2))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_locator(NullLocator())
    figure.legend(handles.values(), map(plain, handles), frameon=False, loc="outside right upper")
    return figure


def dots(
    panels: Mapping[str, Mapping[str, Sequence[float]]],
    columns: int = 4,
    bounds: Collection[tuple[str, str]] = (),
) -> Figure:
    """A panel for each metric and a row for each name, with a dot for each seed."""
    names = list(dict.fromkeys(name for values in panels.values() for name in values))
    columns = min(columns, len(panels))
    rows = -(-len(panels) // columns)
    figure, grid = _figure(len(panels), 1.4 + 2.2 * columns, rows * (0.8 + 0.25 * len(names)), columns)
    for place, (axes, (title, values)) in enumerate(zip(grid, panels.items(), strict=True)):
        for row, name in enumerate(names):
            seeds = values.get(name, [])
            axes.scatter(
                seeds,
                [row] * len(seeds),
                color=_colour(row),
                marker="<" if (title, name) in bounds else "o",
                s=20,
                alpha=0.7,
                linewidths=0,
            )
        labels = [plain(name) if place % columns == 0 else "" for name in names]
        axes.set_yticks(range(len(names)), labels)
        axes.set_ylim(len(names) - 0.5, -0.5)
        axes.set_title(plain(title), fontsize=10)
    return figure


def _figure(count: int, width: float, height: float, columns: int = 1) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(width, height), dpi=DPI, layout="constrained")
    grid = [figure.add_subplot(-(-count // columns), columns, place + 1) for place in range(count)]
    for axes in grid:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.tick_params(labelsize=9)
    return figure, grid


def _colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def plain(label: str) -> str:
    """matplotlib reads text between dollar signs as mathematics."""
    return visible(label).replace("$", r"\$")


def data_url(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
