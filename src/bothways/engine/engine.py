"""The Engine: a loaded model, and the one loop that runs every request on it.

    handle = engine.add(request)    finished = engine.step()    engine.abort(handle)

`run` does all three for a stream of requests. A generation reports its new tokens to its own callback.
"""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from bothways import limits
from bothways.config import AUTO_DEVICE, DataSettings, GenerateSettings
from bothways.data.chat import Chat
from bothways.data.packing import Chunk
from bothways.engine.scheduler import MOST_RUNNING, Handle, Mode, Request, Scheduler
from bothways.engine.trie import PlainTrie, QueryTrie, TokenTrie
from bothways.errors import BothwaysError
from bothways.layout.core import NO_TARGET, Layout
from bothways.methods.base import Method, Objective
from bothways.methods.batch import Example
from bothways.methods.registry import STOCK_METHOD, method_from_record
from bothways.methods.sampler import QuerySampler, Sampler
from bothways.model.cpu import WeightPacker
from bothways.model.device import FOUR_BIT, choose_device, choose_dtype
from bothways.model.load import AS_STORED, exact_dtype, load_model, load_spread, restore_buffers, spread_over
from bothways.model.masked import USUAL_WINDOW, MaskedRunner, is_masked
from bothways.model.precision import is_narrow
from bothways.model.runner import ModelRunner, check_runner
from bothways.model.tokenizer import Tokenizer
from bothways.options import in_range, plain
from bothways.runs import RunRecord

T = TypeVar("T")

MOST_UNREAD = 4 * MOST_RUNNING  # results come out in order, so a slow request holds back those after it
MASKS_AHEAD = 8  # a masked model has seen few texts that end with the token it must predict


