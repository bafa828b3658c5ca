"""The KV pool: one paged cache of keys and values, which every request on a model shares.

A page holds one token, for all layers. That makes prefix sharing exact at any length, down to the branches of
a search, which differ in a single token. A page is *published* under the page before it and its own content,
so the published pages form a prefix tree. When its last reference goes, a published page stays until its room
is needed, and a private one is free at once.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bothways.model.device import free_memory, to_device
from bothways.model.recurrent import StatePool

SCRATCH = 0  # the page that padding writes to, and that nothing reads
# The share of free memory for the pool. A GPU needs the rest for activations, and a CPU for other programs.
SHARE = {"cuda": 0.6}
USUAL_SHARE = 0.25
STATES_SHARE = 0.5  # of the pool, on a model with recurrent layers
MOST_STATES = 256
MOST_PAGES = 2**21  # each also costs a few hundred bytes of bookkeeping
MOST_IDLE_PAGES = 8192  # beyond this many, they are reused before more memory is taken
# A CPU commits memory only when it is first written. Elsewhere the storage starts small, and doubles.
GROWING_DEVICES = ("cuda", "mps")
FEWEST_PAGES = 1024


@dataclass(eq=False, slots=True)
class Page:
    index: int = SCRATCH
    references: int = 1
    address: "tuple[Page, Hashable] | None" = None  # where it is published
    memo: dict[Hashable, list[float]] | None = None  # what has been computed from its logits


@dataclass
class Footprint:
    """What a model's layers keep and compute, in numbers. It is measured, since layers differ in any way."""

    attention_layers: int = 0
    keys_and_values: int = 0  # of one token
    pair_operations: int = 0  # for one query to attend to one key
    mixer_inputs: int = 0  # of one token
    state: int = 0  # of one sequence, over all the recurrent layers


class KVPool:
    def __init__(
        self, capacity: int, most_idle: int | None = None, most_states: int = MOST_STATES, grows: bool = False
    ) -> None:
        self._grows = grows
        self.states, self.lanes = StatePool(most_states), Lanes()
        self.capacity, self._most_idle = capacity, most_idle or MOST_PAGES
        self.root = Page()  # the parent of every text's first token
        # Each is [1 + capacity, ...]: keys with values, or a mixer's inputs.
        self.layers: list[torch.Tensor] = []
        self.forget()

    @staticmethod
    def sized_for(
        model: Any, footprint: Footprint, dtype: torch.dtype, most: int, memory: float | None = None
    ) -> "KVPool":
        """As many pages as fit in that many bytes or in the free memory, up to `most`."""
        devices = {weight.device for weight in model.parameters()}
        if memory is None:
            free = min(free_memory(device) * SHARE.get(device.type, USUAL_SHARE) for device in devices)
            memory = free * len(devices)
        numbers = memory / dtype.itemsize
        # A state is in float32 whatever the model's precision.
        states = min(MOST_STATES, int(STATES_SHARE * memory / max(1, 4 * footprint.state)))
        pages = (numbers - states * footprint.state) / max(
            1, footprint.keys_and_values + footprint.mixer_inputs
        )
        grows = any(device.type in GROWING_DEVICES for device in devices)
        return KVPool(max(1, min(int(pages), most, MOST_PAGES)), MOST_IDLE_PAGES, max(1, states), grows)

    @property
    def available(self) -> int:
        return self.capacity - self.used

    @property
    def rows(self) -> int:
        """Of each layer's storage."""
        if not self._grows:
            return 1 + self.capacity
        needed = max(FEWEST_PAGES, 1 << (self._untouched - 1).bit_length())
        return max(min(needed, 1 + self.capacity), len(self.layers[0]) if self.layers else 0)

    @property
    def unclaimed(self) -> int:
        """How many pages of its capacity have no memory yet. The lanes may have that."""
        return self.capacity - (self.rows if self._grows else self._untouched)

    @property
    def held(self) -> int:
        """The bytes of its storage."""
        return sum(layer.nbytes for layer in (*self.layers, *self.lanes.layers))

    def grow(self) -> None:
        """Make room for every page that has been handed out, if need be at the cost of the lanes."""
        rows = self.rows
        if self.lanes.size > max(0, self.unclaimed):
            self.lanes.resize(0, 0, [])
        if not self.layers or len(self.layers[0]) >= rows:
            return
        for number, layer in enumerate(self.layers):
            self.layers[number] = layer.new_empty(rows, *layer.shape[1:])
            self.layers[number][: len(layer)] = layer

    def forget(self) -> None:
        """Drop every page. Nothing may still hold one."""
        self.used, self._untouched = 0, SCRATCH + 1
        self.states.forget()
        self.lanes.forget()
        self._free: list[int] = []
        self._idle: OrderedDict[Page, None] = OrderedDict()  # the least recently used comes first
        self._published: dict[tuple[Page, Hashable], Page] = {}

    def find(self, parent: Page, content: Hashable) -> Page | None:
        """A new reference to the page that was published there, if it is still in the pool."""
        page = self._published.get((parent, content))
        if page is not None:
            if not page.references:
                del self._idle[page]
                self.used += 1
            page.references += 1
        return page

    def cached(self, tokens: Iterable[int]) -> int:
        """How many of a causal text's first tokens are in the pool."""
        page, count = self.root, 0
        for token in tokens:
            if (page, token) not in self._published:
                break
            page, count = self._published[page, token], count + 1
        return count

    def allocate(self, address: tuple[Page, Hashable] | None = None) -> Page:
        """A page for the next forward pass to write. The caller has checked that one is available."""
        if self._free:
            index = self._free.pop()
        elif self._untouched <= self.capacity and len(self._idle) < self._most_idle:
            index, self._untouched = self._untouched, self._untouched + 1
        else:
            index = self._evict()
        page = Page(index, 1, address)
        self.used += 1
        if address is not None:
            self._published[address] = page
        return page

    def publish(self, page: Page, address: tuple[Page, Hashable]) -> None:
        """Let others find a page that was private, unless another is already there."""
        if self._published.setdefault(address, page) is page:
            page.address = address

    def release(self, pages: Iterable[Page]) -> None:
        """Give back one reference to each. Children must come first, so that they are evicted first."""
        for page in pages:
            page.references -= 1
            if not page.references:
                self.used -= 1
                if page.address is None:
                    self._free.append(page.index)
                else:
                    self._idle[page] = None

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        assert page.address is not None
        del self._published[page.address]
        page.address = page.memo = None
        return page.index


