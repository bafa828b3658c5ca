"""What every method provides: its traits, its hooks and its layouts."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from random import Random
from typing import Any, ClassVar, Self, get_type_hints

import torch

from bothways.errors import BothwaysError
from bothways.layout.builders import AnchoredCopies, causal_layout
from bothways.layout.core import Layout
from bothways.methods.batch import Example
from bothways.methods.sampler import CausalSampler, QuerySampler, Sampler
from bothways.methods.terms import CrossEntropy, Term
from bothways.model.runner import ModelRunner
from bothways.settings.options import validated
from bothways.settings.train import PROMPTED_LENGTH, TrainSettings

METHODS: dict[str, type["Method"]] = {}  # by name; defining a subclass with a name adds it


# A class that rewrites one of these hooks loses the trait that describes it, unless it declares that again.
DESCRIBED_HOOKS = {
    "takes_several_turns": ("layouts", "sample_query", "query"),
    "queries_by_copies": ("query",),
}


class Traits:
    """Facts about a method, as data.

    One that depends on a setting is a property, which is why it is `Any`.
    """

    needs_mask: ClassVar[bool] = False
    needs_graphs: ClassVar[bool] = False
    borrowed_mask: ClassVar[str | None] = None  # a text whose token it masks with, in place of a new token
    learns_own_answers: ClassVar[bool] = False  # its data are only prompts, which the model itself answers
    tolerates_rounding: ClassVar[bool] = False  # so it trains in bfloat16 on a CPU too, where that is faster
    changes_predictions: ClassVar[bool] = True  # if not, its runs are scored and queried as their base is
    takes_several_turns: Any = False  # `layouts` heeds `Example.unpredicted`, so it can take a conversation
    overhang: Any = 0  # its layouts may reach this many positions past an example's end
    adapts_only_copies: Any = False  # its LoRA adapter acts on the `Layout.adapted` slots alone
    gradient_cut: Any = "none"  # or the gradient stops before the "head", or between all "layers"
    is_one_graph: Any = True  # a step is one backward pass through the model's own forward, as DDP assumes
    trains_head: Any = True  # if no term does, perplexity says nothing of the run

    stays_causal: ClassVar[bool] = True  # plain causal attention still predicts the next token
    has_exact_likelihood: ClassVar[bool] = True  # if not, perplexity comes from `likelihood_bound`
    queries_by_copies: ClassVar[bool] = (
        True  # `query` follows `copy_layout`, so a KV cache can keep the copies
    )
    is_left_to_right_baseline: ClassVar[bool] = False  # `compare` sets others' use of the future against it

    @property
    def unties_head(self) -> bool:
        """A tied head would carry its gradient past a cut, to the first layer's input."""
        return bool(self.gradient_cut != "none")

    @property
    def can_shard(self) -> bool:
        """Whether all ranks make the same passes and take no second derivative, as FSDP needs."""
        return bool(self.is_one_graph)


