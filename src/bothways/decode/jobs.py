"""Running many searches at once, so that they share forward passes.

A search is written as straight-line code in a generator. It asks its trees for what it needs and
yields them; it is resumed when they have it all.
"""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from bothways.decode.decoder import Decoder
from bothways.decode.plain import plain_logits, queried_logits
from bothways.decode.tree import Node, TokenTree
from bothways.errors import BothwaysError
from bothways.model.arranging import SMALL_PASS, Arrangement
from bothways.model.attention import Plan, Segment
from bothways.model.memory import release_free_memory
from bothways.model.network import NOT_A_NUMBER

T = TypeVar("T")
U = TypeVar("U")


class Asker(Protocol):
    """A tree, or anything else that waits for log probabilities."""

    @property
    def waiting(self) -> int: ...

    @property
    def cached(self) -> int: ...

    def next_segments(self, limit: int) -> list[Segment]: ...

    def record(self, logprobs: Tensor) -> None: ...


Job = Generator[Sequence[Asker], None, T]

CPU_PASS_SLOTS = 256  # on a CPU, larger passes are no faster a token
LARGE_PASS_SLOTS = 2048
NARROW = 256  # ... unless the model is this narrow
LOGITS_PER_SLOT = 65_536  # passes shrink for larger vocabularies, whose logits would fill the memory
PASSES_BETWEEN_RELEASES = 12
MOST_JOBS = 128
MOST_CACHED_SLOTS = 2048


@dataclass
class _Running(Generic[T]):
    job: Job[T]
    askers: Sequence[Asker] = ()
    outcome: list[T | BothwaysError] = field(default_factory=list)  # empty until the job ends

    def advance(self) -> None:
        while not self.outcome and not any(asker.waiting for asker in self.askers):
            try:
                self.askers = next(self.job)
            except StopIteration as stop:
                self.askers, self.outcome = (), [stop.value]
            except BothwaysError as error:
                self.askers, self.outcome = (), [error.with_traceback(None)]


def run_jobs(
    decoder: Decoder, jobs: Iterable[Job[T]], arrangement: Arrangement = "many"
) -> Iterator[T | BothwaysError]:
    """Each job's result, or its error, in order. Jobs start only when a pass has room for them.

    `arrangement` is the form of the weights that they run on, where the network has a choice.
    """
    network = decoder.network
    is_narrow = network.config.hidden_size <= NARROW
    limit = CPU_PASS_SLOTS if network.device.type == "cpu" and not is_narrow else LARGE_PASS_SLOTS
    limit = min(limit, limit * LOGITS_PER_SLOT // network.vocabulary_size)
    upcoming = iter(jobs)
    running: deque[_Running[T]] = deque()
    for passes in count(1):
        while _has_room(running, limit) and (job := next(upcoming, None)) is not None:
            running.append(_Running(job))
            running[-1].advance()
        if not running:
            return
        if waiting := [asker for asker in _askers(running) if asker.waiting]:
            if decoder.before_pass is not None:
                decoder.before_pass()
            with network.inferring():
                network.arrange_weights(arrangement, sum(asker.waiting for asker in waiting) <= SMALL_PASS)
                _run_pass(decoder, waiting, limit)
        if passes % PASSES_BETWEEN_RELEASES == 0:
            release_free_memory()
        for started in running:
            started.advance()
        while running and running[0].outcome:
            yield running.popleft().outcome[0]


def together(jobs: Sequence[Job[T]]) -> Job[list[T]]:
    """One job that takes several through their steps side by side."""
    results: dict[int, T] = {}
    while len(results) < len(jobs):
        askers: list[Asker] = []
        for index, job in enumerate(jobs):
            if index not in results:
                try:
                    askers += next(job)
                except StopIteration as stop:
                    results[index] = stop.value
        yield askers
    return [results[index] for index in range(len(jobs))]


def both(first: Job[T], second: Job[U]) -> Job[tuple[T, U]]:
    jobs: list[Job[Any]] = [first, second]
    results = yield from together(jobs)
    return results[0], results[1]


def _askers(running: Iterable[_Running[T]]) -> list[Asker]:
    return list(dict.fromkeys(asker for started in running for asker in started.askers))


def _has_room(running: Sequence[_Running[T]], limit: int) -> bool:
    askers = _askers(running)
    return (
        len(running) < MOST_JOBS
        and sum(asker.waiting for asker in askers) < limit
        and sum(asker.cached + asker.waiting for asker in askers) < MOST_CACHED_SLOTS
    )


@torch.inference_mode()  # which saves a tenth of a one-token pass
def _run_pass(decoder: Decoder, askers: list[Asker], limit: int) -> None:
    has_no_cache = decoder.network.refusal is not None or not decoder.method.stays_causal
    trees = [asker for asker in askers if isinstance(asker, TokenTree)] if has_no_cache else []
    rows, logits = _whole_texts(decoder, trees, limit) if trees else _layouts(decoder, askers, limit)
    logits = logits.float()
    # On a CPU, touching fresh memory for a second copy takes longer than the arithmetic.
    logprobs = torch.log_softmax(logits, -1, out=logits if logits.is_cpu else None)
    if bool(logprobs[:, 0].isnan().any()):
        raise BothwaysError(NOT_A_NUMBER)
    for asker, own_rows in zip(rows, logprobs.split([*rows.values()]), strict=True):
        asker.record(own_rows)


def _layouts(decoder: Decoder, askers: list[Asker], limit: int) -> tuple[dict[Asker, int], Tensor]:
    """How many rows of the logits are each asker's, and the logits."""
    rows: dict[Asker, int] = {}
    segments = []
    for asker in askers:
        segments += (own := asker.next_segments(limit))
        rows[asker] = sum(len(segment.layout.slots) for segment in own)
        limit -= sum(len(segment.layout) for segment in own)
        # Searches grow after they start. The later ones then wait, rather than all growing at once.
        if limit <= 0 or sum(served.cached for served in rows) > MOST_CACHED_SLOTS:
            break
    return rows, decoder.network.run(Plan(segments))


def _whole_texts(decoder: Decoder, trees: list[TokenTree], limit: int) -> tuple[dict[Asker, int], Tensor]:
    """The same without a cache, where each node needs the whole text before it."""
    rows: dict[Asker, int] = {}
    nodes: list[Node] = []
    for tree in trees:
        nodes += (taken := tree.next_nodes(limit - len(nodes)))
        rows[tree] = len(taken)
        if len(nodes) == limit:
            break
    return rows, (plain_logits if decoder.method.stays_causal else queried_logits)(decoder, nodes)
