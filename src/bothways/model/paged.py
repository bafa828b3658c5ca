"""Attention over the KV pool, for a whole batch of sequences in a few calls.

Each layer first writes the keys and values of all the batch's tokens to their pages. It then gathers the
pages of each group of similar sequences into a padded batch, and makes one attention call for the group.
Because writing comes first, a sequence can attend to pages that another one computes in the same pass.

The host describes a batch in one array of integers, and the device builds the masks from that.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bothways.layout.core import ROOT, last_before
from bothways.model.kernels import AttentionInputs
from bothways.model.kv_cache import SCRATCH, Footprint, KVPool
from bothways.model.recurrent import Mixer, PagedRecurrence

Integers = NDArray[np.int32]

NO_END = np.iinfo(np.int32).max
TILE = 256  # a long run of queries is cut into tiles, which skip the columns that they cannot reach
ALIGNMENT = 16  # of a mask's rows, without which CUDA's kernel pads the mask again in every layer
MOST_GROUPS = 4
GATHER_COST = 8  # gathering a column takes about as long as attending to it from this many queries
FEWEST_COLUMNS = 128


@dataclass(slots=True)
class PagedSequence:
    """The tokens that one sequence runs in a forward pass (queries), and the pages they attend to (columns).

    A query attends to a column if `opens <= rank < closes`. In a text, a column opens at its own slot and
    never closes, and a query's rank is the last slot that it may attend to. In a tree, ranks are depth-first
    numbers and a column spans its subtree. Any other mask is given in `dense`.
    """

    tokens: Integers  # [queries]
    query_columns: Integers  # [queries]: the column of each
    ranks: Integers  # [queries]
    columns: Integers  # [4, columns]: the page, its position id, opens and closes
    dense: NDArray[np.bool_] | None = None  # [queries, columns]
    padded_to: int = 0  # for a decode step, the fixed number of queries that it may be padded to
    owner: Hashable = None  # and whose step it is

    @staticmethod
    def of_text(
        tokens: Any, query_columns: Any, horizons: Any, pages: Any, positions: Any = None
    ) -> "PagedSequence":
        """Each query attends to the first `horizon` columns."""
        columns = np.empty((4, len(pages)), np.int32)
        columns[0], columns[2], columns[3] = pages, np.arange(len(pages)), NO_END
        columns[1] = columns[2] if positions is None else positions
        return PagedSequence(integers(tokens), integers(query_columns), integers(horizons) - 1, columns)

    @staticmethod
    def of_mask(
        tokens: Any, mask: NDArray[np.bool_], pages: Any, positions: Any, query_columns: Any = None
    ) -> "PagedSequence":
        """By default the queries are the last columns, as in a Layout."""
        slots, horizons = np.arange(len(pages)), mask.sum(1)
        query_columns = slots[-len(mask) :] if query_columns is None else query_columns
        sequence = PagedSequence.of_text(tokens, query_columns, horizons, pages, positions)
        if not np.array_equal(mask, slots < horizons[:, None]):
            sequence.dense = mask
        return sequence

    def mask(self) -> NDArray[np.bool_]:
        """[queries, columns]"""
        ranks = self.ranks[:, None]
        return (self.columns[2] <= ranks) & (ranks < self.columns[3]) if self.dense is None else self.dense

    def parents(self) -> dict[int, int]:
        """The parent of each query's page, by the rule of `Layout.parents`."""
        pages, columns = self.columns[0], last_before(self.mask(), self.query_columns)
        is_root = (columns == ROOT) | (self.columns[1, self.query_columns] == 0)
        return dict(
            zip(
                pages[self.query_columns].tolist(),
                np.where(is_root, ROOT, pages[columns]).tolist(),
                strict=True,
            )
        )

    @property
    def is_uniform(self) -> bool:
        """Whether all its queries attend to the same columns."""
        return self.dense is None and (len(self.ranks) == 1 or bool((self.ranks == self.ranks[0]).all()))

    def tiles(self) -> Iterator["PagedSequence"]:
        if len(self.tokens) <= TILE or self.is_uniform:
            yield self
            return
        for start in range(0, len(self.tokens), TILE):
            yield self.part(slice(start, start + TILE))

    def part(self, rows: slice) -> "PagedSequence":
        """These queries, with only the columns that they attend to."""
        columns, ranks = self.query_columns[rows], self.ranks[rows]
        if self.dense is None:
            reached = (self.columns[2] <= ranks.max()) & (ranks.min() < self.columns[3])
        else:
            reached = self.dense[rows].any(0)
        reached[columns] = True
        dense = None if self.dense is None else self.dense[rows][:, reached]
        columns = integers(reached.cumsum()[columns] - 1)
        return PagedSequence(self.tokens[rows], columns, ranks, self.columns[:, reached], dense)


