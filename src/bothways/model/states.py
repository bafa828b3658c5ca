"""What the KV pool keeps for recurrent layers.

A state is as large as the keys of a thousand tokens, so few pages have one: the end of a shared prefix, and
the place that each generation has reached. Every page has its mixers' *inputs*. A token whose parent has no
state is therefore reached by running the mixers, and nothing else, from the nearest ancestor that has one.
"""

from collections import OrderedDict
from collections.abc import Collection, Iterable
from functools import partial

import torch
from torch import Tensor

from bothways.layout.core import ROOT
from bothways.model.device import to_device
from bothways.model.recurrent import Mixer, Paths, States, Stops


class StatePool:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.layers: list[States] = []  # for each mixer; they grow as rows are needed
        self.forget()

    def forget(self) -> None:
        self._parents: dict[int, int] = {}  # of each page
        self._rows: OrderedDict[int, int] = (
            OrderedDict()
        )  # of each page's state, the least recently used first
        self._free = list(reversed(range(self.capacity)))

    def __len__(self) -> int:
        return len(self._rows)

    def prepare(
        self,
        running: dict[int, int],
        kept: Collection[int],
        dropped: Iterable[int],
        stops: Stops,
        adapted: Collection[int],
        device: torch.device,
    ) -> "PagedRecurrence":
        """`running` has the parent of each page of a pass, in order. The `kept` pages get a state in it."""
        self._drop(running)
        self._parents |= running
        parents, saved = dict(running), {}
        for page in running.values():
            while page != ROOT and page not in parents and page not in self._rows:
                parents[page] = self._parents[page]
                page = parents[page]
            if page in self._rows:
                self._rows.move_to_end(page)
                saved[page] = self._rows[page]
        gate = to_device([[page in adapted] for page in parents], device, torch.float32) if adapted else None
        paths = Paths(parents, stops.for_inference(parents, kept), device, gate, saved)
        self._drop(page for page in dropped if page not in kept)
        for page in parents.keys() & kept:
            self._rows[page] = self._free.pop() if self._free else self._rows.popitem(last=False)[1]
        rows = {page: self._rows[page] for page in kept if page in self._rows}
        return PagedRecurrence(self, paths, list(parents)[len(running) :], rows, device)

    def _drop(self, pages: Iterable[int]) -> None:
        self._free += [self._rows.pop(page) for page in pages if page in self._rows]


class PagedRecurrence:
    """Runs each mixer of one forward pass in turn."""

    def __init__(
        self, pool: StatePool, paths: Paths, replayed: list[int], rows: dict[int, int], device: torch.device
    ) -> None:
        self._pool, self._paths, self._layer = pool, paths, 0
        self._replayed = to_device(replayed, device, torch.long) if replayed else None
        self._rows_needed = 1 + max(rows.values(), default=0)
        self._moves = {}  # for a wave, the places of its states that are kept, and their rows in the pool
        for number, wave in enumerate(paths.waves):
            if moves := [(place, rows[page]) for page, place in wave.stops.items() if page in rows]:
                self._moves[number] = to_device(moves, device, torch.long).unbind(1)

    def mix(self, mixer: Mixer, inputs: Tensor, stored: Tensor) -> Tensor:
        """`stored` has this mixer's input for each page."""
        if self._layer == len(self._pool.layers):
            self._pool.layers.append({})
        saved, count = self._pool.layers[self._layer], len(inputs)
        self._layer += 1
        if self._replayed is not None:
            inputs = torch.cat([inputs, stored.index_select(0, self._replayed.to(stored.device))])
        return self._paths.run(mixer, inputs, saved, partial(self._keep, saved))[:count]

    def _keep(self, saved: States, wave: int, states: States) -> None:
        for key, state in states.items() if wave in self._moves else ():
            places, rows = (indices.to(state.device) for indices in self._moves[wave])
            held = saved.get(key, state[:0])
            if len(held) < self._rows_needed:
                saved[key] = state.new_empty(
                    min(2 * self._rows_needed, self._pool.capacity), *state.shape[1:]
                )
                saved[key][: len(held)] = held
            saved[key].index_copy_(0, rows, state if len(places) == 1 == len(state) else state[places])