class TrainingHooks(Traits):
    """What the trainer may ask of a method, beside its layouts."""

    name: ClassVar[str]
    on_a_cpu: ClassVar[Mapping[str, Any]] = {}  # its defaults where there is no GPU
    # Its defaults for random weights and running text. They apply together, if the user gives none of them.
    from_scratch: ClassVar[Mapping[str, Any]] = {}

    def terms(self) -> list[Term]:
        return [CrossEntropy()]

    def check(self, settings: TrainSettings) -> None:
        """Raise BothwaysError for training settings that the method cannot work with."""

    def check_model(self, runner: ModelRunner) -> None:
        """Raise BothwaysError for a model that the method cannot train."""
        runner.require_layouts()
        if not self.is_left_to_right_baseline and not runner.footprint.attention_layers:
            raise BothwaysError(
                f"{runner.config.model_type} models have no attention, which {self.name} needs",
                "use `train causal`, or a model that has some attention layers",
            )

    @classmethod
    def on_own_samples(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Its defaults for a run without data, given the user's settings. If it has none, it needs data."""
        return {}

    def rows_on_a_cpu(self, settings: TrainSettings, has_prompts: bool) -> dict[str, int]:
        """The default `length` and `batch_size` there."""
        if has_prompts:
            return {"length": PROMPTED_LENGTH, "batch_size": 2}  # a prompt and its response share a row
        return {"length": settings.length, "batch_size": settings.batch_size}

    def inherited_settings(self, base: "Method") -> dict[str, Any]:
        """The settings that keep the attention of a run of that method. The user's own take priority."""
        return {}

    def starting_from(self, is_pretrained: bool, base: "Method | None") -> Self:
        """Resolve any setting that depends on the model. `base` is that of a run or a masked model."""
        return self

    def inherited_shift(self, is_pretrained: bool, base: "Method | None") -> bool:
        """Whether to keep a logit shift. A causal model has one, and converts faster if it keeps it."""
        return is_pretrained if base is None or base.make_sampler().is_causal else base.make_sampler().shift


class InferenceHooks(Traits):
    """How a trained model is used. The defaults suit any model that stays causal."""

    def make_sampler(self) -> Sampler:
        return CausalSampler() if self.stays_causal else QuerySampler()

    @property
    def sees_ahead(self) -> bool:
        """Whether it learns to predict a token from later ones, beyond its own block."""
        sampler = self.make_sampler()
        return not self.stays_causal and (sampler.is_causal or sampler.is_bidirectional)

    def query(self, example: Example, given: Sequence[int], asked: Sequence[int]) -> list[Layout]:
        """Layouts that predict the tokens at `asked` in turn, each from `given` and those asked before it.

        Both lists have been `arranged`, and `asked` may stop early. The default puts copies of the given
        tokens before the text, which works to a degree on a model that was never trained for it.
        """
        whole = self.copy_layout.layout(example.tokens, set(given), example.bos)
        return [whole.with_predictions(slice(len(asked))).trimmed()]

    @property
    def copy_layout(self) -> AnchoredCopies:
        """How the default `query` lets the text attend to those copies."""
        return AnchoredCopies()

    def arranged(self, indices: Collection[int], chance: Random) -> list[int]:
        """The order in which it reads or predicts a set of tokens."""
        return sorted(indices)

    def likelihood(self, example: Example) -> list[Layout]:
        """Layouts whose log probabilities add up to the response's."""
        return self.query(example, range(example.prompt), range(example.prompt, len(example.tokens)))

    def likelihood_bound(self, example: Example, rng: Random) -> Layout:
        """A layout whose log probability is one draw of a lower bound on the response's."""
        raise NotImplementedError("a method with no exact likelihood must define likelihood_bound")

    def likelihood_draws(self, example: Example, rng: Random, count: int) -> Iterator[Layout]:
        """Draws of that bound, of which only the mean is used, so they need not be independent."""
        return (self.likelihood_bound(example, rng) for _ in range(count))


@dataclass(frozen=True)
class Method(TrainingHooks, InferenceHooks, ABC):
    """A way to train and use a model. A new one is a frozen dataclass that writes three things:

    1. its `name`;
    2. its settings, as fields, which each run stores and pydantic checks;
    3. its `layouts`.

    Everything else has a default: its `Traits`, `TrainingHooks` and `InferenceHooks`. docs/new-method.md has
    two worked examples.
    """

    @abstractmethod
    def layouts(self, example: Example, chance: Random) -> list[Layout]:
        """The layouts to train on. Draw all randomness from the rng `chance`, or resuming is not exact."""

    @property
    def plain(self) -> "Method":
        """The method that this one only adds loss terms to. Its runs are used as that method's are."""
        return self

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "name" in vars(cls):
            is_built_in = cls.__module__.startswith(__package__)  # which may be imported after a plug-in
            METHODS[cls.name] = METHODS.get(cls.name, cls) if is_built_in else cls
        for trait, hooks in DESCRIBED_HOOKS.items():
            nearest = next(base for base in cls.__mro__ if vars(base).keys() & {trait, *hooks})
            if trait not in vars(nearest) and nearest is not InferenceHooks:
                setattr(cls, trait, False)

    def __post_init__(self) -> None:
        annotations = get_type_hints(type(self), include_extras=True)
        for name in self.setting_names():
            object.__setattr__(self, name, validated(name, getattr(self, name), annotations[name]))

    @classmethod
    def setting_names(cls) -> list[str]:
        return [setting.name for setting in fields(cls)]

    @classmethod
    def picked_from(cls, values: Mapping[str, Any]) -> Self:
        """Build it from those of the values that it has a setting for."""
        return cls(**{name: values[name] for name in cls.setting_names() if name in values})


@dataclass(frozen=True)
class Causal(Method):
    """Ordinary next-token training: the baseline of every other method, and how a stock model is used."""

    name = "causal"
    is_left_to_right_baseline = True
    takes_several_turns = True

    def layouts(self, example: Example, chance: Random) -> list[Layout]:
        whole = causal_layout(example.tokens, example.bos)
        return [whole.with_predictions(torch.tensor(example.predicted, dtype=torch.long)).trimmed()]