def integers(values: Any) -> Integers:
    return np.asarray(values, dtype=np.int32)


class Group(NamedTuple):
    """The shape of one attention call."""

    sequences: int
    queries: int
    columns: int
    ranks: int  # 1 if each sequence's queries share a row of the mask, and otherwise as many as the queries
    is_dense: bool = False
    first_page: int | None = None  # if it is one sequence on consecutive pages, which need no gathering

    def sizes(self) -> list[int]:
        """Of its ranks, its queries' positions, its columns and its dense mask, in 32-bit integers."""
        count, queries, columns = self.sequences, self.queries, self.columns
        dense = count * queries * columns // 4 * self.is_dense
        return [count * self.ranks, count * queries, 4 * count * columns, dense]


class BatchShape(NamedTuple):
    tokens: int
    rows: int  # of logits
    groups: tuple[Group, ...]
    is_adapted: bool = False  # whether a gated adapter acts on any token
    in_lanes: bool = False  # whether its one group reads the pool's lanes, and gathers nothing

    @property
    def padded(self) -> int:
        return sum(group.sequences * group.queries for group in self.groups)


@dataclass(frozen=True)
class PagedBatch:
    """A forward pass, as a shape and one array that `PagedMetadata` takes apart again on the device."""

    shape: BatchShape
    values: Integers

    @property
    def pages(self) -> Integers:
        """Of its tokens, in the order that they run."""
        return self.values[2 * self.shape.tokens : 3 * self.shape.tokens]


@dataclass(frozen=True)
class Costs:
    """What decides how sequences are grouped on a device."""

    call: float  # one more attention call costs as much as this many pairs of a query and a column
    most_columns: int  # in one call, since their keys and values are copied
    reads_in_place: bool = False  # whether consecutive pages may be used as they are, with no padding
    rounds_shapes: bool = False  # where a kernel is prepared or kept for each shape

    @staticmethod
    def of(footprint: Footprint, device: torch.device, dtype: torch.dtype) -> "Costs":
        is_cpu = device.type == "cpu"
        # On a CPU, a copy that stays in the processor's cache is worth the extra calls.
        operations, size = (1e7, 2**22) if is_cpu else (1e10, 2**30)
        layers = max(1, footprint.attention_layers)
        columns = layers * size // max(1, footprint.keys_and_values * dtype.itemsize)
        return Costs(layers * operations / max(1, footprint.pair_operations), columns, is_cpu, not is_cpu)


def grouped_batch(
    sequences: Iterable[PagedSequence], rows: Sequence[int], costs: Costs, adapted: Collection[int] = ()
) -> PagedBatch:
    """`rows` are the pages of the tokens whose logits are wanted, and `adapted` those under the adapter."""
    tiles = [tile for sequence in sequences for tile in sequence.tiles()]
    tiles.sort(
        key=lambda sequence: (
            sequence.dense is None,
            -len(sequence.tokens).bit_length(),
            -sequence.columns.shape[1],
        )
    )
    allowed = costs.call
    while (found := _grouped(tiles, allowed, costs.most_columns))[1] >= MOST_GROUPS:
        allowed *= 2
    groups = [_group_of(members, costs) for members in found[0]]
    tokens = np.concatenate([tile.tokens for tile in tiles])
    pages, positions = np.concatenate([tile.columns[:2, tile.query_columns] for tile in tiles], axis=1)
    shape = BatchShape(len(tokens), max(1, len(rows)), tuple(groups), bool(adapted))
    parts = [tokens, positions, pages, _places(pages, rows, shape.rows), _gate(pages, adapted)]
    if shape.padded > shape.tokens:
        # A spare sequence has no tokens of its own.
        spares = (group.sequences - len(members) for members, group in zip(found[0], groups, strict=True))
        lengths = np.concatenate(
            [
                [len(member.tokens) for member in members] + [0] * spare
                for members, spare in zip(found[0], spares, strict=True)
            ]
        )
        widths = np.repeat([group.queries for group in groups], [group.sequences for group in groups])
        within = np.arange(shape.padded) - np.repeat(widths.cumsum() - widths, widths)
        last = np.repeat(lengths - 1, widths)
        # Padding repeats a sequence's last query, and its output is dropped.
        parts += [np.repeat(lengths.cumsum() - lengths, widths) + np.minimum(within, last)]
        parts += [np.flatnonzero(within <= last)]
    for members, group in zip(found[0], groups, strict=True):
        parts += _described(members, group)
    values = np.concatenate(parts, axis=None, dtype=np.int32, casting="same_kind")
    return PagedBatch(shape, values)


