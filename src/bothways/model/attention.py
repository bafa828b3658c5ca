"""The one attention function, which makes a stock model obey layouts.

A pass packs its layouts end to end in one row, so no matrix product is spent on padding. Only
attention tells them apart: it runs once a layout, on that layout's own mask and cache.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout as drop
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from bothways.layout import Layout
from bothways.model.cache import Cache
from bothways.model.stack import Stack
from bothways.model.static import StaticPlan

NAME = "bothways"
WORTH_GATHERING = 0.6


@dataclass(frozen=True)
class Attending:
    """What one layer's attention was given, for all the slots of a pass."""

    query: Tensor  # [1, heads, slots, width]
    key: Tensor  # [1, key heads, slots, width]
    value: Tensor
    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None

    def weights(self, query: Tensor, key: Tensor, bias: Tensor) -> Tensor:
        """[layouts, heads, slots, seen], from parts of its own queries and keys."""
        scores = query * self.scale @ for_each_head(key, query).mT
        if self.softcap is not None:
            scores = self.softcap * torch.tanh(scores / self.softcap)
        scores = (scores + bias).to(torch.promote_types(scores.dtype, torch.float32))
        if self.sinks is None:
            return scores.softmax(-1)
        # A sink is a learned score for looking at nothing: it takes weight and gives no value.
        sink_column = self.sinks.to(scores.dtype).view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sink_column], dim=-1).softmax(-1)[..., :-1]


def for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    sharers = query.shape[1] // shared.shape[1]
    return shared if sharers == 1 else shared.repeat_interleave(sharers, dim=1)


@dataclass
class Segment:
    """One layout's part of a packed pass."""

    layout: Layout
    cache: Cache | None = None
    _biases: dict[tuple[int | None, torch.device], Tensor] = field(default_factory=dict)

    @cached_property
    def columns(self) -> Tensor | None:
        """The slots that anything looks at, if much of the cache is abandoned branches of a search."""
        looked_at = self.layout.sees.any(0)
        return looked_at.nonzero()[:, 0] if looked_at.float().mean() < WORTH_GATHERING else None

    def visible(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values that go with `bias`, given the layout's own."""
        if self.cache is None:
            return keys, values
        keys, values = self.cache.write(layer, keys, values)
        if self.columns is None:
            return keys, values
        columns = self.columns.to(keys.device)
        return keys.index_select(2, columns), values.index_select(2, columns)

    def bias(self, window: int | None, like: Tensor) -> Tensor:
        """[slots, seen]: 0 where a slot may look and -inf elsewhere. Built once for all layers."""
        if (window, like.device) not in self._biases:
            sees, positions = self.layout.sees, self.layout.positions
            if window is not None:
                # Slot order means nothing in a layout, so the window goes by position.
                seen = positions if self.cache is None else torch.cat([self.cache.positions, positions])
                sees = sees & ((positions[:, None] - seen).abs() < window)
            if self.cache is not None and self.columns is not None:
                sees = sees[:, self.columns]
            bias = like.new_zeros(sees.shape).masked_fill_(~sees.to(like.device), -torch.inf)
            self._biases[window, like.device] = bias
        return self._biases[window, like.device]


@dataclass
class Plan:
    """What the attention function needs to know about a pass. It travels as a forward keyword."""

    segments: Sequence[Segment]
    collector: Callable[[Attending], None] | None = None  # called once a layer
    fused: bool = True  # the fused kernels have no second derivative
    windows: list[int | None] = field(default_factory=list)  # what each layer so far asked for
    _stacks: dict[torch.device, Stack | None] = field(default_factory=dict)

    def stack(self, device: torch.device) -> Stack | None:
        """The layouts as one padded batch, where one large call beats a small one for each."""
        if device not in self._stacks:
            lengths = [len(segment.layout) for segment in self.segments]
            is_uncached = all(segment.cache is None for segment in self.segments)
            pays = is_uncached and Stack.pays(lengths, device, self.fused)
            self._stacks[device] = Stack(lengths, device) if pays else None
        return self._stacks[device]


def attend(
    module: torch.nn.Module,
    query: Tensor,  # [1, heads, slots, width]
    key: Tensor,  # [1, key heads, slots, width]
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    plan: Plan | StaticPlan | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    if plan is None:
        raise TypeError("forward keywords do not reach its attention layers")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    given = Attending(query, key, value, scale, sliding_window, softcap, s_aux)
    fused = softcap is None and s_aux is None and (isinstance(plan, StaticPlan) or plan.fused)

    def attended(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        if not fused:
            return drop(given.weights(q, k, bias).to(v.dtype), dropout) @ for_each_head(v, q)
        # The CPU kernel shares key heads by itself; the others would fall back to a slow path.
        if not q.is_cpu:
            k, v = for_each_head(k, q), for_each_head(v, q)
        return scaled_dot_product_attention(q, k, v, bias, dropout, scale=scale, enable_gqa=q.is_cpu)

    if isinstance(plan, StaticPlan):
        return attended(query, *plan.visible(key, value, sliding_window)).transpose(1, 2).contiguous(), None
    layer = len(plan.windows)
    plan.windows.append(sliding_window)
    if plan.collector is not None:
        plan.collector(given)
    if len(plan.segments) == 1:  # decoding, in which each call costs more than its arithmetic
        [only] = plan.segments
        key, value = only.visible(layer, key, value)
        output = attended(query, key, value, only.bias(sliding_window, query))
        return output.transpose(1, 2).contiguous(), None
    if (stack := plan.stack(query.device)) is not None:
        bias = stack.bias(sliding_window, (segment.bias(sliding_window, query) for segment in plan.segments))
        return stack.packed(attended(stack.padded(query), stack.padded(key), stack.padded(value), bias)), None

    outputs = []
    lengths = [len(segment.layout) for segment in plan.segments]
    parts = (tensor.split_with_sizes(lengths, dim=2) for tensor in (query, key, value))
    for segment, q, k, v in zip(plan.segments, *parts, strict=True):
        k, v = segment.visible(layer, k, v)
        output = attended(q, k, v, segment.bias(sliding_window, q))
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1).contiguous(), None


def register() -> None:
    AttentionInterface.register(NAME, attend)
    # The plan carries the masks, so the model need not build one.
    AttentionMaskInterface.register(NAME, lambda **unused: None)
