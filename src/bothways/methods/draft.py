"""Drafting, verified by the base model: our own method, after Uno, TiDAR and SoloSpec.

The text is causal and runs on the frozen base weights. After each anchor t come K masks, at positions t+1 to
t+K, which attend to the text up to t. The adapter acts on the masks alone. Slot t gives token t+1 exactly,
and mask j drafts token t+j+1:

    loss = sum over t and j of decay^(j-1) * cross-entropy(base's slot t+j, mask j after t)

Decoding checks every draft against the base model (generate/drafts.py), so a poor drafter costs only time.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from bothways.errors import BothwaysError
from bothways.layout.builders import AnchoredCopies
from bothways.layout.compact import Ranges
from bothways.layout.core import Layout
from bothways.methods.base import Method
from bothways.methods.batch import Batch, Example
from bothways.methods.greenshell import FieldEnergy, GreenShell, ShellLayout
from bothways.methods.sampler import CausalSampler, Sampler
from bothways.methods.terms import Term
from bothways.settings.train import TrainSettings

MaskAttention = Literal["block", "causal", "alone"]

OWN_PROMPTS_LENGTH = 256
USERS_PROMPTS_LENGTH = 512
TEACHER_TOKENS = 16  # the base model's likeliest, which stand for its whole distribution


@dataclass(frozen=True)
class DraftLayout(ShellLayout):
    """An anchor and its masks are one shell. Anchors predict too, with no weight, since they teach."""

    teachers: Tensor  # [predictions]: the prediction that the text itself makes at the same position

    @property
    def depths(self) -> Tensor:
        """[predictions]: 0 for an anchor, and j for mask j."""
        return self.places % self.size


def draft_layout(example: Example, masks: int, attention: MaskAttention, decay: float) -> DraftLayout:
    """[BOS] [x] [the masks of each anchor in turn]"""
    text = torch.tensor([example.bos, *example.tokens[:-1]])
    anchors = torch.arange(example.prompt, len(text))
    anchor = anchors.repeat_interleave(masks)  # of each mask, as are the next three
    depth = torch.arange(1, masks + 1).repeat(len(anchors))
    slot = len(text) + torch.arange(len(anchor))
    first = slot + 1 - depth
    start, end = {"block": (first, first + masks), "causal": (first, slot + 1), "alone": (slot, slot + 1)}[
        attention
    ]

    none = torch.zeros_like(text)
    positions = torch.cat([torch.arange(len(text)), anchor + depth])
    has_teacher = anchor + depth < len(text)
    slots = torch.cat([anchors, slot[has_teacher]])
    depths = torch.cat([torch.zeros_like(anchors), depth[has_teacher]])
    return DraftLayout(
        tokens=torch.cat([text, torch.full_like(slot, example.mask)]),
        positions=positions,
        sees=Ranges.of(
            0,
            torch.cat([positions[: len(text)], anchor]) + 1,
            torch.cat([none, start]),
            torch.cat([none, end]),
        ),
        slots=slots,
        targets=torch.tensor(example.tokens)[positions[slots]],
        weights=torch.where(depths > 0, decay ** (depths - 1.0), 0),
        masks=len(slot),
        places=(positions[slots] - depths) * (masks + 1) + depths,
        size=masks + 1,
        teachers=positions[slots] - example.prompt,
    )


class UnadaptedCopies(AnchoredCopies):
    """A drafter's conditionals are the base model's, so its adapter must not take copies for masks."""

    def layout(self, tokens: Sequence[int], given: Collection[int], bos: int) -> Layout:
        return super().layout(tokens, given, bos).replace(copies=0)

    def prefix(self, given: Mapping[int, int], bos: int) -> Layout:
        return super().prefix(given, bos).replace(copies=0)


@dataclass(frozen=True)
class Draft(Method):
    name = "draft"
    borrowed_mask = "_"  # a new token would change the base model's logits, and the adapter can make any do
    learns_own_answers = True
    tolerates_rounding = True  # a wrong draft costs only time
    changes_predictions = False
    adapts_only_copies = True
    can_shard = True
    # A CPU's small trees have no room for a second mask, and each pass pays for reading the adapter.
    on_a_cpu: ClassVar[Mapping[str, Any]] = {"masks": 1, "rank": 4, "lora_alpha": 64}

    masks: Annotated[int, Field(ge=1, le=16)] = 3
    # What a mask sees of its anchor's other masks: all, as in block diffusion, the earlier ones, or none.
    attention: MaskAttention = "causal"
    field: Literal["green", "none"] = "none"  # Green Shell's, as a further term
    decay: Annotated[float, Field(gt=0, le=1)] = 0.6
    teacher_temperature: Annotated[float, Field(ge=0.01, le=2)] = 0.7

    @classmethod
    def on_own_samples(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"tuning": "lora"}

    def rows_on_a_cpu(self, settings: TrainSettings, has_prompts: bool) -> dict[str, int]:
        return {
            "length": OWN_PROMPTS_LENGTH if settings.has_own_samples else USERS_PROMPTS_LENGTH,
            "batch_size": 1,
        }

    def check(self, settings: TrainSettings) -> None:
        if not settings.is_adapter:
            raise BothwaysError(
                "A drafter is an adapter on a pretrained model", "use one, with --tuning lora"
            )
        if settings.validation or settings.data_weights or settings.as_text:
            raise BothwaysError(
                "A drafter trains and validates on the model's own answers to one list of prompts",
                "drop --validation, --data-weights and --as-text",
            )

    def starting_from(self, is_pretrained: bool, base: Method | None) -> "Draft":
        if base is not None and not base.stays_causal:
            raise BothwaysError(
                f"A {base.name} run is no longer causal, and cannot check drafts", "use its base"
            )
        return self

    @property
    def copy_layout(self) -> AnchoredCopies:
        return UnadaptedCopies()

    @property
    def overhang(self) -> int:
        return self.masks - 1

    @property
    def is_one_graph(self) -> bool:
        return self.field == "none"

    def layouts(self, example: Example, chance: Random) -> list[Layout]:
        return [draft_layout(example, self.masks, self.attention, self.decay)]

    def terms(self) -> list[Term]:
        terms: list[Term] = [Distillation(self.teacher_temperature)]
        if self.field == "green":
            terms.append(FieldEnergy(GreenShell.field_weight, GreenShell.reach, GreenShell.diversity))
        return terms + [Agreement(depth) for depth in range(1, self.masks + 1)]

    def make_sampler(self) -> Sampler:
        return CausalSampler(masks=self.masks, mask_attention=self.attention)


@dataclass
class Distillation(Term):
    """Cross-entropy from each mask to the base model's own distribution at its position."""

    name = "distillation"

    temperature: float

    def total(self, batch: Batch) -> Tensor:
        depths, teachers = _depths_and_teachers(batch)
        anchors = (depths == 0).nonzero()[:, 0]
        masks = depths.nonzero()[:, 0]
        logits, tokens = batch.likeliest(batch.to_device(anchors), TEACHER_TOKENS)
        taught = batch.to_device(torch.searchsorted(anchors, teachers[masks]))
        masks = batch.to_device(masks)
        shares = (logits / self.temperature).softmax(-1)[taught]
        return batch.soft_cross_entropy(masks, tokens[taught], shares * batch.weights[masks, None])


