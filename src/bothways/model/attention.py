"""Attention for packed layouts, registered with transformers' AttentionInterface.

A forward pass packs its layouts end to end in one row, so no matmul is spent on padding. Only attention tells
them apart, by each layout's own mask. This is the path of training, which has gradients and no KV cache.
Inference goes on to `paged.py`.

Layouts that are causal or full need no mask at all. Other short ones get a dense mask, which is built on the
device, and long ones go to `tiles.py`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from bothways.layout.core import ROOT, Layout, Ranges
from bothways.model import kernels
from bothways.model.device import to_device
from bothways.model.hooks import CurrentPass
from bothways.model.kernels import AttentionInputs, repeat_kv
from bothways.model.recurrent import Mixer, Paths

FEWEST_LAYOUTS = 4
LONGEST_ON_CPU = 48  # beyond this, a CPU loses more to the copies than it saves on calls
MOST_PADDING = 2
LONGEST_DENSE = 512  # a longer layout is run in tiles
NAME = "bothways"
HARMLESS_KEYWORDS = ("position_ids", "cache_position", "logits_to_keep")
DECLARED_WINDOW = "bothways_window"  # on a layer whose window is in the config alone


class PaddedBatch:
    """Packed sequences as a padded batch, for one attention call in place of many small ones."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        sizes, column = torch.tensor(lengths)[:, None], torch.arange(max(lengths))
        # Padding repeats a layout's last slot. Nothing attends to it, and its output is dropped.
        self._sources = to_device((sizes.cumsum(0) - sizes + column.minimum(sizes - 1)).flatten(), device)
        self._real = to_device((column < sizes).flatten().nonzero()[:, 0], device)
        self._shape = len(lengths), max(lengths)
        self._masks: dict[int | None, Tensor] = {}

    @staticmethod
    def pays(lengths: Sequence[int], device: torch.device, fused: bool) -> bool:
        return (
            len(lengths) >= FEWEST_LAYOUTS
            and len(lengths) * max(lengths) <= MOST_PADDING * sum(lengths)
            and (device.type != "cpu" or not fused or max(lengths) <= LONGEST_ON_CPU)
        )

    def padded(self, packed: Tensor) -> Tensor:
        """[1, heads, slots, width] -> [layouts, heads, longest, width]"""
        rows = packed[0].transpose(0, 1).index_select(0, self._sources)
        return rows.view(*self._shape, *rows.shape[1:]).transpose(1, 2)

    def packed(self, padded: Tensor) -> Tensor:
        """[layouts, heads, longest, width] -> [1, slots, heads, width]"""
        return padded.transpose(1, 2).flatten(0, 1).index_select(0, self._real)[None]

    def mask(self, window: int | None, masks: Iterable[Tensor]) -> Tensor:
        """[layouts, 1, longest, longest], from each layout's own. Built once for all layers."""
        if window not in self._masks:
            sequence_masks, (count, longest) = list(masks), self._shape
            stacked = sequence_masks[0].new_zeros(count, 1, longest, longest)
            for rows, mask in zip(stacked[:, 0], sequence_masks, strict=True):
                rows[: len(mask), : len(mask)] = mask
                rows[: len(mask), len(mask) :] = -torch.inf
            self._masks[window] = stacked
        return self._masks[window]


