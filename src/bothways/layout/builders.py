"""The layouts that every model can run: causal, full, a tree of continuations, and conditioning on copies."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from bothways.layout.compact import Ranges
from bothways.layout.core import ROOT, Layout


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


def full_layout(tokens: Sequence[int], slots: Sequence[int] = ()) -> Layout:
    """Each slot attends to every slot. It asks for the logits of some."""
    ends = torch.full((len(tokens),), len(tokens))
    return Layout.for_logits(tokens, range(len(tokens)), Ranges.of(0, ends), slots)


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
    """Our variant of AC-GPT's layout, [copies of the given tokens] [BOS] [x], which may need no training.

    Most models use their first token as an attention sink. So here BOS attends only to itself, the copies
    attend to BOS and to each other, and a slot of the text attends only to the copies ahead of it.
    With no copy ahead, that is the causal layout. BOS cannot see the copies, so if the first token is to be
    predicted, a second BOS slot does that.
    """

    def layout(self, tokens: Sequence[int], given: Collection[int], bos: int) -> Layout:
        """The whole layout, which predicts every token whose index is not given."""
        copied = sorted(given)
        evaluated = torch.tensor([i for i in range(len(tokens)) if i not in given], dtype=torch.long)
        first_bos = len(copied)
        second_bos = int(bool(copied) and 0 not in given)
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
