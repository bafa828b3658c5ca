"""A single pass over a cache, as a job, so that the rows of a batch share it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bothways.decode.jobs import Job
from bothways.decode.queries import Layouts
from bothways.layout import NO_TARGET, Layout
from bothways.model.cache import Cache


def one_pass(
    tokens: list[int], positions: Tensor, sees: Tensor, wanted: Sequence[int], cache: Cache | None
) -> Job[Tensor]:
    """Log probabilities [wanted, vocabulary] at those of the slots."""
    slots = torch.tensor(wanted, dtype=torch.long)
    built = Layout(
        torch.tensor(tokens),
        positions,
        sees,
        slots,
        torch.full_like(slots, NO_TARGET),
        torch.zeros(len(slots)),
    )
    found: list[Tensor] = []
    yield [Layouts([built], lambda _, rows: found.append(rows), cache)]
    return found[0]
