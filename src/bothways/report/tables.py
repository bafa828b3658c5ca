"""The one style of terminal table."""

from rich.table import Column, Table
from rich.text import Text


def table_of(*columns: Column) -> Table:
    return Table(
        *columns, box=None, pad_edge=False, header_style="dim", caption_justify="left", caption_style="dim"
    )


def number(heading: str | Text) -> Column:
    return Column(heading, justify="right", no_wrap=True)


def labelled_numbers(title: str, headings: list[str]) -> Table:
    return table_of(Column(title, min_width=16, overflow="fold"), *map(number, headings))