def fixed_batch(
    sequences: Sequence[PagedSequence],
    rows: Sequence[int],
    adapted: Collection[int],
    shape: BatchShape,
    stride: int,
) -> PagedBatch:
    """Decode steps, padded to a shape of one group. Spare queries and sequences write to the scratch page.

    In lanes, each sequence is in the lane of its own place, and a lane has `stride` columns.
    """
    [group] = shape.groups
    tokens, positions, pages, in_lanes = np.full((4, group.sequences, group.queries), SCRATCH, np.int32)
    for place, sequence in enumerate(sequences):
        queries = place, slice(len(sequence.tokens))
        tokens[queries], in_lanes[queries] = sequence.tokens, 1 + place * stride + sequence.query_columns
        pages[queries], positions[queries] = sequence.columns[:2, sequence.query_columns]
    parts = [tokens, positions, pages, _places(pages.ravel(), rows, shape.rows), _gate(pages, adapted)]
    parts += [in_lanes] if shape.in_lanes else []
    return PagedBatch(shape, np.concatenate(parts + _described(sequences, group), axis=None))


def _gate(pages: Integers, adapted: Collection[int]) -> Integers:
    return integers([page in adapted for page in pages.ravel().tolist()] if adapted else [])


def _grouped(
    tiles: list[PagedSequence], allowed: float, most_columns: int
) -> tuple[list[list[PagedSequence]], int]:
    """Neighbours share a call until their padding costs more than `allowed`. Also counts those splits."""
    groups: list[list[PagedSequence]] = []
    queries = columns = useful = splits = 0
    for tile in tiles:
        its_queries, its_columns = len(tile.tokens), tile.columns.shape[1]
        queries, columns = max(queries, its_queries), max(columns, its_columns)
        alone = (its_queries + GATHER_COST) * its_columns
        useful += alone
        count = len(groups[-1]) + 1 if groups else 0
        is_wasteful = count * (queries + GATHER_COST) * columns - useful > allowed
        is_alike = bool(groups) and (tile.dense is None) == (groups[-1][0].dense is None)
        if is_wasteful or not is_alike or count * columns > most_columns:
            groups.append([])
            queries, columns, useful, splits = its_queries, its_columns, alone, splits + is_wasteful
        groups[-1].append(tile)
    return groups, splits


def _group_of(members: Sequence[PagedSequence], costs: Costs) -> Group:
    queries, pages = max(len(member.tokens) for member in members), members[0].columns[0]
    ranks = 1 if all(member.is_uniform for member in members) else queries
    is_dense = members[0].dense is not None
    if costs.reads_in_place and len(members) == 1 and not is_dense and (np.diff(pages) == 1).all():
        return Group(1, queries, len(pages), ranks, first_page=int(pages[0]))
    columns = _rounded_up(max(member.columns.shape[1] for member in members), ALIGNMENT)
    if costs.rounds_shapes:
        count, queries = power_of_two(len(members)), power_of_two(queries)
        queries *= 1 if queries.bit_length() % 2 or queries > TILE else 2  # a power of four
        return Group(
            count, queries, max(FEWEST_COLUMNS, power_of_two(columns)), 1 if ranks == 1 else queries, is_dense
        )
    return Group(len(members), queries, columns, ranks, is_dense)


