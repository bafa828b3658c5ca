"""The one way from a user's rows to their results, in which no work is lost to a bad row or to a stop."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

from bothways.errors import BothwaysError
from bothways.fingerprint import Fingerprint
from bothways.report.progress import Reporter, Status
from bothways.runs import model_contents
from bothways.tables.read import Input, Table, batches, open_table
from bothways.tables.requests import Item, Outcome, Record, TableTask, in_order
from bothways.tables.resume import OutputFile
from bothways.tables.write import Writer

if TYPE_CHECKING:
    from bothways.llm import LLM

Run = Callable[[Sequence[Item]], Iterator[Outcome]]


@dataclass
class Pipeline:
    task: TableTask
    load: Callable[[], "LLM"]  # called only once the input and the output have passed their checks
    warn: Callable[[str], None]
    reporter: Reporter = field(default_factory=lambda: Reporter(quiet=True))
    # Runs a batch, perhaps with the help of other processes.
    share: Callable[[Sequence[Item], Run], Iterator[Outcome]] = lambda batch, run: run(batch)
    shows_bar: bool = True  # unless the task shows its own progress
    results: int = 0
    failures: int = 0

    def process(
        self, given: Input, writer_for: Callable[[Table], Writer] | None, file: OutputFile | None = None
    ) -> None:
        """Write a result or an error for each row, to that writer and to that file."""
        with ExitStack() as stack:
            table = stack.enter_context(open_table(given, self.task.needed))
            items, expected = self._items(table)
            fingerprint = Fingerprint(self.task.options)
            if file is not None:
                if file.holds_one_text and not table.is_single:
                    raise BothwaysError(
                        f"{file.path.name} holds one text, and the input has rows", "write .jsonl or .csv"
                    )
                stack.enter_context(file.locked())
                file.require_same(fingerprint)
                items = self._unfinished(file, iter(items))
            engine = self.load()
            writers = [] if writer_for is None else [writer_for(table)]
            if file is not None:
                file.require_same(fingerprint := _with_model(fingerprint, engine, file.can_resume))
                writers.append(stack.enter_context(file.writing(self.task, table, fingerprint, self.warn)))
            if self._done:
                self.reporter.say(f"Resuming after {self._done:,} finished rows.")
            status = partial(self._status, engine, expected, table.is_single)
            with self.reporter.progress(status) if self.shows_bar else nullcontext():
                for record in in_order(self._records(engine, items), self._done):
                    if isinstance(record.outcome, BothwaysError) and table.is_single:
                        raise record.outcome
                    self._write(writers, record)
            for writer in writers:
                writer.close()
        if self.failures:
            self.reporter.say(f"{self.failures:,} of {self._done:,} rows failed.")

    @property
    def _done(self) -> int:
        return self.results + self.failures

    def _items(self, table: Table) -> tuple[Iterable[Item], int | None]:
        """With the number of their records, if that is known."""
        items = self.task.items(table.rows, self.warn)
        if table.is_single:
            items = list(items)
            self.task.read(items[0])  # a mistake in it should not wait for the model
        if isinstance(items, list):
            return items, sum(len(item.places) for item in items)
        return items, table.count and table.count * len(self.task.columns)

    def _unfinished(self, file: OutputFile, items: Iterator[Item]) -> Iterator[Item]:
        """The items that are left, once the others are known to be those of the earlier run."""
        done, checked, begun = len(file.earlier.inputs), 0, []
        while checked < done:
            if (item := next(items, None)) is None:
                raise file.mismatch("has more rows than the input")
            for record in self.task.records(item, BothwaysError("")):
                if record.place < done:
                    file.require_same_row(record, self.task)
                    checked += 1
            if item.places[-1] >= done:
                begun.append(item)
        self.results, self.failures = done - file.earlier.failures, file.earlier.failures
        return chain(begun, items)

    def _records(self, engine: "LLM", items: Iterable[Item]) -> Iterator[Record]:
        for batch in batches(items, lambda item: item.characters):
            outcomes = self.share(batch, partial(self.task.outcomes, engine))
            for item, outcome in zip(batch, outcomes, strict=True):
                yield from self.task.records(item, outcome)

    def _write(self, writers: list[Writer], record: Record) -> None:
        if isinstance(record.outcome, BothwaysError):
            self.reporter.say(f"{record.name}: {record.outcome}")
        for writer in writers:
            shares_screen = writer.stream is sys.stdout and sys.stdout.isatty()
            with self.reporter.paused() if shares_screen else nullcontext():
                writer.write(record)
                writer.stream.flush()
        if isinstance(record.outcome, BothwaysError):
            self.failures += 1
        else:
            self.results += 1

    def _status(self, engine: "LLM", expected: int | None, is_single: bool) -> Status:
        if not is_single:
            return "rows", self._done, expected
        done = engine.runner.tokens_run
        return "tokens (roughly)", done, max(engine.expected_tokens, done + 1)


def _with_model(fingerprint: Fingerprint, engine: "LLM", reads_weights: bool) -> Fingerprint:
    engines = [engine] if engine.proposer is None else [engine, engine.proposer]
    used = {"dtype": engine.precision, "window": engine.window, "a proposer": engine.proposer is not None}
    models = [(one.name, model_contents(str(one.origin)) if reads_weights else None) for one in engines]
    return replace(fingerprint, settings={**fingerprint.settings, **used}, models=models)
