"""AC-GPT (arXiv 2606.14943): any conditional of a text, in one causal forward pass.

Copies of the given tokens x_c go before the text, at their original positions, so that every slot can attend
to them. The text itself stays causal, and the next-token loss falls on the other tokens x_e:

    log p(x_e | x_c) = sum over t in e of log p(x_t | x_<t, copies of x_c)

The given tokens in the text cannot stand in for the copies. They have attended to the tokens before them, and
would leak those back to the slots that must predict them.

The paper's attention mask is `PaperCopies`. The default is our variant, `AnchoredCopies`, which stock models
use too. The model stays causal, so it generates with the ordinary sampler.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from random import Random
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from bothways.config import TrainSettings
from bothways.errors import BothwaysError
from bothways.layout.builders import AnchoredCopies
from bothways.layout.core import Layout, Ranges
from bothways.methods.base import Causal, Method
from bothways.methods.batch import Example

MOST_GIVEN = 0.6
GAP_TOKENS = 1, 8
BETWEEN_GAPS = 4, 16
INFILL_SHARE = 0.1, 0.3
PREFIX_SHARE = 0.2, 0.8


class PaperCopies(AnchoredCopies):
    """[copies of x_c] [BOS] [x]. Copies attend to each other. The rest attends to them all, and causally."""

    def layout(self, tokens: Sequence[int], given: Collection[int], bos: int) -> Layout:
        copied = sorted(given)
        evaluated = torch.tensor([i for i in range(len(tokens)) if i not in given], dtype=torch.long)
        slot = torch.arange(len(copied) + 1 + len(tokens))
        return Layout(
            tokens=torch.tensor([*(tokens[i] for i in copied), bos, *tokens]),
            positions=torch.tensor([*(i + 1 for i in copied), *range(len(tokens) + 1)]),
            sees=Ranges.of(0, (slot + 1).clamp(min=len(copied))),
            slots=len(copied) + evaluated,
            targets=torch.tensor(tokens, dtype=torch.long)[evaluated],
            weights=torch.ones(len(evaluated)),
            copies=len(copied),
        )

    def prefix(self, given: Mapping[int, int], bos: int) -> Layout:
        mask = torch.ones(len(given), len(given), dtype=torch.bool)
        layout = Layout.for_logits(list(given.values()), [i + 1 for i in given], mask, [])
        return layout.replace(copies=len(given))

    def continuation(self, body: Layout, cached_positions: Tensor) -> Layout:
        to_copies = torch.ones(len(body), len(cached_positions) - body.cached, dtype=torch.bool)
        return replace(body, sees=torch.cat([to_copies, body.sees], dim=1))


def sample_blocks(length: int, rng: Random, most_given: float = MOST_GIVEN) -> set[int]:
    """The paper's training query: a uniform number of tokens, in a uniform number of random blocks."""
    count = rng.randint(0, min(int(most_given * length), length - 1))
    if count == 0:
        return set()
    sizes = [1] * rng.randint(1, count)
    for _ in range(count - len(sizes)):
        sizes[rng.randrange(len(sizes))] += 1
    # Stars and bars: line up the other tokens and the blocks, and choose which places are blocks.
    places = sorted(rng.sample(range(length - count + len(sizes)), len(sizes)))
    return {
        place - earlier + index
        for earlier, (place, size, end) in enumerate(zip(places, sizes, accumulate(sizes), strict=True))
        for index in range(end - size, end)
    }


def sample_infill(length: int, rng: Random) -> set[int]:
    """The paper's infilling query: a prefix and a suffix that together are 10 to 30% of the text."""
    count = min(round(length * rng.uniform(*INFILL_SHARE)), length - 1)
    prefix = round(count * rng.uniform(*PREFIX_SHARE))
    return {*range(prefix), *range(length - count + prefix, length)}


def sample_short_gaps(length: int, rng: Random) -> set[int]:
    """Our query, which is what `fill` asks: all is given but gaps of 1 to 8 tokens, 4 to 16 tokens apart."""
    given = set(range(length))
    start = rng.randint(0, BETWEEN_GAPS[1])
    while (end := start + rng.randint(*GAP_TOKENS)) + BETWEEN_GAPS[0] <= length:
        given -= set(range(start, end))
        start = end + rng.randint(*BETWEEN_GAPS)
    return given if len(given) < length else given - {rng.randrange(length)}


def with_prompt(example: Example, chosen: set[int]) -> tuple[set[int], list[int]]:
    """Add the prompts to a choice among the responses' tokens. Return the given indices, and the others."""
    others = [index for at, index in enumerate(example.predicted) if at not in chosen]
    return set(range(len(example.tokens))).difference(others), others


@dataclass(frozen=True)
class ConditionalMethod(Method):
    """A method that trains on those random queries: AC-GPT, and the baselines that it is compared with."""

    most_given: Annotated[float, Field(ge=0, le=1)] = MOST_GIVEN
    # The fractions of queries that are short gaps, and that give nothing. Both are 0 in the paper.
    short_gaps: Annotated[float, Field(ge=0, le=1)] = 0.1
    unconditional: Annotated[float, Field(ge=0, le=1)] = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.short_gaps + self.unconditional > 1:
            raise BothwaysError("short_gaps and unconditional are shares of one whole", "lower one of them")

    def sample_query(self, example: Example, rng: Random) -> tuple[set[int], list[int]]:
        """Draw the indices that are given. Return them, and the indices to predict."""
        length, kind = len(example.predicted), rng.random()
        if kind < self.unconditional:
            return with_prompt(example, set())
        if kind < self.unconditional + self.short_gaps:
            return with_prompt(example, sample_short_gaps(length, rng))
        return with_prompt(example, sample_blocks(length, rng, self.most_given))


@dataclass(frozen=True)
class ACGPT(ConditionalMethod):
    name = "acgpt"
    takes_several_turns = True

    layout: Literal["anchored", "paper"] = "anchored"
    # Whether an example that gives nothing of its response still has copies of its prompt.
    copy_prompt: bool = field(default=False, kw_only=True)
    # Which slots a LoRA adapter acts on. With "copies", left-to-right prediction stays the base model's.
    adapter: Literal["all", "copies"] = field(default="all", kw_only=True)

    @classmethod
    def on_own_samples(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        if given.get("tuning") == "full" or given.get("adapter") == "all":
            return {"short_gaps": 0.3, "unconditional": 0.1}
        return {"adapter": "copies", "short_gaps": 0.3, "unconditional": 0}

    def check(self, settings: TrainSettings) -> None:
        if self.adapts_only_copies and not settings.is_adapter:
            raise BothwaysError("adapter=copies needs a LoRA adapter", "use --tuning lora, or drop it")

    @property
    def adapts_only_copies(self) -> bool:
        return self.adapter == "copies"

    @property
    def sees_ahead(self) -> bool:
        return True

    @property
    def copy_layout(self) -> AnchoredCopies:
        return PaperCopies() if self.layout == "paper" else AnchoredCopies()

    def layouts(self, example: Example, chance: Random) -> list[Layout]:
        given, others = self.sample_query(example, chance)
        if given and len(others) == len(example.predicted) and not self.copy_prompt:
            return Causal().layouts(example, chance)  # which is how `generate` will meet the prompt
        return self.query(example, sorted(given), others)
