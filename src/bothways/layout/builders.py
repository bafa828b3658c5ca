"""The layouts that every model can run: causal, a tree of continuations, and conditioning on copies."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bothways.layout.core import NO_TARGET, ROOT, Layout, Ranges


def causal_layout(tokens: Sequence[int], bos: int) -> Layout:
    """[BOS] [x], in which each slot attends to the slots up to itself and predicts the next token."""
    ids = torch.tensor([bos, *tokens])
    positions = torch.arange(len(ids))
    return Layout(
        tokens=ids,
        positions=positions,
        sees=Ranges.of(0, positions + 1),
        slots=positions[:-1],
        targets=ids[1:],
        weights=torch.ones(len(tokens)),
    )


def tree_layout(tokens: Sequence[int], positions: Sequence[int], parents: Sequence[int]) -> Layout:
    """Tree attention: each slot attends to itself and its ancestors, and every slot's logits are returned.

    `parents` has an entry for each cached slot and then for each new one: an earlier slot, or ROOT.
    """
    cached = len(parents) - len(tokens)
    masks: dict[int, int] = {ROOT: 0}  # each row of the mask as the bits of an integer, which extends cheaply
    for slot, parent in enumerate(parents):
        masks[slot] = masks[parent] | 1 << slot
    width = (len(parents) + 7) // 8
    packed = bytearray().join(masks[slot].to_bytes(width, "little") for slot in range(cached, len(parents)))
    rows = torch.frombuffer(packed, dtype=torch.uint8).view(len(tokens), width, 1)
    bits = rows & (1 << torch.arange(8, dtype=torch.uint8))
    return Layout.for_logits(tokens, positions, bits.bool().flatten(1)[:, : len(parents)], range(len(tokens)))


class AnchoredCopies:
    """Our variant of AC-GPT's layout, [copies of the given tokens] [BOS] [x], which needs no training.

    Pretrained models use their first token as an attention sink. So here BOS attends only to itself, the
    copies attend to BOS and to each other, and a slot of the text attends only to the copies ahead of it.
    With no copy ahead, that is the causal layout. BOS cannot see the copies, so if the first token is to be
    predicted, a second BOS slot does that.
    """

    def layout(self, tokens: Sequence[int], given: Collection[int], bos: int) -> Layout:
        """The whole layout, which predicts every token whose index is not given."""
        copied = sorted(given)
        evaluated = torch.tensor([i for i in range(len(tokens)) if i not in given], dtype=torch.long)
        first_bos, second_bos = len(copied), int(bool(copied) and 0 not in given)
        ids = torch.tensor([*(tokens[i] for i in copied), bos, *[bos] * second_bos, *tokens])
        positions = torch.tensor([*(i + 1 for i in copied), *[0] * second_bos, *range(len(tokens) + 1)])

        slot = torch.arange(len(ids))
        copies_behind = torch.searchsorted(positions[:first_bos], positions, right=True)
        first_copy = torch.where(slot == first_bos, first_bos, copies_behind * (slot > first_bos))
        first_of_text = slot.clamp(first_bos + 1, first_bos + 1 + second_bos)
        return Layout(
            tokens=ids,
            positions=positions,
            sees=Ranges.of(first_copy, first_bos + 1, first_of_text, slot + 1),
            slots=first_bos + second_bos + evaluated,
            targets=ids[first_bos + second_bos + 1 + evaluated],
            weights=torch.ones(len(evaluated)),
            copies=len(copied),
        )

    def prefix(self, given: Mapping[int, int], bos: int) -> Layout:
        """The part of that layout which is prefilled before the text. `given` maps an index to its token."""
        is_copy = torch.arange(len(given) + 1) < len(given)
        positions = [*(index + 1 for index in given), 0]
        layout = Layout.for_logits([*given.values(), bos], positions, is_copy[:, None] | ~is_copy, [])
        return layout.replace(copies=len(given))

    def continuation(self, body: Layout, cached_positions: Tensor) -> Layout:
        """Let a tree that grows from BOS attend to a KV cache that holds `prefix` and then its own slots.

        The tree's BOS is the second one: it attends to the copies, and nothing else attends to it.
        """
        copied, earlier = cached_positions.split([len(cached_positions) - body.cached, body.cached])
        to_copies = (copied > body.positions[:, None]) | (copied == 0)
        to_tree = body.sees & ((torch.cat([earlier, body.positions]) > 0) | (body.positions[:, None] == 0))
        return replace(body, sees=torch.cat([to_copies, to_tree], dim=1))


# Prefix sharing between whole layouts: those that begin alike are merged, and what they share runs once.
#
# Only a closed stretch can be shared, which is one that, with all before it, attends to nothing later.
# Finished blocks and shells are closed. Under full attention nothing is, short of the whole layout.

ADDED_SLOTS = 512  # beyond the first layout's; the attention mask is quadratic


@dataclass(frozen=True)
class Merged(Layout):
    """For each prediction of the original layouts in turn: its row of the logits, and its target."""

    rows: Tensor
    wanted: Tensor


def merged(layouts: Iterable[Layout]) -> Iterator[Merged]:
    group = _Group()
    for layout in layouts:
        stretches = list(_closed_stretches(layout))
        if group.size and not group.takes(stretches):
            yield group.layout()
            group = _Group()
        group.add(layout, stretches)
    if group.size:
        yield group.layout()


@dataclass(frozen=True)
class _Stretch:
    tokens: NDArray[np.int64]
    positions: NDArray[np.int64]
    sees: NDArray[np.bool_]  # [its slots, all the slots up to its end]

    @property
    def content(self) -> bytes:
        return self.tokens.tobytes() + self.positions.tobytes() + np.packbits(self.sees).tobytes()


def _closed_stretches(layout: Layout) -> Iterator[_Stretch]:
    tokens, positions, sees = layout.tokens.numpy(), layout.positions.numpy(), layout.sees.numpy()
    last_seen = len(layout) - 1 - sees[:, ::-1].argmax(1)
    ends = 1 + np.flatnonzero(np.maximum.accumulate(last_seen) <= np.arange(len(layout)))
    for start, end in pairwise([0, *ends]):
        yield _Stretch(tokens[start:end], positions[start:end], sees[start:end, :end])


class _Group:
    def __init__(self) -> None:
        self.size = self._room = 0
        self._starts: dict[tuple[int, bytes], int] = {}  # by the slot before a stretch, and its content
        self._stretches: list[tuple[_Stretch, list[int]]] = []  # each with the slots that its columns became
        self._predicting: list[int] = []
        self._targets: list[int] = []

    def takes(self, stretches: list[_Stretch]) -> bool:
        return self.size < self._room and (-1, stretches[0].content) in self._starts

    def add(self, layout: Layout, stretches: list[_Stretch]) -> None:
        places: list[int] = []
        for stretch in stretches:
            start = self._starts.setdefault((places[-1] if places else -1, stretch.content), self.size)
            places += range(start, start + len(stretch.tokens))
            if start == self.size:
                self.size += len(stretch.tokens)
                # A copy, or its whole layout's mask would stay in memory with it.
                copy = _Stretch(stretch.tokens, stretch.positions, stretch.sees.copy())
                self._stretches.append((copy, places.copy()))
        self._room = self._room or self.size + ADDED_SLOTS
        self._predicting += [places[slot] for slot in layout.slots.tolist()]
        self._targets += layout.targets.tolist()

    def layout(self) -> Merged:
        sees = np.zeros((self.size, self.size), dtype=bool)
        for stretch, places in self._stretches:
            sees[places[-len(stretch.tokens)] : places[-1] + 1, places] = stretch.sees
        slots, rows = torch.tensor(self._predicting, dtype=torch.long).unique(return_inverse=True)
        return Merged(
            tokens=torch.from_numpy(np.concatenate([stretch.tokens for stretch, _ in self._stretches])),
            positions=torch.from_numpy(np.concatenate([stretch.positions for stretch, _ in self._stretches])),
            sees=torch.from_numpy(sees),
            slots=slots,
            targets=torch.full_like(slots, NO_TARGET),
            weights=torch.zeros(len(slots)),
            rows=rows,
            wanted=torch.tensor(self._targets, dtype=torch.long),
        )
