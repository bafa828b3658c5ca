"""Reading whatever --data names as one stream of passages."""

import os
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain, islice
from pathlib import Path

from bothways.corpus import columnar, generated
from bothways.corpus.documents import passages_of
from bothways.corpus.passage import Passage, Tally
from bothways.corpus.shapes import SHAPES, Shape, passages_in, shapes_to_try
from bothways.data.lines import UNDECODED, Lines
from bothways.data.reading import FORMATS, Format, Source, extension, open_source
from bothways.data.records import is_json_object
from bothways.data.rows import MissingColumnError, Row, find_column, missing_column
from bothways.data.tables import header_in
from bothways.errors import BothwaysError
from bothways.graphs.stored import read_graph
from bothways.settings.training import DataSettings

TEST_EVERY = 10
ROWS_TO_FIND_A_GRAPH = 10_000
TOKENIZER_CHARACTERS = 50_000_000
KINDS: dict[str, Format] = FORMATS | {".txt": "tsv"}  # of a file that is known to be a table
FILE_ENDINGS = {*FORMATS, ".parquet", ".md", ".raw", ".gz"}
OUR_FOLDERS = ("run.json", "bothways.json", "results.json")  # --out may lie inside the data folder


@dataclass
class Corpus:
    settings: DataSettings
    split: str = "train"  # of a data set that has several, unless its name says
    warn: Callable[[str], None] = lambda _: None
    tally: Tally = field(default_factory=Tally)
    with_graphs: bool = False

    @property
    def name(self) -> str:
        return ", ".join(self.settings.data)

    def check(self) -> bool:
        """Refuse what is missing, unreadable or empty, without reading far. Says if it has prompts."""
        has_prompts = False
        for name in self.settings.data:
            trial = Corpus(replace(self.settings, data=(name,), part="all"), self.split)
            with closing(trial._everything()) as passages:
                if (first := next(passages, None)) is None:
                    reason = " ".join(trial.tally.lines()) or "Give it some text."
                    raise BothwaysError(f"{name} is empty, or has nothing that can be used. {reason}")
            has_prompts |= first.prompt is not None
        return has_prompts

    def check_graphs(self) -> None:
        if not any(passage.graph for passage in islice(self.passages(), ROWS_TO_FIND_A_GRAPH)):
            raise self.no_graphs()

    def no_graphs(self) -> BothwaysError:
        reason = "".join(f" {line}" for line in self.tally.lines()[:1])
        return BothwaysError(
            f"{self.name} has no concept graphs that can be used; make some with `bothways annotate`.{reason}"
        )

    def passages(self) -> Iterator[Passage]:
        passages = self._everything()
        if self.settings.part != "all":
            return _part(passages, self.settings.part == "test")
        return passages

    def sample(self, tokens: int | None = None) -> Iterator[str]:
        """Enough text to learn a tokenizer from, if only that many tokens will be used."""
        room = min(TOKENIZER_CHARACTERS, 8 * (tokens or TOKENIZER_CHARACTERS))
        for passage in self.passages():
            yield (text := passage.whole_text)
            if (room := room - len(text)) <= 0:
                return

    def _everything(self) -> Generator[Passage, None, None]:
        with closing(self._as_written()) as passages:
            for passage in passages:
                if passage.graph is not None and not self.with_graphs:
                    passage = replace(passage, graph=None)
                is_joined = self.settings.as_text and passage.prompt is not None
                yield Passage(passage.whole_text, place=passage.place) if is_joined else passage

    def _as_written(self) -> Generator[Passage, None, None]:
        for name in self.settings.data:
            path = Path(name).expanduser()
            if name.startswith(generated.PREFIX):
                yield from generated.generated_passages(name, self.split)
            elif path.is_file():
                yield from self._file(path)
            elif columnar.is_saved_data_set(path):
                yield from self._table(name, columnar.saved_rows(path, self.split))
            elif path.is_dir():
                yield from self._folder(path)
            elif path.exists() or name == "-":
                raise BothwaysError(
                    f"{name} is a stream, and a corpus is read more than once; save it to a file."
                )
            elif columnar.HUB_NAME.fullmatch(name) and path.suffix.lower() not in FILE_ENDINGS:
                columnar.check_hub(name)
                yield from self._table(name, columnar.hub_rows(name, self.split))
            else:
                raise BothwaysError(f"Cannot open {name}: No such file or folder; check the path.")

    def _folder(self, folder: Path) -> Iterator[Passage]:
        for parent, children, names in os.walk(folder):
            children[:] = sorted(child for child in children if _is_data_folder(Path(parent, child)))
            for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
                try:
                    yield from self._file(path) if path.is_file() else ()
                except BothwaysError as error:
                    self.tally.add("Files skipped, in whole or in part", str(error))

    def _file(self, path: Path) -> Iterator[Passage]:
        if extension(path.name) == ".parquet":
            yield from self._table(str(path), columnar.parquet_rows(path))
        elif self._is_table(path):
            with ExitStack() as stack:
                shape, rows = self._opened_table(path, stack)
                yield from self._rows(str(path), rows, shape)
        else:
            with Lines(str(path), self.settings.encoding, self.warn) as file:
                yield from passages_of(self._decoded(file), self.settings.separator, str(path))

    def _decoded(self, file: Lines) -> Iterator[str]:
        for number, line in enumerate(file.pieces(), 1):
            if line.isascii() or not UNDECODED.search(line):
                yield line
            else:
                self.tally.add("Lines skipped, as they are not UTF-8", f"{file.name} line {number}.")

    def _is_table(self, path: Path) -> bool:
        if FORMATS.get(extension(path.name), "text") != "text":
            return True
        with Lines(str(path), self.settings.encoding, lambda _: None) as file:
            first = next((line for line in file.pieces() if line.strip()), "")[:100_000]
        if extension(path.name) != ".txt":
            return is_json_object(first)
        # Excel saves a tab-separated table as .txt.
        return "\t" in first and any(
            header_in(first, shape[0], "\t") for shape in shapes_to_try(self.settings)
        )

    def _opened_table(self, path: Path, stack: ExitStack) -> tuple[Shape, Iterator[Row]]:
        kind = KINDS.get(extension(path.name), "jsonl")
        warn = cache(self.warn)  # each attempt would repeat it
        for shape in shapes_to_try(self.settings):
            source = Source(str(path), shape, format=kind, encoding=self.settings.encoding)
            try:
                return shape, stack.enter_context(open_source(source, warn)).rows
            except MissingColumnError as error:
                names = error.names
        raise self._no_shape(str(path), names)

    def _table(self, name: str, rows: Iterator[Row]) -> Iterator[Passage]:
        if (first := next(rows, None)) is None:
            return
        for shape in shapes_to_try(self.settings):
            if all(find_column(column, first.fields) is not None for column in shape):
                yield from self._rows(name, chain([first], rows), shape)
                return
        raise self._no_shape(name, list(first.fields))

    def _rows(self, name: str, rows: Iterator[Row], shape: Shape) -> Iterator[Passage]:
        for row in rows:
            place = f"{name} {row.place}"
            try:
                passages = passages_in(row, shape, self.settings.separator, place)
            except BothwaysError as error:
                self.tally.add("Rows skipped", f"{place}: {error}")
                continue
            if not passages:
                self.tally.add("Blank rows", f"{place}.")
            yield from (
                (self._with_graph(passage, row) for passage in passages) if self.with_graphs else passages
            )

    def _with_graph(self, passage: Passage, row: Row) -> Passage:
        """A row whose graph is missing or faulty is still learned from, so all methods get the same text."""
        if not isinstance(passage.prompt, str):
            return passage
        try:
            return replace(passage, graph=read_graph(row.fields, passage.prompt, passage.text))
        except BothwaysError as error:
            self.tally.name("Graphs not used", f"{passage.place}: {error}")
            return passage

    def _no_shape(self, name: str, columns: list[str]) -> BothwaysError:
        shapes = shapes_to_try(self.settings)
        if shapes is not SHAPES:
            absent = [column for column in shapes[0] if find_column(column, columns) is None]
            return missing_column(name, (absent or shapes[0])[0], columns)
        listed = ", ".join(repr(column[:30]) for column in columns[:12]) or "none"
        return BothwaysError(
            f"{name} has no text, messages, or prompt and response; its columns are {listed}. "
            "Name yours with --column, or with --prompt-column and --response-column."
        )


def _is_data_folder(path: Path) -> bool:
    return not path.name.startswith(".") and not any((path / name).exists() for name in OUR_FOLDERS)


def _part(passages: Iterator[Passage], is_test: bool) -> Iterator[Passage]:
    """Every tenth passage is the test part, whatever the tokenizer. A conversation's turns stay together."""
    number, place, follows_kept = -1, None, False
    for passage in passages:
        number += passage.prompt is None or passage.place != place
        place = passage.place
        # The second of each ten, so that two passages are enough to make both parts.
        is_kept = (number % TEST_EVERY == 1) == is_test
        if is_kept:
            yield passage if follows_kept or passage.begins else replace(passage, begins=True)
        follows_kept = is_kept
