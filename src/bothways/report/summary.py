"""A comparison's figures as text, for its tables and its page alike."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bothways.report.text import duration

if TYPE_CHECKING:
    from bothways.results import CompareResult

HOW_TO_READ = (
    "Each figure is a mean over seeds, with their standard deviation. A change is against {baseline} on the "
    "same seeds, with a 95% interval; the held-out text is fixed, so the interval does not cover another "
    "choice of it. Where the baseline never trained on the future, a figure with the future is set against "
    "the baseline's without it. A change in a perplexity or a speed is relative; any other is a difference."
)
RELATIVE = re.compile("perplexity|unconditional|future|_per_|passes")


@dataclass(frozen=True)
class RunGroup:
    heading: str
    rows: list[dict[str, Any]]
    runs: list[dict[str, Any]]

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row["metrics"]))

    @property
    def runs_by_name(self) -> dict[str, list[dict[str, Any]]]:
        return {row["name"]: [run for run in self.runs if run["name"] == row["name"]] for row in self.rows}


def groups_of(result: "CompareResult") -> Iterator[RunGroup]:
    for place in dict.fromkeys((row["corpus"], row["variation"]) for row in result.summary):
        rows, runs = (
            [one for one in several if (one["corpus"], one["variation"]) == place]
            for several in (result.summary, result.runs)
        )
        yield RunGroup(f"{place[0].rsplit('/', 1)[-1]}: {place[1]}", rows, runs)


def deviation_text(metric: dict[str, Any]) -> str:
    return (
        "" if metric["deviation"] is None else f"{metric['deviation']:,.{3 if metric['mean'] < 10 else 2}f}"
    )


def against_baseline(name: str, metric: dict[str, Any]) -> dict[str, float] | None:
    found: dict[str, float] | None = metric["change"] if RELATIVE.search(name) else metric.get("difference")
    return found


def change_text(name: str, metric: dict[str, Any]) -> tuple[str, str]:
    if (change := against_baseline(name, metric)) is None:
        return "", ""
    form = "+.1%" if RELATIVE.search(name) else "+.3f"
    interval = "" if change["low"] is None else f"[{change['low']:{form}}, {change['high']:{form}}]"
    return f"{change['mean']:{form}}", interval


def cost_texts(row: dict[str, Any]) -> dict[str, str]:
    is_trained = row["tokens"] is not None
    return {
        "seeds": str(row["seeds"]),
        "tokens": f"{row['tokens']:,.0f}" if is_trained else "",
        "time": duration(row["seconds"]) if is_trained else "",
        "tokens a second": f"{row['tokens_per_second']:,.0f}" if is_trained else "",
        "peak memory": f"{row['peak_memory'] / 1e9:.2f} GB" if is_trained else "",
    }
