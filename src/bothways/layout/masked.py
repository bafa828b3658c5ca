"""A masked language model's layout: everything sees everything, and hidden tokens are masks."""

from collections.abc import Collection, Sequence

import torch

from bothways.layout.core import Layout


def masked(
    tokens: Sequence[int], known: Collection[int], predicted: Sequence[int], bos: int, mask: int
) -> Layout:
    """[BOS] [x, masked where it is not known]. A mask predicts the token at its own position."""
    ids = torch.tensor([bos, *(token if i in known else mask for i, token in enumerate(tokens))])
    return Layout(
        tokens=ids,
        positions=torch.arange(len(ids)),
        sees=torch.ones(1, 1, dtype=torch.bool).expand(len(ids), len(ids)),
        slots=torch.tensor(predicted, dtype=torch.long) + 1,
        targets=torch.tensor([tokens[i] for i in predicted], dtype=torch.long),
        weights=torch.ones(len(predicted)),
    )
