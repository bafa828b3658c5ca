"""What each special route through attention saves, on the work that it is there for.

    python benchmarks/routes.py

Each line is the time of one attention layer without the route, over its time with it. The heads are
SmolLM2-135M's, or `tiny`'s for short rows. In training the time includes the backward pass.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any
from unittest.mock import patch

import torch
from measuring import parser_for, seconds, spread

from bothways import Block, Causal, Example, Layout
from bothways.methods.base import Method
from bothways.model import attention, kernels
from bothways.model.attention import AttentionMetadata, PackedAttention, SequenceInput
from bothways.model.device import choose_device
from bothways.model.kv_cache import Footprint
from bothways.model.paged import Costs, PagedMetadata, PagedSequence, grouped_batch

HEADS, KEY_HEADS, WIDTH = 9, 3, 64
TINY = 4, 4, 16
DEVICE = choose_device(None)
COSTS = Costs.of(Footprint(1, 2 * KEY_HEADS * WIDTH, 4 * HEADS * WIDTH), DEVICE, torch.float32)


def inputs(slots: int, sizes: tuple[int, int, int] = (HEADS, KEY_HEADS, WIDTH)) -> kernels.AttentionInputs:
    query_heads, key_heads, width = sizes
    query, key, value = (
        torch.randn(1, heads, slots, width, device=DEVICE, requires_grad=True)
        for heads in (query_heads, key_heads, key_heads)
    )
    return kernels.AttentionInputs(query, key, value, width**-0.5, None, None, None)


def laid_out(method: Method, lengths: list[int]) -> list[Layout]:
    return [method.layouts(Example([2] * length, 0, 0, 1), Random(0))[0] for length in lengths]


def training(layouts: list[Layout]) -> float:
    metadata = AttentionMetadata([SequenceInput(layout) for layout in layouts])
    given = inputs(metadata.slots) if len(layouts) == 1 else inputs(metadata.slots, TINY)
    return fastest(lambda: metadata.attend(given).sum().backward())  # type: ignore[no-untyped-call]


@torch.no_grad()
def inference(queries: int, columns: int, costs: Costs = COSTS) -> float:
    own = range(columns - queries, columns)
    sequence = PagedSequence.of_text([2] * queries, own, [slot + 1 for slot in own], range(1, columns + 1))
    batch, given = grouped_batch([sequence], [columns], costs), inputs(queries)
    pool = [torch.randn(columns + 1, KEY_HEADS, 2 * WIDTH, device=DEVICE)] * 8
    metadata = PagedMetadata(batch.shape, torch.from_numpy(batch.values).to(DEVICE), pool, columns + 1)
    return fastest(lambda: metadata.attend(given))


def fastest(work: Callable[[], object]) -> float:
    return min(seconds(work) for _ in range(3))


def without(work: Callable[[], float], *replacement: Any) -> float:
    with patch.object(*replacement):
        return work()


def main() -> None:
    parser_for(__doc__).parse_args()
    rows, short, long = (
        partial(training, laid_out(*case))
        for case in ((Causal(), [15] * 32), (Block(), [*range(8, 20)] * 4), (Block(), [1024]))
    )
    step = partial(inference, 1, 2048)
    one_by_one = PackedAttention.one_by_one
    cases: dict[str, tuple[Callable[[], float], Callable[[], float]]] = {
        "equal rows as a batch": (
            rows,
            partial(without, rows, PackedAttention, "as_rows", PackedAttention.padded),
        ),
        "short layouts padded": (short, partial(without, short, PackedAttention, "padded", one_by_one)),
        "tiles for a long layout": (long, partial(without, long, attention, "LONGEST_DENSE", 2**30)),
        "the flash kernel on tiles": (
            long,
            partial(without, long, kernels, "suits_tiled_flash", lambda _: False),
        ),
        "pages read in place": (step, partial(step, replace(COSTS, reads_in_place=False))),
    }
    for name, (usual, other) in cases.items():
        print(f"{name}: {spread([other() / usual() for _ in range(3)])} times as fast", flush=True)


if __name__ == "__main__":
    main()
