"""`bothways.annotate`."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice
from pathlib import Path
from threading import Event
from typing import Any

from bothways import limits
from bothways.annotation import review
from bothways.annotation.ledger import Entry, Ledger, held
from bothways.annotation.repair import repaired
from bothways.corpus.sources import Corpus
from bothways.errors import BothwaysError, RowFailedError, attempt
from bothways.graphs.graph import Graph
from bothways.graphs.rules import CALCULATION, RULES
from bothways.graphs.stored import stored_graph
from bothways.report.messages import Messages
from bothways.results import AnnotateResult
from bothways.settings.annotation import AnnotateSettings
from bothways.settings.checked import refuse_unknown

MOST_FAILURES_IN_A_ROW = 8


@dataclass(frozen=True)
class _Row:
    prompt: str
    response: str  # as it will be trained on
    original: str
    place: str

    @property
    def identity(self) -> str:
        return sha256(json.dumps([self.prompt, self.original]).encode()).hexdigest()[:16]

    def by_rule(self, name: str) -> Graph:
        return RULES[name](self.prompt, self.original if name == "gsm8k" else self.response)[1]


def annotate(
    data: str | Path, output: str | Path, *, progress: bool = True, **options: Any
) -> AnnotateResult:
    """Give each prompt and response a concept graph, and write them as JSONL. Call it again to go on after a
    stop.

    rules: "gsm8k" for its calculator annotations, or "steps" for steps in order.
    teacher: instead, the address of an OpenAI-compatible endpoint. Its key comes from OPENAI_API_KEY.
    options: any other flag of `bothways annotate`, such as teacher_model, limit or review.
    """
    refuse_unknown(options, AnnotateSettings.setting_names(), "`bothways annotate --help` lists them")
    settings, path = AnnotateSettings(data=(str(data),), **options), Path(output).expanduser()
    messages, sample = Messages(quiet=not progress), settings.review and Path(settings.review).expanduser()
    if sample and (sample.exists() or sample.suffix.lower() != ".csv" or not sample.parent.is_dir()):
        raise BothwaysError(
            f"Cannot write the sample to {sample}; name a new .csv file in a folder that exists."
        )
    corpus = Corpus(settings, warn=messages.say)
    rows = _rows(corpus, settings)
    with held(path):
        labeller, label = _labeller(settings)
        ledger = Ledger(path, labeller)
        missing = list({row.identity: row for row in rows if row.identity not in ledger.entries}.values())
        try:
            failures = _label_all(missing, label, ledger, settings, messages)
        finally:
            ledger.rewrite(row.identity for row in rows)

    done = [row for row in rows if row.identity in ledger.entries]
    entries = [ledger.entries[row.identity] for row in done]
    paid = {entry["id"]: entry.get("usage", {}) for entry in entries}.values()
    tokens = [sum(usage.get(side, 0) for usage in paid) for side in ("input", "output")]
    if sample:
        review.write_sample(entries, sample)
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
        failed=failures,
        skipped=corpus.tally.lines(),
        input_tokens=tokens[0],
        output_tokens=tokens[1],
        cost=settings.cost(*tokens),
        agreement=review.agreement(entries, rule_graphs) if settings.against else None,
    )


def _rows(corpus: Corpus, settings: AnnotateSettings) -> list[_Row]:
    corpus.check()
    rows = []
    for passage in islice(corpus.passages(), settings.limit or limits.EXAMPLES + 1):
        if not isinstance(passage.prompt, str):
            raise BothwaysError(
                f"{corpus.name} is not prompts and responses; name their columns with --prompt-column and "
                "--response-column."
            )
        if len(passage.prompt) + len(passage.text) > limits.ANNOTATED_CHARACTERS:
            corpus.tally.name(
                "Rows skipped", f"{passage.place} has over {limits.ANNOTATED_CHARACTERS:,} characters."
            )
            continue
        # A teacher must not read the calculator's notes that it may be checked against.
        is_kept = settings.rules == "steps" or (settings.teacher is not None and settings.against != "gsm8k")
        response = passage.text if is_kept else CALCULATION.sub("", passage.text)
        rows.append(_Row(passage.prompt, response, passage.text, passage.place))
    if len(rows) > limits.EXAMPLES:
        raise BothwaysError(f"{corpus.name} has over {limits.EXAMPLES:,} rows; use --limit, or split it.")
    return rows


def _labeller(settings: AnnotateSettings) -> tuple[str, Callable[[_Row], Entry]]:
    def fields(row: _Row, graph: Graph | BothwaysError) -> Entry:
        found = (
            stored_graph(graph, row.prompt, row.response)
            if isinstance(graph, Graph)
            else {"rejected": str(graph)}
        )
        return {"prompt": row.prompt, "response": row.response, **found}

    if (rule := settings.rules) is not None:
        return f"rule:{rule}", lambda row: fields(row, attempt(row.by_rule, rule))
    from bothways.annotation.teacher import Teacher

    teacher = Teacher(settings)

    def ask(row: _Row) -> Entry:
        reply = teacher.ask(row.prompt, row.response)
        usage = {"usage": {"input": reply.input_tokens, "output": reply.output_tokens}}
        if isinstance(found := attempt(repaired, reply.text, row.prompt, row.response), BothwaysError):
            return fields(row, found) | usage
        return fields(row, found[0]) | ({"repairs": found[1]} if found[1] else {}) | usage

    return f"model:{Path(teacher.model).name}", ask  # a local server may name its model by its path


def _label_all(
    rows: Sequence[_Row],
    label: Callable[[_Row], Entry],
    ledger: Ledger,
    settings: AnnotateSettings,
    messages: Messages,
) -> list[str]:
    """Returns the rows that got no answer.

    A worker stores its own row, so a stop wastes none that is under way.
    """
    failures: list[str] = []
    fatal: list[Exception] = []
    upcoming, stop, before, streak = iter(rows), Event(), len(ledger.entries), 0

    def work() -> None:
        nonlocal streak
        while not stop.is_set() and (row := next(upcoming, None)) is not None:
            try:
                ledger.add(row.identity, label(row))
                streak = 0
            except Exception as error:
                failures.append(f"{row.place}: {error}")
                streak += 1
                if not isinstance(error, RowFailedError) or streak >= min(len(rows), MOST_FAILURES_IN_A_ROW):
                    fatal.append(error)
                    stop.set()

    workers = settings.concurrency if settings.teacher else 1
    with (
        messages.progress(lambda: ("rows", len(ledger.entries) - before + len(failures), len(rows))),
        ThreadPoolExecutor(workers) as pool,
    ):
        try:
            for worker in [pool.submit(work) for _ in range(workers)]:
                worker.result()
        finally:
            stop.set()
    if fatal and isinstance(fatal[0], BothwaysError):
        raise BothwaysError(
            f"{fatal[0]} The {len(ledger.entries):,} finished rows are kept; repeat the command to go on."
        )
    if fatal:
        raise fatal[0]
    return failures