@dataclass
class Engine:
    runner: ModelRunner
    tokenizer: Tokenizer
    window: int  # the most tokens that one sequence may have, BOS included
    record: RunRecord | None = None  # None for a stock model
    method: Method = STOCK_METHOD
    name: str = ""  # what the user called the model
    origin: Path | None = None  # the run or checkpoint that it came from
    objective: Objective | None = None  # only while it is being trained
    expected_tokens: int = 0  # a rough total of the work requested so far, for a progress bar
    # If not, its owner may change it between calls, so no page and no memory is kept from one to the next.
    owns_model: bool = False
    proposer: "Engine | None" = None  # a second model, whose fills become candidates of this one
    scheduler: Scheduler = field(init=False)

    def __post_init__(self) -> None:
        self.scheduler = Scheduler(self.runner, self.window)

    @classmethod
    @torch.inference_mode(False)  # weights that are made in that mode can never have gradients
    def load(
        cls, name: str, device: str | None = None, dtype: str | None = None, window: int | None = None
    ) -> "Engine":
        """Load a hub name, a folder or a run. The model is then ours, so its weights may be repacked.

        With no `dtype` the arithmetic is float32, and the weights stay in 16 bits if only those fit.
        """
        name = os.path.expanduser(name)  # noqa: PTH111 (a hub name is no path)
        place = choose_device(None if device == AUTO_DEVICE else device)
        four_bit = dtype == FOUR_BIT
        if dtype is None:
            precision = exact_dtype(name, spread_over(place) if device == AUTO_DEVICE else [place])
        else:
            precision = choose_dtype(None if four_bit else dtype, place)
        loaded = (load_spread if device == AUTO_DEVICE else load_model)(name, place, precision, four_bit)
        widens = precision == AS_STORED and is_narrow(loaded.model)
        if widens:
            restore_buffers(loaded.model)
        engine = cls.wrap(loaded.model, loaded.tokenizer, window, loaded.record, widens)
        engine.runner.packer = None if widens else WeightPacker(loaded.model)
        engine.name, engine.origin, engine.owns_model = name, Path(loaded.source), True
        return engine

    @classmethod
    def wrap(
        cls,
        model: Any,
        hf_tokenizer: Any,
        window: int | None = None,
        record: RunRecord | None = None,
        widens: bool = False,
    ) -> "Engine":
        """Use a model as it is, after finding out whether it runs layouts or needs plain causal passes."""
        runner = MaskedRunner(model, hf_tokenizer) if is_masked(model.config) else ModelRunner(model)
        if widens:
            runner.widen()
        if isinstance(runner, MaskedRunner):
            window = window or min(runner.context or USUAL_WINDOW, USUAL_WINDOW)
            return cls.from_runner(runner, Tokenizer(hf_tokenizer, runner.config), window, None)
        tokenizer = Tokenizer(hf_tokenizer, runner.config, getattr(model, "generation_config", None))
        check_runner(runner, tokenizer)
        return cls.from_runner(runner, tokenizer, window, record)

    @classmethod
    def from_runner(
        cls, runner: ModelRunner, tokenizer: Tokenizer, window: int | None, record: RunRecord | None
    ) -> "Engine":
        method = STOCK_METHOD if record is None else method_from_record(record.method).plain
        if window is None:
            window = min(longest_window(runner, method) or limits.DEFAULT_WINDOW, limits.DEFAULT_WINDOW)
            if record is not None and record.window is not None:
                window = min(record.window, runner.context or record.window)
        window = in_range("window", window, limits.SMALLEST_WINDOW, runner.context or limits.TEXT_CHARACTERS)
        return cls(runner, tokenizer, window, record, method)

    @property
    def is_masked(self) -> bool:
        return isinstance(self.runner, MaskedRunner)

    @property
    def precision(self) -> str:
        """The name of the arithmetic's, unless the weights have only four bits."""
        return (
            FOUR_BIT
            if getattr(self.runner.model, "is_loaded_in_4bit", False)
            else str(plain(self.runner.dtype))
        )

    def take_proposals_from(self, proposer: "Engine") -> None:
        self.runner.require_causal("rescore the fills of a proposer")
        self.proposer = proposer

    @property
    def sampler(self) -> Sampler:
        needs_plain_passes = self.runner.layout_error is not None and self.method.stays_causal
        return QuerySampler() if needs_plain_passes else self.method.make_sampler()

    @property
    def trained_by(self) -> str | None:
        """The name of the run's method, or None for a stock model."""
        return None if self.record is None else str(self.record.method["name"])

    @property
    def trained_length(self) -> int:
        """How many tokens a conditional query should have, where there is a choice."""
        return self.window - 1 if self.record is None else min(self.record.length, self.window - 1)

    def add(self, request: Request[T], mode: Mode = "batch") -> Handle[T]:
        """Start a request. It joins the batch at the first step that has room for it."""
        return self.scheduler.add(request, mode)

    def step(self) -> list[Handle[Any]]:
        """Run one forward pass, and return the requests that finished, with a result or an error."""
        return self.scheduler.step()

    def abort(self, handle: Handle[Any]) -> None:
        """End a request, and free its pages."""
        self.scheduler.abort(handle)

    def run(self, requests: Iterable[Request[T]], mode: Mode = "batch") -> Iterator[T | BothwaysError]:
        """Yield each request's result or error, in order. A request is read only when there is room."""
        upcoming, added = iter(requests), deque[Handle[T]]()

        def has_room() -> bool:
            return not added or (mode != "compiled" and len(added) < MOST_UNREAD and self.scheduler.has_room)

        if not self.owns_model:
            self.scheduler.reset(frees_memory=True)
        try:
            while True:
                while has_room() and (request := next(upcoming, None)) is not None:
                    added.append(self.add(request, mode))
                if not added:
                    return
                if not added[0].is_finished:
                    self.step()
                while added and added[0].is_finished:
                    outcome = added.popleft().outcome
                    if isinstance(outcome, BaseException) and not isinstance(outcome, BothwaysError):
                        raise outcome
                    yield cast("T | BothwaysError", outcome)
        finally:
            for handle in added:
                self.abort(handle)
            if not self.owns_model and self.scheduler.is_idle:
                self.scheduler.reset(frees_memory=True)

    def new_trie(self, first: int | None = None) -> TokenTrie:
        """Its root is the BOS token, or else `first`."""
        self.runner.require_causal("read from left to right")
        root = self.tokenizer.bos if first is None else first
        if not self.method.stays_causal:
            return QueryTrie(root, partial(self.next_token_query, first=root))
        return (TokenTrie if self.runner.layout_error is None else PlainTrie)(root)

    def next_token_query(self, before: list[int], first: int | None = None) -> Layout:
        """How a model that is no longer causal predicts the token after these."""
        masks = max(1, min(MASKS_AHEAD, self.window - 1 - len(before)))
        example = self.example(before + [0] * masks, first=first)
        return self.method.query(example, range(len(before)), [len(before)])[-1].trimmed()

    def example(self, tokens: Sequence[int], prompt: int = 0, first: int | None = None) -> Example:
        """`first` takes the place of BOS."""
        blank = blank_example(self.tokenizer, None if self.record is None else self.record.mask_token)
        return replace(blank, tokens=tokens, prompt=prompt, bos=blank.bos if first is None else first)

    def chat(self, settings: DataSettings | GenerateSettings | None = None) -> Chat:
        given = (None, None) if settings is None else (settings.chat_template, settings.chat_template_kwargs)
        return Chat.of_run(self.tokenizer, self.record, *given)


def longest_window(runner: ModelRunner, method: Method) -> int | None:
    """The model's context, less the masks that complete a last block."""
    return runner.context and runner.context - (method.make_sampler().block_size - 1)


def blank_example(tokenizer: Tokenizer, mask: int | None) -> Example:
    """An example with the model's special tokens and no text."""
    return Example([], 0, tokenizer.bos, NO_TARGET if mask is None else mask, tokenizer.eos)


def example_of(chunk: Chunk, blank: Example) -> Example:
    own = {name: value for name, value in vars(chunk).items() if name != "opens" and value is not None}
    return replace(blank, **own)
