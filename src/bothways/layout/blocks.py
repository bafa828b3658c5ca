"""Block diffusion's layout: causal between blocks, and unrestricted within one."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from bothways.layout.core import Layout


def block_of(positions: Tensor, size: int) -> Tensor:
    """BOS is block 0 alone, and the text's blocks count from 1."""
    return (positions + size - 1) // size


def blocks(
    tokens: Sequence[int],
    known: Collection[int],
    weights: Mapping[int, float],
    bos: int,
    mask: int,
    *,
    size: int,
    shift: bool,
) -> Layout:
    """[BOS] [clean x] [a noised copy of each block that has a token to predict], at the same positions.

    A clean block sees the clean blocks up to itself. A noised one sees itself and the clean blocks before
    it. Masks complete a last block that the text does not fill. With a shift, each token is predicted from
    the slot before it, which for a block's first token is the last clean slot of the block before.
    """
    numbers = sorted({index // size for index in weights})
    noised = [number * size + offset for number in numbers for offset in range(size)]
    clean = 1 + size * max(numbers, default=0)
    slot_of = {index: slot for slot, index in enumerate(noised, clean)}

    def predictor(index: int) -> int:
        return slot_of[index] if not shift else slot_of[index - 1] if index % size else index

    positions = torch.tensor([*range(clean), *(index + 1 for index in noised)])
    block, is_clean = block_of(positions, size), torch.arange(len(positions)) < clean
    clean_past = is_clean & (block < block[:, None])
    own_block = (block == block[:, None]) & (is_clean == is_clean[:, None])
    predicted = sorted(weights, key=predictor)
    return Layout(
        tokens=torch.tensor(
            [bos, *tokens[: clean - 1], *(tokens[i] if i in known else mask for i in noised)]
        ),
        positions=positions,
        sees=clean_past | own_block,
        slots=torch.tensor([*map(predictor, predicted)], dtype=torch.long),
        targets=torch.tensor([tokens[index] for index in predicted], dtype=torch.long),
        weights=torch.tensor([weights[index] for index in predicted], dtype=torch.float32),
    )
