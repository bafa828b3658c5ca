"""Results as coloured tables."""

from typing import TYPE_CHECKING, Any

from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from bothways.report.tables import Cell, LongTable, number, table_of
from bothways.report.text import duration, figure, stretches, visible, without_future

if TYPE_CHECKING:
    from bothways.results import (
        AnnotateResult,
        EvalResult,
        FillResult,
        GenerateResult,
        ScoreResult,
        TrainResult,
    )

SHOWN_CONTEXT = 40
HEAT = {2: "green", 6: "yellow", 12: "dark_orange"}  # up to this many bits; red beyond


def fill_table(result: "FillResult") -> RenderableType:
    table = table_of(number("probability"), number("logprob"), Column("text", overflow="fold"))
    for fill in result.fills:
        pieces = stretches(fill.text, fill.offsets, SHOWN_CONTEXT)
        text = Text.assemble(*((visible(piece), "bold cyan" if is_fill else "") for piece, is_fill in pieces))
        table.add_row(f"{fill.probability:.1%}", f"{fill.logprob:.2f}", text)
    if result.given_length:
        _caption(table, "logprob is of the fills, given their lengths")
    return table


def score_table(result: "ScoreResult") -> RenderableType:
    two_sided = result.both_kind is not None

    def row(label: Cell, scored: Any) -> list[Cell]:
        bits = [_heat(scored.left), *([_heat(scored.both)] if two_sided else [])]
        place = [(str(scored.start), ""), (str(scored.end), "")]
        return [label, *place, *bits, (f"{scored.entropy:.2f}", ""), (str(scored.rank), "")]

    rows = [row((visible(word.word), ""), word) for word in result.words]
    rows += [row((f"[[{visible(span.text)}]]", "bold cyan"), span) for span in result.spans]
    kind = {
        None: "",
        "estimate": "; both is an estimate",
        "given_length": "; both is given the length",
        "bound": "; both is a bound",
    }
    headings = ["word", "start", "end", "left", *["both"] * two_sided, "entropy", "rank"]
    return LongTable(headings, rows, f"bits{kind[result.both_kind]}; logprob {result.logprob:.2f}")


def continuation(result: "GenerateResult") -> RenderableType:
    facts = f"{result.tokens:,} tokens in {result.passes:,} passes"
    return Group(
        Text(visible(result.text, keep="\t\n")),
        Text(facts + "; the cache was approximate" * result.approximate, "dim"),
    )


def eval_table(result: "EvalResult") -> RenderableType:
    is_accuracy = any(name.startswith("left_") for name in result.metrics)
    return _accuracy_table(result) if is_accuracy else _text_table(result)


def _text_table(result: "EvalResult") -> RenderableType:
    metrics = result.metrics
    twins = {name: twin for name in metrics if (twin := without_future(name)) in metrics}
    headings = ["future", "no future", "change"] if twins else [""]
    table = table_of(Column(result.task), *map(number, headings))
    for name, value in metrics.items():
        if name in twins:
            other = metrics[twins[name]]
            table.add_row(
                name.removesuffix("_future"), figure(value), figure(other), f"{value / other - 1:+.1%}"
            )
        elif name not in twins.values():
            error = f" ± {figure(result.standard_errors[name])}" if name in result.standard_errors else ""
            table.add_row(name, *[""] * bool(twins), "≤ " * result.bound + figure(value) + error)
    unit = f"windows of up to {length:,} tokens" if (length := result.settings.get("length")) else "examples"
    _caption(table, f"{result.examples:,} {unit}" + "; a bound, ± one standard error" * result.bound)
    return table


def _accuracy_table(result: "EvalResult") -> RenderableType:
    table = table_of(Column(result.task), number("both sides"), number("left only"))

    def cell(name: str) -> str:
        share = result.metrics[name]
        return f"{share:.1%} ± {100 * (share * (1 - share) / result.examples) ** 0.5:.1f}"

    for name in result.metrics:
        if not name.startswith("left_"):
            table.add_row(name, cell(name), cell(f"left_{name}"))
    table.caption = f"{result.examples:,} examples; ± one standard error"
    return table


def train_table(result: "TrainResult") -> RenderableType:
    losses = {"loss": result.loss, "validation loss": result.validation_loss}
    rows = {
        "steps": f"{result.steps:,} in {duration(result.seconds)}",
        "tokens": f"{result.tokens:,}, or {result.epochs:,.2f} times the data",
        "speed": f"{result.tokens_per_second:,.0f} tokens a second, in {result.peak_memory / 1e9:.1f} GB",
        **{name: f"{loss:.3f}" for name, loss in losses.items() if loss is not None},
        **{reason.lower(): f"{count:,}" for reason, count in result.not_used_whole.items()},
    }
    table = table_of(Column(Text(visible(result.method))), Column(Text(visible(result.run)), overflow="fold"))
    for row in rows.items():
        table.add_row(*row)
    return table


def annotate_table(result: "AnnotateResult") -> RenderableType:
    rows = {"graphs": f"{result.graphs:,} for {result.rows:,} rows"}
    counts = {"repaired": result.repaired, "rejected": result.rejected, "failed": len(result.failed)}
    rows |= {name: f"{count:,}" for name, count in (counts | {"reused": result.reused}).items() if count}
    if result.input_tokens:
        cost = "" if result.cost is None else f", costing {result.cost:,.4f}"
        rows["tokens"] = f"{result.input_tokens:,} in and {result.output_tokens:,} out{cost}"
    if result.agreement is not None:
        rows["edges"] = (
            "precision {precision:.1%} of {edges:,}, recall {recall:.1%} of {rule_edges:,}".format(
                **result.agreement
            )
        )
    table = table_of(
        Column(Text(visible(result.labelled_by))), Column(Text(visible(result.output)), overflow="fold")
    )
    for row in rows.items():
        table.add_row(*row)
    return table


def as_text(table: RenderableType) -> str:
    console = Console(width=120, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        console.print(table)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def _caption(table: Table, text: str) -> None:
    """A caption wraps at its table's width, which may be a word or two."""
    table.caption, table.min_width = text, len(text)


def _heat(bits: float) -> Cell:
    return f"{bits:.2f}", next((colour for most, colour in HEAT.items() if bits <= most), "red")
