"""Running many searches at once, so that they share forward passes.

A search is written as straight-line code in a generator. It asks its trees for what it needs and
yields them; it is resumed when they have it all.
"""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Generic, TypeVar

import torch
from torch import Tensor

from bothways.decode.tree import Node, TokenTree
from bothways.errors import BothwaysError
from bothways.model.attention import Plan
from bothways.model.memory import release_free_memory
from bothways.model.network import NOT_A_NUMBER, Network

T = TypeVar("T")
Job = Generator[Sequence[TokenTree], None, T]

CPU_PASS_SLOTS = 256  # larger passes are no faster a token
GPU_PASS_SLOTS = 2048
LOGITS_PER_SLOT = 65_536  # passes shrink for larger vocabularies, whose logits would fill the memory
PASSES_BETWEEN_RELEASES = 12
MOST_JOBS = 128
MOST_CACHED_SLOTS = 2048


@dataclass
class _Running(Generic[T]):
    job: Job[T]
    trees: Sequence[TokenTree] = ()
    outcome: list[T | BothwaysError] = field(default_factory=list)  # empty until the job ends

    def advance(self) -> None:
        while not self.outcome and not any(tree.waiting for tree in self.trees):
            try:
                self.trees = next(self.job)
            except StopIteration as stop:
                self.trees, self.outcome = (), [stop.value]
            except BothwaysError as error:
                self.trees, self.outcome = (), [error.with_traceback(None)]


def run_jobs(network: Network, jobs: Iterable[Job[T]]) -> Iterator[T | BothwaysError]:
    """Each job's result, or its error, in order. Jobs start only when a pass has room for them."""
    limit = CPU_PASS_SLOTS if network.device.type == "cpu" else GPU_PASS_SLOTS
    limit = min(limit, limit * LOGITS_PER_SLOT // network.vocabulary_size)
    upcoming = iter(jobs)
    running: deque[_Running[T]] = deque()
    for passes in count(1):
        while _has_room(running, limit) and (job := next(upcoming, None)) is not None:
            running.append(_Running(job))
            running[-1].advance()
        if not running:
            return
        if waiting := [tree for tree in _trees(running) if tree.waiting]:
            _run_pass(network, waiting, limit)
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
        trees: list[TokenTree] = []
        for index, job in enumerate(jobs):
            if index not in results:
                try:
                    trees += next(job)
                except StopIteration as stop:
                    results[index] = stop.value
        yield trees
    return [results[index] for index in range(len(jobs))]


def _trees(running: Iterable[_Running[T]]) -> list[TokenTree]:
    return list(dict.fromkeys(tree for started in running for tree in started.trees))


def _has_room(running: Sequence[_Running[T]], limit: int) -> bool:
    trees = _trees(running)
    return (
        len(running) < MOST_JOBS
        and sum(tree.waiting for tree in trees) < limit
        and sum(len(tree.cache) + tree.waiting for tree in trees) < MOST_CACHED_SLOTS
    )


def _run_pass(network: Network, trees: list[TokenTree], limit: int) -> None:
    taken: dict[TokenTree, list[Node]] = {}
    segments = []
    for tree in trees:
        if network.refusal is None:
            taken[tree], segment = tree.next_segment(limit)
            segments.append(segment)
        else:
            taken[tree] = tree.next_nodes(limit)
        limit -= len(taken[tree])
        # Searches grow after they start. The later ones then wait, rather than all growing at once.
        if limit == 0 or sum(len(served.cache) for served in taken) > MOST_CACHED_SLOTS:
            break

    with network.inferring():
        if segments:
            logits = network.run(Plan(segments))
        else:
            logits = _plain_logits(network, [node for nodes in taken.values() for node in nodes])
        logits = logits.float()
        # On a CPU, touching fresh memory for a second copy takes longer than the arithmetic.
        logprobs = torch.log_softmax(logits, -1, out=logits if logits.is_cpu else None)
        if bool(logprobs[:, 0].isnan().any()):
            raise BothwaysError(NOT_A_NUMBER)
        for (tree, nodes), rows in zip(
            taken.items(), logprobs.split([*map(len, taken.values())]), strict=True
        ):
            tree.record(nodes, rows)


def _plain_logits(network: Network, nodes: list[Node]) -> Tensor:
    """For a model that cannot run layouts: one whole text for each branch that these nodes lie on."""
    unassigned = {node: row for row, node in enumerate(nodes)}
    texts, wanted, rows = [], [], []
    for leaf in sorted(nodes, key=lambda node: -node.position):
        if leaf in unassigned:
            path = leaf.path()
            texts.append([node.token for node in path])
            wanted.append([node.position for node in path if node in unassigned])
            rows += [unassigned.pop(path[position]) for position in wanted[-1]]

    batches, start = [], 0
    while start < len(texts):
        end = start + max(1, GPU_PASS_SLOTS // len(texts[start]))
        batches.append(network.run_plain(texts[start:end], wanted[start:end]))
        start = end
    return torch.cat(batches)[torch.tensor(rows).argsort()]