@dataclass
class SequenceInput:
    """One layout of a packed forward pass. Its masks are built once, for all layers."""

    layout: Layout
    _masks: dict[tuple[int | None, torch.device], Tensor] = field(default_factory=dict)
    _strips: dict[tuple[int | None, torch.device], list[kernels.Strip]] = field(default_factory=dict)

    @property
    def is_long(self) -> bool:
        return len(self.layout) > LONGEST_DENSE and self.layout.ranges is not None

    def pattern(self, window: int | None) -> Literal["causal", "full"] | None:
        """The plain pattern that it has, if any."""
        return self._pattern if self.window(window) is None else None

    def window(self, window: int | None) -> int | None:
        """The sliding window, unless the whole layout is within it."""
        return None if window is None or self._last_position < window else window

    def mask(self, window: int | None, like: Tensor) -> Tensor:
        """The additive mask [queries, keys], with -inf where a slot does not attend."""
        layout, device, window = self.layout, like.device, self.window(window)
        if (window, device) not in self._masks:
            if layout.ranges is None:
                sees = to_device(layout.sees, device)
            else:
                sees = Ranges(to_device(layout.ranges.bounds, device)).dense()
            if window is not None:
                # Slot order means nothing in a layout, so a sliding window goes by position id.
                positions = to_device(layout.positions, device)
                sees = sees & ((positions[:, None] - positions).abs() < window)
            self._masks[window, device] = like.new_full(sees.shape, -torch.inf).masked_fill_(sees, 0)
        return self._masks[window, device]

    def strips(self, window: int | None, like: Tensor) -> list[kernels.Strip]:
        layout, window = self.layout, self.window(window)
        if (window, like.device) not in self._strips:
            assert layout.ranges is not None
            self._strips[window, like.device] = kernels.strips(layout.ranges, layout.positions, window, like)
        return self._strips[window, like.device]

    @cached_property
    def _pattern(self) -> Literal["causal", "full"] | None:
        ranges = self.layout.ranges
        return (
            None if ranges is None else "causal" if ranges.is_causal else "full" if ranges.is_full else None
        )

    @cached_property
    def _last_position(self) -> int:
        return int(self.layout.positions.max())


@dataclass
class AttentionMetadata:
    """A forward pass of whole layouts, as its attention and recurrent layers need to know it."""

    sequences: Sequence[SequenceInput]
    collector: Callable[[AttentionInputs], None] | None = None  # called once a layer
    fused: bool = True  # the fused kernels have no second derivative
    choose_stops: Callable[[dict[int, int]], set[int]] | None = None  # by default, the runner's
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))  # the runner sets its own
    _paths: Paths | None = None
    _batches: dict[torch.device, PaddedBatch | None] = field(default_factory=dict)
    _block_masks: dict[tuple[int | None, torch.device], Any] = field(default_factory=dict)

    @cached_property
    def lengths(self) -> list[int]:
        return [len(sequence.layout) for sequence in self.sequences]

    @cached_property
    def positions(self) -> Tensor:
        return torch.cat([sequence.layout.positions for sequence in self.sequences])

    @cached_property
    def gate(self) -> Tensor:
        """[slots, 1]. It may be all 0, and a gated adapter then still gets a gradient."""
        adapted = torch.cat([sequence.layout.adapted for sequence in self.sequences])
        return to_device(adapted[:, None], self.device, torch.float32)

    def attend(self, given: AttentionInputs) -> Tensor:
        """[1, slots, heads, width]"""
        if self.collector is not None:
            self.collector(given)
        attention = PackedAttention(replace(given, needs_second_derivative=not self.fused), self)
        return attention.route()().contiguous()

    def mix(self, mixer: Mixer, inputs: Tensor) -> Tensor:
        """A recurrent layer's output [slots, width]."""
        if self._paths is None:
            assert self.choose_stops is not None
            parents: dict[int, int] = {}
            for sequence in self.sequences:
                local_parents, start = sequence.layout.parents, len(parents)
                parents |= enumerate(
                    torch.where(local_parents == ROOT, ROOT, local_parents + start).tolist(), start
                )
            self._paths = Paths(parents, self.choose_stops(parents), inputs.device, self.gate)
        return self._paths.run(mixer, inputs)

    def padded_batch(self, device: torch.device) -> PaddedBatch | None:
        """The layouts as one padded batch, where one large call beats a small one for each."""
        if device not in self._batches:
            pays = PaddedBatch.pays(self.lengths, device, self.fused)
            self._batches[device] = PaddedBatch(self.lengths, device) if pays else None
        return self._batches[device]

    def block_mask(self, window: int | None, device: torch.device) -> Any:
        """For flex attention over the whole row, in which packing only shifts each layout's ranges."""
        if (window, device) not in self._block_masks:
            layouts, starts = (
                [sequence.layout for sequence in self.sequences],
                accumulate(self.lengths, initial=0),
            )
            bounds = [
                layout.ranges.bounds + start
                for layout, start in zip(layouts, starts, strict=False)
                if layout.ranges
            ]
            self._block_masks[window, device] = kernels.block_mask(
                Ranges(torch.cat(bounds)), self.positions, window, device
            )
        return self._block_masks[window, device]


