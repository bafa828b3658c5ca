"""Labelling a corpus with concept graphs, by rule or by a teacher model, into a file that can be resumed."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice
from pathlib import Path
from random import Random
from threading import Event, Lock
from typing import Any

from filelock import FileLock, Timeout

from bothways import limits, storage
from bothways.config import AnnotateSettings, DataName
from bothways.data.conversation import Conversation
from bothways.data.corpus import Corpus
from bothways.errors import BothwaysError, RowFailedError, attempt
from bothways.graphs.graph import CALCULATION, FORMAT, RULES, Graph, Interval, read_graph, stored_graph
from bothways.graphs.teacher import repaired
from bothways.options import refuse_unknown
from bothways.report.terminal import Reporter
from bothways.report.text import inert
from bothways.results import AnnotateResult
from bothways.storage import Fingerprint

GraphRecord = dict[str, Any]
MOST_FAILURES_IN_A_ROW = 8
REVIEWED_GRAPHS = 25
Edges = list[tuple[Interval, Interval]]


class GraphFile:
    """The output file. Rows are appended as they finish, and put in the input's order at the end."""

    def __init__(self, path: Path, labeller: str) -> None:
        self._path, self._labeller, self._lock = path, labeller, Lock()
        self.entries: dict[str, GraphRecord] = {}
        lines = path.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines() if path.is_file() else []
        for number, line in enumerate(lines, 1):
            try:
                entry = json.loads(line)
                self.entries[entry["id"]], earlier = entry, entry["labelled_by"]
            except (ValueError, TypeError, KeyError, RecursionError):
                if not line.strip() or (number == len(lines) and _is_truncated(line)):
                    continue
                raise BothwaysError(
                    f"{path} line {number} is not from annotate", "correct it, or name a new --output"
                ) from None
            if earlier != labeller or entry.get("format") != FORMAT:
                raise BothwaysError(
                    f"{path} was labelled by {earlier}, in format {entry.get('format')}",
                    "name a new --output",
                )
        self.rewrite([])

    def add(self, identity: str, fields: GraphRecord) -> None:
        entry = {"format": FORMAT, "id": identity, **fields, "labelled_by": self._labeller}
        earlier = self.entries.get(identity, {}).get("usage")
        if earlier:  # an unfinished reply was paid for too
            entry["usage"] = {side: earlier[side] + fields.get("usage", {}).get(side, 0) for side in earlier}
        with self._lock, self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(_line(entry))
            self.entries[identity] = entry

    def rewrite(self, order: Iterable[str]) -> None:
        """Rows that the input no longer has are kept, at the end."""
        with self._lock:
            first = [identity for identity in order if identity in self.entries]
            known = set(first)
            others = [identity for identity in self.entries if identity not in known]
            storage.write_text(self._path, "".join(_line(self.entries[part]) for part in (*first, *others)))


@contextmanager
def locked_output(path: Path) -> Iterator[None]:
    if path.suffix.lower() != ".jsonl" or path.is_dir() or not path.parent.is_dir():
        raise BothwaysError(f"Cannot write graphs to {path}", "name a .jsonl file in a folder that exists")
    try:
        lock = FileLock(path.with_name(f".{path.name}{storage.LOCK}")).acquire(blocking=False)
    except Timeout:
        raise BothwaysError(
            f"Another process is writing {path}", "wait for it, or name another --output"
        ) from None
    with lock:
        yield


def _is_truncated(line: bytes) -> bool:
    """The start of one of our rows, which a kill cut short."""
    opening = f'{{"format": {FORMAT}, "id": '.encode()
    return line[: len(opening)] == opening[: len(line)]


def _line(entry: GraphRecord) -> str:
    return json.dumps(entry, ensure_ascii=False) + "\n"


@dataclass(frozen=True)
class AnnotationRow:
    prompt: str
    response: str  # as it will be trained on
    original: str
    place: str
    conversation: Conversation | None = None  # if so, the graph is of its last answer

    @property
    def identity(self) -> str:
        parts = [self.prompt, self.original, *([self.conversation.as_fields()] if self.conversation else [])]
        return sha256(json.dumps(parts).encode()).hexdigest()[:16]

    def as_fields(self) -> GraphRecord:
        texts = {"prompt": self.prompt, "response": self.response}
        conversation = self.conversation
        if conversation is None:
            return texts
        last = conversation.answers[-1]
        answer = conversation.messages[last] | {"content": self.response}
        return conversation.with_message(last, answer).as_fields() | texts

    def by_rule(self, name: str) -> Graph:
        return RULES[name](self.prompt, self.original if name == "gsm8k" else self.response)[1]