class Agreement(Term):
    """How often mask j's likeliest token is the base model's."""

    is_held_out_measure = True

    def __init__(self, depth: int) -> None:
        self.name = f"acceptance_{depth}"
        self.depth = depth

    def weight(self, progress: float) -> float:
        return 0.0

    def count(self, batch: Batch) -> float:
        return float((_depths_and_teachers(batch)[0] == self.depth).sum())

    def total(self, batch: Batch) -> Tensor:
        depths, teachers = _depths_and_teachers(batch)
        masks = (depths == self.depth).nonzero()[:, 0]
        drafted, wanted = (batch.best_tokens[batch.to_device(rows)] for rows in (masks, teachers[masks]))
        return (drafted == wanted).sum().float()


def _depths_and_teachers(batch: Batch) -> tuple[Tensor, Tensor]:
    """Each [predictions], over the whole batch. A layout that only fills an empty batch teaches itself."""
    depths = []
    teachers = []
    start = 0
    for layout in batch.layouts:
        is_draft = isinstance(layout, DraftLayout)
        depths.append(layout.depths if is_draft else torch.zeros_like(layout.slots))  # type: ignore[attr-defined]
        teachers.append(start + (layout.teachers if is_draft else depths[-1]))  # type: ignore[attr-defined]
        start += len(layout.slots)
    return torch.cat(depths), torch.cat(teachers)