class PackedAttention:
    """One layer's attention. A route gives [1, slots, heads, width], and benchmarks/routes.py times each."""

    def __init__(self, given: AttentionInputs, metadata: AttentionMetadata) -> None:
        self._given, self._metadata = given, metadata
        self._inputs = given.query.to(given.value.dtype), given.key.to(given.value.dtype), given.value
        patterns = {self._pattern(sequence) for sequence in metadata.sequences}
        self._shared_pattern = patterns.pop() if len(patterns) == 1 else None

    def route(self) -> Callable[[], Tensor]:
        metadata, pattern = self._metadata, self._shared_pattern
        has_long = any(sequence.is_long for sequence in metadata.sequences)
        if pattern and len(set(metadata.lengths)) == 1:
            return self.as_rows
        if (pattern == "causal" or not has_long) and metadata.padded_batch(self._given.query.device):
            return self.padded
        if has_long and not pattern and self._suits_flex:
            return self.flex
        return self.one_by_one

    def as_rows(self) -> Tensor:
        count = len(self._metadata.sequences)
        query, key, value = (packed[0].unflatten(1, (count, -1)).transpose(0, 1) for packed in self._inputs)
        output = self._given.attended(query, key, value, None, self._shared_pattern == "causal")
        return output.transpose(1, 2).flatten(0, 1)[None]

    def padded(self) -> Tensor:
        given, batch = self._given, self._metadata.padded_batch(self._given.query.device)
        assert batch is not None
        masks = (sequence.mask(given.window, given.value) for sequence in self._metadata.sequences)
        mask = None if self._shared_pattern == "causal" else batch.mask(given.window, masks)
        query, key, value = map(batch.padded, self._inputs)
        return batch.packed(given.attended(query, key, value, mask, is_causal=mask is None))

    def flex(self) -> Tensor:
        given = self._given
        mask = self._metadata.block_mask(given.window, given.query.device)
        return kernels.flex(*self._inputs, mask, given.scale, given.softcap, given.sinks).transpose(1, 2)

    def one_by_one(self) -> Tensor:
        parts = (packed.split_with_sizes(self._metadata.lengths, dim=2) for packed in self._inputs)
        sequences = zip(self._metadata.sequences, *parts, strict=True)
        outputs = [self._alone(*sequence).transpose(1, 2) for sequence in sequences]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)

    def _pattern(self, sequence: SequenceInput) -> Literal["causal", "full"] | None:
        return sequence.pattern(self._given.window) if self._given.is_fused else None

    @property
    def _suits_flex(self) -> bool:
        (_, heads, _, width), value = self._given.query.shape, self._given.value
        return (
            self._metadata.fused
            and not self._given.dropout
            and all(sequence.layout.ranges for sequence in self._metadata.sequences)
            and kernels.flex_error(value.device, value.dtype, heads, value.shape[1], width) is None
        )

    def _alone(self, sequence: SequenceInput, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        given = self._given
        pattern = self._pattern(sequence)
        if pattern:
            return given.attended(q, k, v, None, pattern == "causal")
        if not sequence.is_long:
            return given.attended(q, k, v, sequence.mask(given.window, v))
        strips = sequence.strips(given.window, v)
        if kernels.suits_tiled_flash(given):
            output: Tensor = kernels.TiledFlash.apply(
                q, repeat_kv(k, q), repeat_kv(v, q), strips, given.scale
            )  # type: ignore[no-untyped-call]
            return output

        def attended(strip: kernels.Strip, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return given.attended(q[:, :, strip.queries], strip.keys_of(k), strip.keys_of(v), strip.mask(v))

        run = partial(checkpoint, attended, use_reentrant=False) if self._metadata.fused else attended
        return torch.cat([run(strip, q, k, v) for strip in strips], 2)


def attend(
    module: torch.nn.Module,
    query: Tensor,  # [1, heads, slots, width]
    key: Tensor,  # [1, key heads, slots, width]
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    for name, other in others.items():
        if isinstance(other, Tensor) and name not in HARMLESS_KEYWORDS:  # such as a bias, or a choice of keys
            raise TypeError(f"its attention takes {name}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    window = sliding_window or getattr(module, DECLARED_WINDOW, None)
    given = AttentionInputs(query, key, value, scale, window, softcap, s_aux, dropout)
    return CurrentPass.metadata.attend(given), None


def register() -> None:
    # With no mask function under this name, the model builds no mask. The current pass has ours.
    AttentionInterface.register(NAME, attend)
