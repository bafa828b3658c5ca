"""The one style of terminal table."""

from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.table import Column, Table
from rich.text import Text

GAP = "  "
Cell = tuple[str, str]  # its text and its style


def table_of(*columns: Column) -> Table:
    return Table(
        *columns, box=None, pad_edge=False, header_style="dim", caption_justify="left", caption_style="dim"
    )


def number(heading: str | Text) -> Column:
    return Column(heading, justify="right", no_wrap=True)


def labelled_numbers(title: str, headings: list[str]) -> Table:
    return table_of(Column(title, min_width=16, overflow="fold"), *map(number, headings))


@dataclass
class LongTable:
    """A label and numbers in each row. rich's layout costs more than scoring, so is kept for folding."""

    headings: list[str]
    rows: list[list[Cell]]
    caption: str

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        lines = [[(heading, "dim") for heading in self.headings], *self.rows]
        widths = [max(cell_len(text) for text, _ in column) for column in zip(*lines, strict=True)]
        if sum(widths) + len(GAP) * (len(widths) - 1) > options.max_width:
            yield self._folded()
        else:
            styles = {style: console.get_style(style or "none") for line in lines for _, style in line}
            for (label, style), *numbers in lines:
                yield Segment(label + " " * (widths[0] - cell_len(label)), styles[style])
                for (text, style), width in zip(numbers, widths[1:], strict=True):
                    yield Segment(GAP + text.rjust(width), styles[style])
                yield Segment.line()
        yield Text(self.caption, "dim")

    def _folded(self) -> Table:
        table = table_of(Column(self.headings[0], overflow="fold"), *map(number, self.headings[1:]))
        for row in self.rows:
            table.add_row(*(Text(*cell) for cell in row))
        return table