def choose_labeller(settings: AnnotateSettings) -> tuple[str, Callable[[AnnotationRow], GraphRecord]]:
    def fields(row: AnnotationRow, graph: Graph | BothwaysError) -> GraphRecord:
        found = (
            stored_graph(graph, row.prompt, row.response)
            if isinstance(graph, Graph)
            else {"rejected": str(graph)}
        )
        return row.as_fields() | found

    rule = settings.rules
    if rule is not None:
        return f"rule:{rule}", lambda row: fields(row, attempt(row.by_rule, rule))
    from bothways.graphs.teacher import Teacher

    teacher = Teacher(settings)

    def ask(row: AnnotationRow) -> GraphRecord:
        reply = teacher.ask(row.prompt, row.response)
        usage = {} if reply.usage is None else {"usage": reply.usage}
        if reply.shortfall is not None:
            return row.as_fields() | {"unfinished": reply.shortfall} | usage
        found = attempt(repaired, reply.text, row.prompt, row.response)
        if isinstance(found, BothwaysError):
            return fields(row, found) | usage
        return fields(row, found[0]) | ({"repairs": found[1]} if found[1] else {}) | usage

    return f"model:{Path(teacher.model).name}", ask  # a local server may name its model by its path


def label_all(
    rows: Sequence[AnnotationRow],
    label: Callable[[AnnotationRow], GraphRecord],
    graph_file: GraphFile,
    settings: AnnotateSettings,
    reporter: Reporter,
) -> list[str]:
    """Label the rows, and return what went wrong with those that got no answer.

    Each worker stores its own row, so an interruption wastes no request that is under way.
    """
    failures: list[str] = []
    fatal: list[Exception] = []
    upcoming, stop, done, streak = iter(rows), Event(), list[str](), 0

    def work() -> None:
        nonlocal streak
        while not stop.is_set() and (row := next(upcoming, None)) is not None:
            try:
                graph_file.add(row.identity, label(row))
                done.append(row.identity)
                streak = 0
            except Exception as error:
                failures.append(f"{row.place}: {error}")
                streak += 1
                if not isinstance(error, RowFailedError) or streak >= min(len(rows), MOST_FAILURES_IN_A_ROW):
                    fatal.append(error)
                    stop.set()

    workers = settings.concurrency if settings.teacher else 1
    with (
        reporter.progress(lambda: ("rows", len(done) + len(failures), len(rows))),
        ThreadPoolExecutor(workers) as pool,
    ):
        try:
            for worker in [pool.submit(work) for _ in range(workers)]:
                worker.result()
        finally:
            stop.set()
    if fatal and isinstance(fatal[0], BothwaysError):
        raise BothwaysError(
            f"{fatal[0]} The {len(graph_file.entries):,} finished rows are kept",
            "repeat the command to resume",
        )
    if fatal:
        raise fatal[0]
    return failures


def agreement(entries: Sequence[GraphRecord], references: Sequence[Graph | None]) -> dict[str, float]:
    """Precision and recall of the edges. Two match if their causes overlap and their effects do.

    A rejected row has found none of its edges.
    """
    right = proposed = found = wanted = 0
    for entry, reference in zip(entries, references, strict=True):
        if reference is not None:
            ours, theirs = edges_of(graph_in(entry)), edges_of(reference)
            right, proposed = right + _matched(ours, theirs), proposed + len(ours)
            found, wanted = found + _matched(theirs, ours), wanted + len(theirs)
    return {
        "precision": right / (proposed or 1),
        "recall": found / (wanted or 1),
        "edges": proposed,
        "rule_edges": wanted,
    }


def write_sample(entries: Sequence[GraphRecord], path: Path) -> None:
    """Write a CSV for review, with a row for each edge of some graphs and a column to fill in."""
    having = [entry for entry in entries if entry.get("graph")]
    with path.open("x", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "labelled_by", "cause", "effect", "is_right", "text"])
        for entry in Random(0).sample(having, min(len(having), REVIEWED_GRAPHS)):
            text = entry["prompt"] + entry["response"]
            for cause, effect in edges_of(graph_in(entry)):
                marks = {cause[0]: "«", cause[1]: "»", effect[0]: "⟦", effect[1]: "⟧"}
                marked = "".join(
                    marks.get(at, "") + ("\n" if at == len(entry["prompt"]) else "") + letter
                    for at, letter in enumerate([*text, ""])
                )
                cells = (
                    entry["id"],
                    entry["labelled_by"],
                    text[slice(*cause)],
                    text[slice(*effect)],
                    "",
                    marked,
                )
                writer.writerow(map(inert, cells))


def graph_in(entry: GraphRecord) -> Graph | None:
    graph = attempt(read_graph, entry, entry["prompt"], entry["response"])  # a person may have edited it
    return None if isinstance(graph, BothwaysError) else graph


def edges_of(graph: Graph | None) -> Edges:
    return (
        []
        if graph is None
        else [(graph.concepts[cause], graph.concepts[effect]) for cause, effect in graph.edges]
    )


