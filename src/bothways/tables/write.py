"""Writing each record as it comes, with the row's other fields beside it."""

import csv
import io
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from rich.console import Console
from rich.text import Text

from bothways.errors import BothwaysError
from bothways.report import html
from bothways.report.display import unified_diff
from bothways.report.text import inert, json_line, visible
from bothways.results import CorrectResult, GenerateResult
from bothways.tables.read import Table
from bothways.tables.requests import Line, Record, ScoreTable, TableTask, renamed

if TYPE_CHECKING:
    from pandas import DataFrame

OUTPUT_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".html", ".htm"), "html"),
    **{f".{kind}": kind for kind in ("csv", "tsv", "xlsx", "parquet")},
}
DOCUMENT_FORMATS = {".txt": "text", ".md": "text", ".diff": "diff", ".patch": "diff"}  # of one corrected text
DELIMITERS = {"csv": ",", "tsv": "\t"}
SHEET_ROWS, CELL_CHARACTERS = 1_048_576, 32_767  # Excel's limits
# What XML cannot hold or would change, and the start of any text that looks like the escape for it.
ESCAPED_IN_CELLS = re.compile("[\0-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
PLAIN_NUMBER = re.compile(r"(?=.{1,15}$)(?:0|-?[1-9]\d*|-?(?:0|[1-9]\d*)\.\d*[1-9])", re.ASCII)
PARQUET_LINES_AT_ONCE = 65_536


class Writer(ABC):
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    @abstractmethod
    def write(self, record: Record) -> None: ...

    def close(self) -> None:
        self.stream.flush()


class JsonWriter(Writer):
    def write(self, record: Record) -> None:
        if isinstance(record.outcome, BothwaysError):
            failure = {"input": record.input, "row": record.row.number, "error": str(record.outcome)}
        else:
            failure = record.outcome.to_dict()
        failure |= record.column_field
        # A result must never look like a failure, so "error" is ours even where it is absent.
        self.stream.write(json_line(failure | renamed(record.row.fields, {*failure, "error"})))


class CsvWriter(Writer):
    """Long format: a line for each fill, or for each word and span."""

    def __init__(
        self, stream: TextIO, task: TableTask, delimiter: str, is_ragged: bool, header: list[str]
    ) -> None:
        """Ragged rows (JSONL) may bring new fields after the header is out; those share a last column.

        `header` is empty, unless an earlier run has written it.
        """
        super().__init__(stream)
        self._csv, self._task, self._is_shown = csv.writer(stream, delimiter=delimiter), task, stream.isatty()
        self._headings, self._header = [*task.headings, *(["other_fields"] if is_ragged else [])], header
        self._held: list[Record] = []  # unreadable rows at the top, which do not show the columns

    def write(self, record: Record) -> None:
        self._held.append(record)
        if self._header or record.row.fields or not isinstance(record.outcome, BothwaysError):
            self._release()

    def close(self) -> None:
        self._release()
        super().close()

    def _release(self) -> None:
        if self._held and not self._header:
            self._header = [
                self._headings[0],
                *renamed(self._held[-1].row.fields, self._headings),
                *self._headings[1:],
            ]
            self._csv.writerow(map(self._cell, self._header))
        for record in self._held:
            theirs = renamed(record.row.fields, self._headings)
            late = {name: value for name, value in theirs.items() if name not in self._header}
            theirs.setdefault("other_fields", late or None)
            for line in self._task.lines(record):
                self._csv.writerow(self._cell(theirs.get(name, line.get(name))) for name in self._header)
        self._held.clear()

    def _cell(self, value: Any) -> Any:
        if isinstance(value, list | dict | bool):
            value = _as_text(value)
        elif isinstance(value, str):
            value = inert(value)
        return visible(value, keep="\t\n") if self._is_shown and isinstance(value, str) else value


class HtmlWriter(Writer):
    def __init__(self, stream: TextIO, has_legend: bool) -> None:
        super().__init__(stream)
        stream.write(html.render("page_start") + (html.render("legend") if has_legend else ""))

    def write(self, record: Record) -> None:
        body: Any = record.outcome
        if isinstance(body, BothwaysError):
            body = html.render("failure", record.input, str(body))
        self.stream.write(html.render("section", body, {"item": record.row.number} | _shown_fields(record)))

    def close(self) -> None:
        self.stream.write(html.render("page_end"))
        super().close()


class TableWriter(Writer):
    """Failures are left to standard error, which a terminal shows too."""

    def __init__(self, stream: TextIO, has_headings: bool) -> None:
        super().__init__(stream)
        self._console = Console(file=stream, width=None if stream.isatty() else 200)
        self._has_headings = has_headings

    def write(self, record: Record) -> None:
        if isinstance(record.outcome, BothwaysError):
            return
        if self._has_headings:
            fields = "".join(f"  {name}: {str(value)[:40]}" for name, value in _shown_fields(record).items())
            self._console.print(Text(visible(f"row {record.row.number}{fields}"), "bold"))
        self._console.print(
            record.outcome, soft_wrap=isinstance(record.outcome, GenerateResult | CorrectResult)
        )
        if self._has_headings:
            self._console.line()


class DocumentWriter(Writer):
    """A corrected text as it is, or with a name as a diff."""

    def __init__(self, stream: TextIO, name: str | None) -> None:
        super().__init__(stream)
        self._name = name

    def write(self, record: Record) -> None:
        assert isinstance(record.outcome, CorrectResult)
        before, after = record.outcome.input, record.outcome.text
        self.stream.writelines([after] if self._name is None else unified_diff(before, after, self._name))


class FrameWriter(Writer):
    """Long format, as a pandas DataFrame."""

    def __init__(self, task: TableTask) -> None:
        super().__init__(io.StringIO())
        self._task, self._lines = task, list[Line]()

    def write(self, record: Record) -> None:
        self._lines += _whole_lines(record, self._task)

    def frame(self) -> "DataFrame":
        from pandas import DataFrame

        return DataFrame(self._lines, columns=_columns(self._lines, self._task))


class StagingWriter(Writer):
    """Long format, with each record as a line of JSON, for one of the `PACKERS` to read."""

    def __init__(self, stream: TextIO, task: TableTask, kind: str) -> None:
        super().__init__(stream)
        self._task, self._kind = task, kind

    def write(self, record: Record) -> None:
        lines = _whole_lines(record, self._task)
        cells = (_as_text(value) for line in lines for value in line.values() if self._kind == "xlsx")
        if any(len(_escaped(cell)) > CELL_CHARACTERS for cell in cells):
            raise BothwaysError(
                f"The result of {record.name} has a cell of over {CELL_CHARACTERS:,} characters, "
                "which a workbook cannot hold",
                "write .parquet, .csv or .jsonl",
            )
        failure = {"error": True} if isinstance(record.outcome, BothwaysError) else {}
        self.stream.write(json_line({"input": record.input, "lines": lines} | failure))


def writer_on(stream: TextIO, kind: str, task: TableTask, table: Table, header: list[str]) -> Writer:
    """`header` is that of a CSV file which an earlier run has begun."""
    if kind in DELIMITERS:
        return CsvWriter(stream, task, DELIMITERS[kind], table.is_ragged, header)
    if kind in PACKERS:
        return StagingWriter(stream, task, kind)
    if kind in DOCUMENT_FORMATS.values():
        return DocumentWriter(stream, table.name if kind == "diff" else None)
    if kind == "html":
        return HtmlWriter(stream, has_legend=isinstance(task, ScoreTable))
    return JsonWriter(stream) if kind == "json" else TableWriter(stream, has_headings=not table.is_single)


def pack_workbook(staged: Path, task: TableTask, path: Path) -> None:
    """Lines beyond what a sheet holds go on in another."""
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    book, columns, ours = Workbook(write_only=True), _columns(_staged(staged), task), task.headings

    def cell(sheet: Any, value: Any, is_theirs: bool = False) -> Any:
        if value is None or isinstance(value, bool | float):
            return value
        text = _as_text(value)
        if (is_theirs or isinstance(value, int)) and PLAIN_NUMBER.fullmatch(text):  # so 007 stays as it is
            return json.loads(text)
        written = WriteOnlyCell(sheet, _escaped(text))
        written.data_type = "s"  # and never a formula
        return written

    for number, line in enumerate(_staged(staged)):
        if number % (SHEET_ROWS - 1) == 0:
            sheet = book.create_sheet("results")
            sheet.append([cell(sheet, name) for name in columns])
        sheet.append([cell(sheet, line.get(name), name not in ours) for name in columns])
    book.save(path)


def pack_parquet(staged: Path, task: TableTask, path: Path) -> None:
    """A column of mixed or nested values holds them as text, as CSV does."""
    import pyarrow
    from pyarrow.parquet import ParquetWriter

    kinds: dict[str, set[type]] = {name: set() for name in _columns(_staged(staged), task)}
    for line in _staged(staged):
        for name, value in line.items():
            if value is not None:
                kinds[name].add(str if isinstance(value, int) and abs(value) >= 2**63 else type(value))
    types = {name: pyarrow.type_for_alias(_parquet_type(found)) for name, found in kinds.items()}
    schema, lines = pyarrow.schema(types.items()), _staged(staged)
    texts = [name for name, kind in types.items() if kind == pyarrow.string()]
    with ParquetWriter(path, schema) as file:
        while some := list(islice(lines, PARQUET_LINES_AT_ONCE)):
            for line in some:
                line |= {name: _as_text(line[name]) for name in texts if line.get(name) is not None}
            file.write_table(pyarrow.Table.from_pylist(some, schema))


def _parquet_type(kinds: set[type]) -> str:
    if kinds <= {bool}:
        return "bool" if kinds else "null"
    if kinds <= {int, float}:
        return "double" if float in kinds else "int64"
    return "string"


PACKERS: dict[str, Callable[[Path, TableTask, Path], None]] = {"xlsx": pack_workbook, "parquet": pack_parquet}


def _staged(path: Path) -> Iterator[Line]:
    with path.open(encoding="utf-8") as file:
        for record in file:
            yield from json.loads(record)["lines"]


def _whole_lines(record: Record, task: TableTask) -> list[Line]:
    """A record in long format, with the row's other fields."""
    ours = task.headings
    theirs = renamed(record.row.fields, ours)
    return [theirs | {name: line.get(name) for name in ours} for line in task.lines(record)]


def _columns(lines: Iterable[Line], task: TableTask) -> list[str]:
    ours = task.headings
    names = dict.fromkeys(name for line in lines for name in line)
    return [ours[0], *(name for name in names if name not in ours), *ours[1:]]


def _as_text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()


def _escaped(text: str) -> str:
    return ESCAPED_IN_CELLS.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def _shown_fields(record: Record) -> dict[str, Any]:
    fields = {name: value for name, value in record.row.fields.items() if value is not None}
    return record.column_field | renamed(fields, ["item", *record.column_field])