def _described(members: Sequence[PagedSequence], group: Group) -> list[Integers]:
    """The arrays that `Group.sizes` lists."""
    count, queries = group.sequences, group.queries
    ranks, positions = np.empty((count, group.ranks), np.int32), np.empty((count, queries), np.int32)
    columns = np.zeros((4, count, group.columns), np.int32)
    dense = np.zeros((count, queries, group.columns) if group.is_dense else 0, np.bool_)
    for place, member in enumerate([*members, *[members[0]] * (count - len(members))]):
        length, width = len(member.tokens), member.columns.shape[1]
        # A masked column must still hold finite numbers, so padding repeats one of the sequence's own pages.
        columns[0, place, width:] = member.columns[0, 0]
        columns[:, place, :width] = member.columns
        ranks[place, :length], positions[place, :length] = (
            member.ranks[: group.ranks],
            member.columns[1, member.query_columns],
        )
        if length < queries:
            ranks[place, length:], positions[place, length:] = member.ranks[-1], positions[place, length - 1]
        if member.dense is not None:
            dense[place, :length, :width], dense[place, length:, :width] = member.dense, member.dense[-1]
    return [ranks, positions, columns, dense.view(np.int32)]


def _places(pages: Integers, rows: Sequence[int], count: int) -> Integers:
    """Where the token of each of those pages is in the batch, padded to `count`."""
    order, places = pages.argsort(), np.zeros(count, np.int32)
    places[: len(rows)] = order[pages.searchsorted(integers(rows), sorter=order)]
    return places


def _rounded_up(count: int, unit: int) -> int:
    return count + -count % unit


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


class _OnDevice:
    """A batch's array on one device, taken apart, with the masks that have been built from it."""

    def __init__(self, shape: BatchShape, values: Tensor) -> None:
        self.is_ragged = is_ragged = shape.padded > shape.tokens
        gate, lanes = (shape.tokens if is_given else 0 for is_given in (shape.is_adapted, shape.in_lanes))
        ragged = [shape.padded, shape.tokens] if is_ragged else [0, 0]
        head = [shape.tokens, shape.tokens, shape.tokens, shape.rows, gate, lanes, *ragged]
        sizes = [size for group in shape.groups for size in group.sizes()]
        indices, *self._parts = values.split_with_sizes([sum(head), *sizes])
        (
            self.tokens,
            self.positions,
            self.pages,
            self.rows,
            adapted,
            self.in_lanes,
            self.sources,
            self.real,
        ) = indices.long().split_with_sizes(head)
        self.gate = adapted[:, None].float() if shape.is_adapted else None
        self._groups = shape.groups
        self.columns = [
            self._parts[4 * number + 2].view(4, group.sequences, 1, 1, group.columns).unbind()
            for number, group in enumerate(shape.groups)
        ]
        self.gathered = [columns[0].reshape(-1) for columns in self.columns]
        self._masks: dict[tuple[int, int | None, int], Tensor] = {}

    def mask(self, number: int, window: int | None, repeats: int, dtype: torch.dtype) -> Tensor:
        """A group's additive mask [sequences, 1, queries * repeats or 1, columns], built once."""
        if (number, window, repeats) not in self._masks:
            count, queries, width, _, is_dense, _ = self._groups[number]
            ranks, positions, _, dense = self._parts[4 * number : 4 * number + 4]
            _, seen, opens, closes = self.columns[number]
            if is_dense:
                visible = dense.view(torch.bool).view(count, 1, queries, width)
            else:
                ranks = ranks.view(count, 1, -1, 1)
                visible = (opens <= ranks) & (ranks < closes)
            if window is not None:  # the order of slots means nothing, so a window goes by position id
                visible = visible & ((positions.view(count, 1, queries, 1) - seen).abs() < window)
            mask = torch.full_like(visible, -torch.inf, dtype=dtype).masked_fill_(visible, 0)
            is_shared = mask.shape[2] == 1 or repeats == 1
            self._masks[number, window, repeats] = mask if is_shared else mask.repeat_interleave(repeats, 2)
        return self._masks[number, window, repeats]