# Lanes: each decoding sequence's keys and values side by side, so that attention reads them where they lie.
#
# The pool's pages are scattered, and gathering them in every step would move each key three times. So a
# decode step writes its new keys to its lane as well as to the pool, and only a column that a lane lacks is
# copied.

EMPTY = -1


class Lanes:
    def __init__(self) -> None:
        self.copied = self.allocations = 0  # columns, and calls of `resize`
        self._versions = np.zeros(0, np.int64)  # for each page, a number that no other write has had
        self._writes = self._writes_before_pass = 0
        self.resize(0, 0, [])

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    def resize(self, count: int, columns: int, like: Sequence[Tensor]) -> None:
        """Each of `layers` is [1 + count * columns, ...], and padding writes to its first row."""
        self.shape, self.allocations = (count, columns), self.allocations + 1
        self.layers: list[Tensor] = []  # the old ones go first
        self.layers = [layer.new_zeros(1 + self.size, *layer.shape[1:]) for layer in like]
        self._held = np.full(self.shape, EMPTY)  # the version in each column
        self._lanes: dict[Hashable, int] = {}  # of each owner
        self._is_dirty = False

    def first(self, layer: Tensor, count: int, columns: int) -> Tensor:
        """A view [count, columns, ...] of that many lanes of a layer."""
        row = layer.stride(0)
        return layer.as_strided(
            (count, columns, *layer.shape[1:]), (row * self.shape[1], *layer.stride()), row
        )

    def forget(self) -> None:
        """A masked column must hold finite numbers, and a failed pass may have left others."""
        self._is_dirty = True

    def note_written(self, pages: Sequence[int]) -> None:
        """Every forward pass calls this first."""
        needed = max(pages) + 1
        if needed > len(self._versions):
            self._versions = np.pad(self._versions, (0, needed))
        self._writes_before_pass, self._writes = self._writes, self._writes + len(pages)
        self._versions[pages] = np.arange(self._writes_before_pass, self._writes)

    def is_in_this_pass(self, pages: NDArray[np.int32]) -> NDArray[np.bool_]:
        return self._versions[pages] >= self._writes_before_pass

    def assign(self, owners: Sequence[Hashable]) -> list[int]:
        """A lane for each, among the first. An owner keeps its lane if it can."""
        kept = {
            owner: self._lanes[owner] for owner in owners if self._lanes.get(owner, len(owners)) < len(owners)
        }
        free = sorted(set(range(len(owners))).difference(kept.values()), reverse=True)
        self._lanes = {owner: kept[owner] if owner in kept else free.pop() for owner in owners}
        return list(self._lanes.values())

    def catch_up(self, pages: Sequence[NDArray[np.int32]], pool_layers: Sequence[Tensor]) -> None:
        """Give each lane those pages as its first columns. The pass itself writes the ones that it runs."""
        if self._is_dirty:
            torch._foreach_zero_(self.layers)
            self._held[:], self._is_dirty = EMPTY, False
        sources, targets = [], []
        for lane, wanted in enumerate(pages):
            held, versions = self._held[lane, : len(wanted)], self._versions[wanted]
            lacking = np.flatnonzero((held != versions) & (versions < self._writes_before_pass))
            sources.append(wanted[lacking])
            targets.append(1 + lane * self.shape[1] + lacking)
            held[:] = versions
        moves = np.stack([np.concatenate(sources), np.concatenate(targets)])
        if moves.size:
            self.copied += moves.shape[1]
            on: dict[torch.device, tuple[Tensor, ...]] = {}
            for lanes, stored in zip(self.layers, pool_layers, strict=True):
                if stored.device not in on:
                    on[stored.device] = to_device(moves, stored.device).unbind()
                source, target = on[stored.device]
                lanes.index_put_((target,), stored.index_select(0, source))
