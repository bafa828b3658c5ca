"""The baselines that AC-GPT is compared with, which train on the same queries."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from random import Random
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field

from bothways.layout.core import Layout, Ranges
from bothways.methods.acgpt import ConditionalMethod
from bothways.methods.batch import Example
from bothways.methods.diffusion import CanvasSampler, masked_layout
from bothways.methods.sampler import Sampler

# A variant of σ-GPT: read the given tokens, and then predict the others causally in some order.
#
# The order is the text's own ("temporal") or a new shuffle for each query ("random"). σ-GPT gives each slot
# two positions, its own and its target's. A stock model has one, so here each prediction is made by a query
# slot: a mask token at the target's position. The loss is cross-entropy, and it generates one query at a
# time.


@dataclass(frozen=True)
class Sigma(ConditionalMethod):
    name = "sigma"
    needs_mask = True
    stays_causal = False

    order: Literal["temporal", "random"] = "temporal"

    def layouts(self, example: Example, chance: Random) -> list[Layout]:
        given, others = self.sample_query(example, chance)
        return self.query(example, self.arranged(given, chance), self.arranged(others, chance))

    def arranged(self, indices: Collection[int], chance: Random) -> list[int]:
        return chance.sample(sorted(indices), len(indices)) if self.order == "random" else sorted(indices)

    def query(self, example: Example, given: Sequence[int], asked: Sequence[int]) -> list[Layout]:
        """[BOS] [x_given] [x_asked] [a query slot for each of those], all in the order listed."""
        read = [*given, *asked[:-1]]  # no later slot attends to the last token
        first_query = 1 + len(read)
        slot = torch.arange(first_query + len(asked))
        # A query slot attends to the same text as the token before its target does.
        turn = torch.cat([torch.arange(first_query), len(given) + torch.arange(len(asked))])
        layout = Layout(
            tokens=torch.tensor(
                [example.bos, *(example.tokens[i] for i in read), *[example.mask] * len(asked)]
            ),
            positions=torch.tensor([-1, *read, *asked]) + 1,
            sees=Ranges.of(0, (turn + 1).clamp(max=first_query), slot, slot + 1),
            slots=slot[first_query:],
            targets=torch.tensor([example.tokens[i] for i in asked], dtype=torch.long),
            weights=torch.ones(len(asked)),
        )
        return [layout]


# A masked language model: full attention, with a mask token in place of every token that is not given.
#
# The loss treats each masked token independently. A joint probability comes from unmasking them left to
# right, which costs one forward pass for each token. It shares masked diffusion's layout and sampler.


@dataclass(frozen=True)
class MLM(ConditionalMethod):
    name = "mlm"
    needs_mask = True
    stays_causal = False

    # Our addition: this fraction of examples is part-way through unmasking, as it will be in evaluation.
    partly_unmasked: Annotated[float, Field(ge=0, le=1)] = 0.5
    _: KW_ONLY
    shift: bool = False  # whether a token is predicted from the slot before it

    # A small model leaves the unigram plateau only through examples that have few masks.
    from_scratch: ClassVar[Mapping[str, Any]] = {"shift": True, "most_given": 1.0, "unconditional": 0.0}

    def layouts(self, example: Example, chance: Random) -> list[Layout]:
        given, others = self.sample_query(example, chance)
        done = chance.randrange(len(others)) if chance.random() < self.partly_unmasked else 0
        return [masked_layout(example, {*given, *others[:done]}, dict.fromkeys(others[done:], 1), self.shift)]

    def query(self, example: Example, given: Sequence[int], asked: Sequence[int]) -> list[Layout]:
        return [
            masked_layout(example, {*given, *asked[:done]}, {at: 1.0}, self.shift)
            for done, at in enumerate(asked)
        ]

    def make_sampler(self) -> Sampler:
        return CanvasSampler(self.shift)
