"""A loaded model: its engine, with the run that it came from and what else a request may ask about."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from bothways import limits
from bothways.corpora.bigrams import Bigrams, sampled_answers
from bothways.corpora.chat import Chat
from bothways.devices import choose_device, spread_over
from bothways.engine.engine import Engine
from bothways.errors import BothwaysError
from bothways.methods.base import Method
from bothways.methods.objective import Objective
from bothways.methods.registry import STOCK_METHOD, method_of
from bothways.model.cpu import is_supported
from bothways.model.load import load_model, load_spread
from bothways.model.precision import (
    AS_STORED,
    FOUR_BIT,
    Widening,
    WideningAroundMatmuls,
    is_narrow,
    restore_buffers,
    rounds_matmuls,
)
from bothways.model.runner import ModelRunner
from bothways.model.sizing import loading_precision, packs_from_file
from bothways.model.support import check_runner
from bothways.model.tokenizer import Tokenizer
from bothways.runs import RunFolder, RunRecord
from bothways.settings.data import DataSettings
from bothways.settings.evaluate import WindowSettings
from bothways.settings.generate import GenerateSettings
from bothways.settings.model import AUTO_DEVICE, FASTEST
from bothways.settings.options import in_range, plain

if TYPE_CHECKING:
    from bothways.corpora.windows import Windows


MASKED_WINDOW = 512  # each token is scored in a forward pass of its own, so time grows with the square


@dataclass
class LLM(Engine):
    record: RunRecord | None = None  # None for a stock model
    name: str = ""  # what the user called the model
    origin: Path | None = None  # the run or checkpoint that it came from
    objective: Objective | None = None  # only while it is being trained
    expected_tokens: int = 0  # a rough total of the work requested so far, for a progress bar
    proposer: "LLM | None" = None  # a second model, whose fills become candidates of this one

    @classmethod
    @torch.inference_mode(False)  # weights that are made in that mode can never have gradients
    def load(
        cls, name: str, device: str | None = None, dtype: str | None = None, window: int | None = None
    ) -> "LLM":
        """Load a hub name, a folder or a run. The model is then ours, so its weights may be repacked.

        With no `dtype` the arithmetic is float32. The weights stay as they are stored if only those fit.
        """
        name = os.path.expanduser(name)  # noqa: PTH111 (a hub name is no path)
        place = choose_device(None if device == AUTO_DEVICE else device)
        devices = spread_over(place) if device == AUTO_DEVICE else [place]
        rounds = rounds_matmuls(dtype, place)
        precision = loading_precision(name, dtype, devices)
        is_packed_from_file = precision == torch.float32 and place.type == "cpu" and packs_from_file(name)
        load = load_spread if device == AUTO_DEVICE else load_model
        loaded = load(name, place, AS_STORED if is_packed_from_file else precision, dtype == FOUR_BIT)
        runner = ModelRunner(loaded.model)
        needs_float32 = (rounds or precision in (AS_STORED, torch.float32)) and is_narrow(loaded.model)
        if needs_float32:
            restore_buffers(loaded.model)
        if needs_float32 and not is_packed_from_file:
            runner.widen(WideningAroundMatmuls if rounds else Widening)
        else:
            runner.take_over(rounds and place.type == "cpu" and is_supported())
        if is_packed_from_file:
            runner.pack_weights()
        llm = cls._checked(runner, loaded.tokenizer, window, loaded.record)
        llm.name = name
        llm.origin = Path(loaded.source)
        llm.owns_model = True
        return llm

    @classmethod
    def wrap(
        cls,
        model: Any,
        hf_tokenizer: Any,
        window: int | None = None,
        record: RunRecord | None = None,
        widening: type[Widening] | None = None,
    ) -> "LLM":
        """Use a model as it is, after finding out whether it runs layouts or needs plain passes."""
        runner = ModelRunner(model)
        if widening is not None:
            runner.widen(widening)
        return cls._checked(runner, hf_tokenizer, window, record)

    @classmethod
    def _checked(
        cls, runner: ModelRunner, hf_tokenizer: Any, window: int | None, record: RunRecord | None
    ) -> "LLM":
        tokenizer = Tokenizer.of(runner.model, hf_tokenizer)
        check_runner(runner, tokenizer)
        return cls.from_runner(runner, tokenizer, window, record)

    @classmethod
    def from_runner(
        cls, runner: ModelRunner, tokenizer: Tokenizer, window: int | None, record: RunRecord | None
    ) -> "LLM":
        method = method_of(runner.config, record) or STOCK_METHOD
        if window is None:
            usual = MASKED_WINDOW if runner.is_masked else limits.DEFAULT_WINDOW
            window = min(longest_window(runner, method) or usual, usual)
            if record is not None and record.window is not None:
                window = min(record.window, runner.context or record.window)
        window = in_range("window", window, limits.SMALLEST_WINDOW, runner.context or limits.TEXT_CHARACTERS)
        stock_mask = tokenizer.pretrained.mask_token_id if runner.is_masked else None
        mask = stock_mask if record is None else record.mask_token
        return cls(runner, tokenizer, window, method, mask, record=record)

    @property
    def precision(self) -> str:
        """The name of the arithmetic's, unless the weights have only four bits."""
        if getattr(self.runner.model, "is_loaded_in_4bit", False):
            return FOUR_BIT
        return FASTEST if self.runner.rounds_matmuls else str(plain(self.runner.dtype))

    @property
    def with_proposer(self) -> list["LLM"]:
        return [self] if self.proposer is None else [self, self.proposer]

    def take_proposals_from(self, proposer: "LLM") -> None:
        self.runner.require_causal("rescore the fills of a proposer")
        self.proposer = proposer

    @property
    def trained_by(self) -> str | None:
        """The name of the run's method, or None for a stock model."""
        return None if self.record is None else str(self.record.method["name"])

    @property
    def trained_length(self) -> int:
        """How many tokens a conditional query should have, where there is a choice."""
        if self.record is None or not self.method.changes_predictions:
            return self.window - 1
        return min(self.record.length, self.window - 1)

    @property
    def is_best_at_masks(self) -> bool:
        """With full attention it is, unless it was tuned from a causal model, whose skill its shift keeps."""
        is_converted = self.sampler.shift and self.record is not None and self.record.base is not None
        return self.sampler.is_bidirectional and not is_converted

    @cached_property
    def bigrams(self) -> Bigrams:
        """Of a drafter's samples. An export has none, since they may repeat the user's prompts."""
        run = RunFolder.holding(self.origin) if self.origin and self.method.learns_own_answers else None
        return Bigrams(() if run is None else sampled_answers(run.samples_file))

    def with_own_passes(self, settings: GenerateSettings) -> GenerateSettings:
        """For measuring a method, whose passes prompt lookup would flatter, unless it is a drafter."""
        return settings if self.method.make_sampler().has_drafts else settings.replace(draft_slots=0)

    def chat(self, settings: DataSettings | GenerateSettings | None = None) -> Chat:
        given = (None, None) if settings is None else (settings.chat_template, settings.chat_template_kwargs)
        return Chat.of_run(self.tokenizer, self.record, *given)

    def windows(self, settings: WindowSettings, split: str, **options: Any) -> "Windows":
        """Of a corpus to measure it on. A run reads prompts as it was trained to."""
        from bothways.corpora.windows import Windows

        if settings.length is not None and settings.length >= self.window:
            raise BothwaysError(
                f"The model's window is {self.window:,} tokens",
                "give a --length below that, or raise --window",
            )
        if settings.chat is None and self.record is not None and not settings.as_text:
            settings = settings.replace(chat=self.record.is_chat)
        return Windows(self.chat(settings), settings, split, **options)


def longest_window(runner: ModelRunner, method: Method) -> int | None:
    """The model's context, less the masks that complete a last block."""
    return runner.context and runner.context - (method.make_sampler().block_size - 1)