def _matched(edges: Edges, others: Edges) -> int:
    return sum(
        any(all(a[0] < b[1] and b[0] < a[1] for a, b in zip(edge, other, strict=True)) for other in others)
        for edge in edges
    )


def annotate_corpus(
    data: DataName, path: Path, options: dict[str, Any], progress: bool, asks_again: bool = True
) -> AnnotateResult:
    """`asks_again` is about the rows whose reply was cut off or refused before."""
    refuse_unknown(options, AnnotateSettings.options(), "`bothways annotate --help` lists them")
    settings = AnnotateSettings(data=(data,), **options)
    reporter, sample = Reporter(quiet=not progress), settings.review and Path(settings.review).expanduser()
    if sample and (sample.exists() or sample.suffix.lower() != ".csv" or not sample.parent.is_dir()):
        raise BothwaysError(
            f"Cannot write the sample to {sample}", "name a new .csv file in a folder that exists"
        )
    corpus = Corpus(settings)
    rows = _rows(corpus, settings)
    with locked_output(path):
        labeller, label = choose_labeller(settings)
        graph_file = GraphFile(path, labeller)
        _check_same_responses(rows, graph_file, path)
        final = {
            key for key, entry in graph_file.entries.items() if not (asks_again and "unfinished" in entry)
        }
        missing = list({row.identity: row for row in rows if row.identity not in final}.values())
        try:
            failures = label_all(missing, label, graph_file, settings, reporter)
        finally:
            graph_file.rewrite(row.identity for row in rows)

    done = [row for row in rows if row.identity in graph_file.entries]
    entries = [graph_file.entries[row.identity] for row in done]
    paid = {entry["id"]: entry.get("usage", {}) for entry in entries}.values()
    tokens = [sum(usage.get(side, 0) for usage in paid) for side in ("input", "output")]
    pairs = zip(done, entries, strict=True)
    unfinished = [f"{row.place}: {entry['unfinished']}" for row, entry in pairs if "unfinished" in entry]
    uncounted = sum(not usage for usage in paid) if settings.teacher else 0
    if sample:
        write_sample(entries, sample)
    references = (attempt(row.by_rule, settings.against) for row in done) if settings.against else ()
    rule_graphs = [graph if isinstance(graph, Graph) else None for graph in references]
    return AnnotateResult(
        output=str(path),
        labelled_by=labeller,
        rows=len(rows),
        graphs=sum(bool(entry.get("graph")) for entry in entries),
        repaired=sum("repairs" in entry for entry in entries),
        rejected=sum("rejected" in entry for entry in entries),
        reused=len({row.identity for row in rows}) - len(missing),
        failed=failures + unfinished,
        unfinished=len(unfinished),
        without_usage=uncounted,
        skipped=corpus.skip_log.lines(),
        input_tokens=tokens[0],
        output_tokens=tokens[1],
        cost=None if uncounted else settings.cost(*tokens),
        agreement=agreement(entries, rule_graphs) if settings.against else None,
    )


def _check_same_responses(rows: list[AnnotationRow], graph_file: GraphFile, path: Path) -> None:
    """A graph's offsets are into its response, with or without the calculator's notes."""
    for row in rows:
        stored = graph_file.entries.get(row.identity, {}).get("response")
        if stored in (row.original, CALCULATION.sub("", row.original)):
            now, before = (
                Fingerprint({"calculator notes": text == row.original}) for text in (row.response, stored)
            )
            now.require_same(before, f"{path} was labelled", "repeat its --against, or name a new --output")


def _rows(corpus: Corpus, settings: AnnotateSettings) -> list[AnnotationRow]:
    corpus.check()
    rows = []
    for passage in islice(corpus.passages(), settings.limit or limits.EXAMPLES + 1):
        if passage.prompt is None:
            raise BothwaysError(
                f"{corpus.name} is not prompts and responses",
                "name their columns with --prompt-column and --response-column",
            )
        if len(passage.prompt) + len(passage.text) > limits.ANNOTATED_CHARACTERS:
            corpus.skip_log.name(
                "Rows skipped", f"{passage.place} has over {limits.ANNOTATED_CHARACTERS:,} characters."
            )
            continue
        # A teacher must not read the calculator's notes that it may be checked against.
        is_kept = settings.rules == "steps" or (settings.teacher is not None and settings.against != "gsm8k")
        response = passage.text if is_kept else CALCULATION.sub("", passage.text)
        rows.append(
            AnnotationRow(passage.prompt, response, passage.text, passage.place, passage.conversation)
        )
    if len(rows) > limits.EXAMPLES:
        raise BothwaysError(f"{corpus.name} has over {limits.EXAMPLES:,} rows", "use --limit, or split it")
    return rows
