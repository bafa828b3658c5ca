"""Results as coloured tables."""

from typing import TYPE_CHECKING, Any

from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from bothways.report.text import stretches, visible

if TYPE_CHECKING:
    from bothways.results import EvalResult, FillResult, ScoreResult

SHOWN_CONTEXT = 40
HEAT = {2: "green", 6: "yellow", 12: "dark_orange"}  # up to this many bits; red beyond


def fill_table(result: "FillResult") -> RenderableType:
    table = _table(_number("probability"), _number("logprob"), Column("text", overflow="fold"))
    for fill in result.fills:
        pieces = stretches(fill.text, fill.offsets, SHOWN_CONTEXT)
        text = Text.assemble(*((visible(piece), "bold cyan" if is_fill else "") for piece, is_fill in pieces))
        table.add_row(f"{fill.probability:.1%}", f"{fill.logprob:.2f}", text)
    return table


def score_table(result: "ScoreResult") -> RenderableType:
    two_sided = result.both_kind is not None
    numbers = ["start", "end", "left", *["both"] * two_sided, "entropy", "rank"]
    table = _table(Column("word", overflow="fold"), *map(_number, numbers))

    def add(label: Text, scored: Any) -> None:
        bits = [_heat(scored.left), *([_heat(scored.both)] if two_sided else [])]
        table.add_row(
            label, str(scored.start), str(scored.end), *bits, f"{scored.entropy:.2f}", str(scored.rank)
        )

    for word in result.words:
        add(Text(visible(word.word)), word)
    for span in result.spans:
        add(Text(f"[[{visible(span.text)}]]", "bold cyan"), span)
    kind = {
        None: "",
        "estimate": "; both is an estimate",
        "given_length": "; both is given the length",
        "bound": "; both is a bound",
    }
    table.caption = f"bits{kind[result.both_kind]}; logprob {result.logprob:.2f}"
    return table


def eval_table(result: "EvalResult") -> RenderableType:
    table = _table(Column(result.task), _number("both sides"), _number("left only"))

    def cell(name: str) -> str:
        share = result.metrics[name]
        return f"{share:.1%} ± {100 * (share * (1 - share) / result.examples) ** 0.5:.1f}"

    for name in result.metrics:
        if not name.startswith("left_"):
            table.add_row(name, cell(name), cell(f"left_{name}"))
    table.caption = f"{result.examples:,} examples; ± one standard error"
    return table


def as_text(table: RenderableType) -> str:
    console = Console(width=120, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        console.print(table)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def _table(*columns: Column) -> Table:
    return Table(
        *columns, box=None, pad_edge=False, header_style="dim", caption_justify="left", caption_style="dim"
    )


def _number(name: str) -> Column:
    return Column(name, justify="right", no_wrap=True)


def _heat(bits: float) -> Text:
    return Text(f"{bits:.2f}", next((colour for most, colour in HEAT.items() if bits <= most), "red"))