class PagedMetadata:
    """What attention and recurrent layers need for a `PagedBatch`. Nothing here waits for the device."""

    def __init__(
        self, shape: BatchShape, values: Tensor, pool: KVPool, recurrence: PagedRecurrence | None = None
    ) -> None:
        """The pool is given storage for each layer that it lacks."""
        self._shape, self._values, self._layers, self._pages = shape, values, pool.layers, pool.rows
        self._lanes, self._layer, self._recurrence = pool.lanes, 0, recurrence
        self.inputs = _OnDevice(shape, values)
        self.positions, self.gate = self.inputs.positions, self.inputs.gate
        self._on = {values.device: self.inputs}  # the layers of a large model may be on several

    def attend(self, given: AttentionInputs) -> Tensor:
        """[1, tokens, heads, width]"""
        shape, inputs = self._shape, self._inputs_on(given.query.device)
        new = torch.cat([given.key.transpose(1, 2), given.value.transpose(1, 2)], -1)[0]
        stored = self._stored(new)
        if shape.in_lanes:
            stored = _written(self._lanes.layers[self._layer - 1], inputs.in_lanes, new)
        queries, is_ragged = given.query.transpose(1, 2), inputs.is_ragged
        if is_ragged:
            queries = queries.index_select(1, inputs.sources)
        if len(shape.groups) == 1:
            output = self._attend(given, queries, stored, inputs, 0)
        else:
            ends = list(accumulate(group.sequences * group.queries for group in shape.groups))
            parts = enumerate(queries.tensor_split(ends[:-1], 1))
            output = torch.cat([self._attend(given, part, stored, inputs, at) for at, part in parts], 1)
        return output.index_select(1, inputs.real) if is_ragged else output

    def mix(self, mixer: Mixer, inputs: Tensor) -> Tensor:
        """A recurrent layer's output [tokens, width]."""
        assert self._recurrence is not None
        return self._recurrence.mix(mixer, inputs, self._stored(inputs))

    def _inputs_on(self, device: torch.device) -> _OnDevice:
        if device not in self._on:
            self._on[device] = _OnDevice(self._shape, self._values.to(device, non_blocking=True))
        return self._on[device]

    def _stored(self, new: Tensor) -> Tensor:
        """The next layer's storage, with these rows written to the batch's pages."""
        if self._layer == len(self._layers):
            self._layers.append(new.new_empty(self._pages, *new.shape[1:]))
        self._layer += 1
        return _written(self._layers[self._layer - 1], self._inputs_on(new.device).pages, new)

    def _attend(
        self, given: AttentionInputs, queries: Tensor, stored: Tensor, inputs: _OnDevice, number: int
    ) -> Tensor:
        count, length, columns, *_, first = self._shape.groups[number]
        heads, width, key_heads = queries.shape[2], queries.shape[3], stored.shape[1]
        repeats = heads // key_heads
        if self._shape.in_lanes:
            pages = self._lanes.first(stored, count, columns)
        elif first is not None:
            pages = stored[None, first : first + columns]
        else:
            pages = stored.index_select(0, inputs.gathered[number]).view(count, columns, key_heads, -1)
        keys, values = pages.transpose(1, 2).split_with_sizes([width, stored.shape[2] - width], -1)
        # The query heads that share a key head become more queries of it, so that no key is repeated.
        if length > 1:
            queries = queries.reshape(count, length, key_heads, repeats, width).transpose(1, 2)
        queries = queries.reshape(count, key_heads, length * repeats, width)

        if given.sinks is not None:
            given = replace(given, sinks=given.sinks.view(key_heads, -1).repeat(1, length))
        output = given.attended(
            queries, keys, values, inputs.mask(number, given.window, repeats, queries.dtype)
        )
        if length > 1:
            output = output.unflatten(2, (length, repeats)).transpose(1, 2)
        return output.reshape(1, count * length, heads, -1).contiguous()


def _written(storage: Tensor, rows: Tensor, new: Tensor) -> Tensor:
    # On MPS, index_copy_ may visit the whole destination.
    return storage.index_put_((rows,), new) if new.is_mps else storage.index_copy_(0, rows, new)
