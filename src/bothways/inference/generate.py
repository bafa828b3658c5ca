"""`generate`: run a method's sampler on the engine, draw tokens, and turn them into text."""

import codecs
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain, islice
from math import exp
from random import Random
from typing import TypeVar

from bothways.config import GenerateSettings
from bothways.data.chat import Chat
from bothways.data.conversation import Conversation
from bothways.engine.layouts import PendingGradient
from bothways.engine.reductions import Draw, Read, Steer, noise_keys
from bothways.engine.scheduler import Request, failing
from bothways.engine.sequence import CachedSequence, ExactSequence, StaleSequence
from bothways.errors import BothwaysError
from bothways.inference.candidates import seed_for
from bothways.inference.lookup import MOST_SLOTS, PromptLookup, least_chance
from bothways.inference.steering import Steering
from bothways.llm import LLM
from bothways.methods.calr import tokens_to_revise
from bothways.methods.sampler import DecodeStep, Generation, Prediction
from bothways.model.cpu import Packing
from bothways.results import GenerateResult

T = TypeVar("T")
# Gets the finished text, and the text of each token after it, with None for one that is still masked.
Watcher = Callable[[str, list[str | None]], None]

WORTH_REPACKING = 32  # decode steps of one token, below which repacking the weights does not pay


@dataclass(frozen=True)
class SpecialTokens:
    first: int
    ends: frozenset[int]
    spellings: Mapping[int, str] = field(default_factory=dict)  # of the others that may be generated

    @classmethod
    def of_text(cls, engine: LLM, first: int | None = None) -> "SpecialTokens":
        return cls(engine.tokenizer.bos if first is None else first, engine.tokenizer.eos_tokens)


def generate_all(
    engine: LLM,
    prompts: Iterable[str | Conversation | BothwaysError],
    settings: GenerateSettings,
    watch: Watcher | None = None,
) -> Iterator[GenerateResult | BothwaysError]:
    return run_generations(engine, generate_requests(engine, prompts, settings, watch), settings)


def generate_requests(
    engine: LLM,
    prompts: Iterable[str | Conversation | BothwaysError],
    settings: GenerateSettings,
    watch: Watcher | None = None,
) -> Iterator[Request[GenerateResult]]:
    engine.runner.require_causal("generate")
    engine.sampler.check(settings)
    if settings.draft_slots and not _can_undo_drafts(engine, settings):
        raise BothwaysError(
            "Drafts need the exact cache, no schema and no recurrent layers", "drop --draft-slots"
        )

    @cache
    def chat() -> Chat:
        if not (settings.chat_template or engine.tokenizer.pretrained.chat_template or engine.record):
            raise BothwaysError(
                "This model has no chat template",
                "drop --chat, or use an instruction-tuned model or --chat-template",
            )
        return engine.chat(settings)

    if settings.chat:
        chat()  # what is wrong with the template is wrong for every prompt
    return (
        failing(one) if isinstance(one, BothwaysError) else _generate(engine, one, settings, chat, watch)
        for one in prompts
    )


def run_generations(
    engine: LLM, requests: Iterator[Request[T]], settings: GenerateSettings
) -> Iterator[T | BothwaysError]:
    """`LLM.run`, with the weights packed in the form that suits these decode steps."""
    if settings.cache == "static":
        yield from engine.run(requests, "compiled")
        return
    first = list(islice(requests, 2))
    is_single = len(first) == 1 and engine.method.stays_causal and settings.max_tokens >= WORTH_REPACKING
    packing: Packing = "original" if settings.revise is not None else "decode" if is_single else "batch"
    yield from engine.run(chain(first, requests), packing)


def _generate(
    engine: LLM,
    prompt: str | Conversation,
    settings: GenerateSettings,
    chat: Callable[[], Chat],
    watch: Watcher | None,
) -> Request[GenerateResult]:
    if settings.chat and isinstance(prompt, str):
        prompt = Conversation([{"role": "user", "content": prompt}])
    if isinstance(prompt, str):
        text, tokens, special = prompt, engine.tokenizer.encode(prompt).tokens, SpecialTokens.of_text(engine)
    else:
        first, *tokens = chat().prompt(
            prompt if settings.system is None else prompt.with_system(settings.system)
        )
        text, special = prompt.last_text, SpecialTokens(first, chat().ends, chat().markup)
    require_room(engine, len(tokens))
    request = GenerationRequest(engine, tokens, settings, seed_for(text, settings.seed), watch, special)
    windowed = yield from request.run()
    state = request.generation
    assert state.finish is not None
    count = len(state.tokens) - state.start
    return GenerateResult(
        text, request.text, count, request.passes, state.finish, settings.is_approximate, windowed
    )


def _can_undo_drafts(engine: LLM, settings: GenerateSettings) -> bool:
    """A recurrent state cannot go back to before a wrong draft, and neither can a schema's."""
    return settings.cache == "exact" and not engine.runner.mixers and settings.json_schema is None


def require_room(engine: LLM, tokens: int) -> None:
    if (context := engine.runner.context) is not None and tokens >= context - 1:
        raise BothwaysError(
            f"The prompt has {tokens:,} tokens and the model's context is {context:,}", "shorten it"
        )


class GenerationRequest:
    """One prompt's continuation: its decode steps, its KV cache, its random draws and its text."""

    def __init__(
        self,
        engine: LLM,
        prompt: list[int],
        settings: GenerateSettings,
        seed: int = 0,
        watch: Watcher | None = None,
        special: SpecialTokens | None = None,
    ) -> None:
        self.engine, self.settings, self.sampler, self._watch = engine, settings, engine.sampler, watch
        self._special = special = special or SpecialTokens.of_text(engine)
        mask, limit = engine.example([]).mask, len(prompt) + settings.max_tokens
        self.generation = Generation(list(prompt), len(prompt), limit, settings, special.first, mask)
        self.text, self.passes = "", 0
        self.end: int | None = None  # the token that ended the text, if one did
        self._window = range(0)
        self._is_revised = False
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        allowed = special.ends | {*special.spellings} - {mask}
        self._rng, self._draw = (
            Random(seed),
            Draw(
                engine.tokenizer,
                settings.temperature,
                settings.top_p,
                allowed,
                settings.top_k,
                settings.min_p,
            ),
        )
        self._spare_keys = deque[tuple[int, int]]()  # of places that a wrong draft reached
        self._steering = Steering(engine.tokenizer, settings, special.ends)
        wants_drafts = self.sampler.accepts("draft_slots") and settings.draft_slots != 0
        self._lookup = PromptLookup() if wants_drafts and _can_undo_drafts(engine, settings) else None

    def run(self) -> Request[bool]:
        """Generate to the end. Return whether the start of the text left the window."""
        engine, generation, unit, first = self.engine, self.generation, self.sampler.block_size, 0
        # A last block may reach past the window, as it does in training, but never past the context.
        reach = engine.window - 1 + unit - 1
        if engine.runner.context is not None:
            reach = min(reach, self.sampler.usable_context(engine.runner.context))
        room = max(unit, reach // unit * unit)
        engine.expected_tokens += self.settings.max_tokens
        sequence = self._kv_cache()
        while generation.finish is None:
            # A full window drops its older half at once, so that the KV cache stays valid for a while.
            if (length := len(generation.tokens)) >= first + room:
                first = min(length, length - room // 2 + unit - 1) // unit * unit
            # A canvas keeps one spare mask, at which the text can end.
            self._window = range(first, min(generation.limit + 1, first + room))
            for step in self.sampler.decode(generation, self._window):
                self.passes += 1
                if drafts := self._drafts():
                    yield from self._check(step, drafts, sequence)
                else:
                    draws = yield from self._forward(step, sequence)
                    yield from self.commit([*step.predictions], draws)
                self._show(max(step.predictions))
        return first > 0

    def _drafts(self) -> list[int]:
        if self._lookup is None:
            return []
        engine, generation, slots = self.engine, self.generation, self.settings.draft_slots
        room = min(generation.limit, self._window.stop) - len(generation.tokens) - 1
        least = 0 if slots else least_chance(engine.scheduler.running, engine.runner.device)
        return self._lookup.draft(generation.tokens, min(room, slots or MOST_SLOTS), least)

    def _check(self, step: DecodeStep, drafts: list[int], sequence: CachedSequence) -> Request[None]:
        """Run a step with drafts after it, and commit the model's own tokens for as long as they agree."""
        assert step.run is not None
        [(index, slot)], tokens = step.predictions.items(), step.tokens + drafts
        run, predictions = (
            range(step.run.start, len(tokens)),
            {index + at: slot + at for at in range(len(drafts) + 1)},
        )
        keys = [self._next_keys() for _ in predictions]
        self._spare_keys.extendleft(reversed(keys))
        checked = DecodeStep(tokens, predictions, run, self.sampler.horizons(run, len(tokens)))
        draws = yield from self._forward(checked, sequence, drafts)
        for at, draw in enumerate(draws):
            yield from self.commit([index + at], [draw])
            if self.generation.finish is not None or self.generation.tokens[-1:] != drafts[at : at + 1]:
                self._spare_keys.extendleft(reversed(keys[at + 1 :]))
                sequence.settle(len(step.tokens) + at)
                return

    def _next_keys(self) -> tuple[int, int]:
        return self._spare_keys.popleft() if self._spare_keys else noise_keys(self._rng)

    def commit(self, indices: Sequence[int], draws: Sequence[Sequence[float]]) -> Request[None]:
        """Commit some of a step's predictions, which start at the first mask. Each is a result of `Draw`."""
        generation, chosen = self.generation, self.choose(indices, draws)
        generation.ahead |= chosen
        if self.settings.revise is None or (len(chosen) == len(indices) and not (yield from self._revise())):
            while generation.finish is None and len(generation.tokens) in generation.ahead:
                self._append(generation.ahead.pop(len(generation.tokens)))

    def _show(self, last_index: int) -> None:
        generation = self.generation
        if self._watch is not None:
            end = 0 if generation.finish else max([last_index, *generation.ahead]) + 1
            later = (generation.ahead.get(index) for index in range(len(generation.tokens), end))
            self._watch(
                self._streamable_text(),
                [None if token is None else self._bytes(token).decode(errors="replace") for token in later],
            )

    def choose(self, indices: Sequence[int], draws: Sequence[Sequence[float]]) -> dict[int, int]:
        """Let the sampler select among the tokens that were drawn."""
        drawn = zip(indices, draws, strict=True)
        predictions = [Prediction(index, int(token), exp(logprob)) for index, (token, logprob, _) in drawn]
        if not self.sampler.commits_any_end:
            predictions[1:] = [one for one in predictions[1:] if one.token not in self._special.ends]
        if not (selected := self.sampler.select(predictions, self.generation)):
            raise BothwaysError(
                f"{type(self.sampler).__name__} selected no token", "make it select at least one in each step"
            )
        return {prediction.at: prediction.token for prediction in selected}

    def target(self, index: int) -> int:
        """A token whose log probability at that index comes back with the draw."""
        return 0

    def _forward(
        self, step: DecodeStep, sequence: CachedSequence, drafts: Sequence[int] = ()
    ) -> Request[list[list[float]]]:
        """Run a decode step, and draw a token for each of its predictions."""
        draws: list[list[float]] = []
        reads = [
            (
                slot,
                Read(
                    self._draw,
                    (self.target(index), *self._next_keys()),
                    draws.append,
                    self._steer(drafts[:at]),
                ),
            )
            for at, (index, slot) in enumerate(step.predictions.items())
        ]
        if step.run is None:
            trie = self.engine.new_trie(self._special.first)
            trie.read(trie.root.extend(step.tokens[1:]), reads[0][1])
            yield [trie]
        else:
            sequence.queue(step, step.run, reads)
            yield [sequence]
        return draws

    def _steer(self, drafts: Sequence[int]) -> Steer | None:
        if not self._steering.is_needed:
            return None
        generation = self.generation
        return self._steering.after(
            [*generation.tokens, *generation.ahead.values(), *drafts], generation.start
        )

    def _revise(self) -> Request[bool]:
        """Mask some of a finished block again, once for each block. Return whether that happened.

        Until then the whole block stays in `ahead`, in the order that it was committed.
        """
        engine, ahead, first = self.engine, self.generation.ahead, self._window.start
        self._is_revised = not self._is_revised and len(ahead) > 1
        if self._is_revised:
            self.passes += 2  # a forward and a backward pass
            text = self.generation.canvas(range(first, max(self._window.stop, max(ahead) + 1)))[1:]
            order, count = [index - first for index in ahead], self.settings.revise or 0
            example = engine.example(text, first=self._special.first)
            revision = PendingGradient(
                partial(tokens_to_revise, self.sampler, engine.runner, example, order, count)
            )
            yield [revision]
            for index in revision.result:
                del ahead[first + index]
        return self._is_revised

    def _append(self, token: int) -> None:
        generation, tokenizer = self.generation, self.engine.tokenizer
        if token in self._special.ends:
            generation.finish, self.end = "end", token
            return
        piece, searched = self._bytes(token), len(self.text)
        self.text += self._utf8.decode(
            piece if generation.tokens else piece.removeprefix(tokenizer.prefix_space)
        )
        generation.tokens.append(token)
        self._steering.accept(token)
        if self._lookup is not None:
            self._lookup.learn(generation.tokens)
        places = (self.text.find(stop, max(0, searched - len(stop))) for stop in self.settings.stop)
        if found := [at for at in places if at >= 0]:
            self.text, generation.finish = self.text[: min(found)], "stop"
        elif len(generation.tokens) == generation.limit:
            generation.finish = "length"

    def _bytes(self, token: int) -> bytes:
        return self.engine.tokenizer.token_bytes[token] or self._special.spellings.get(token, "").encode()

    def _streamable_text(self) -> str:
        """The text so far, without an ending that may yet turn out to begin a stop string."""
        if self.generation.finish:
            return self.text
        starts = (stop[:size] for stop in self.settings.stop for size in range(1, len(stop)))
        held = max((len(start) for start in starts if self.text.endswith(start)), default=0)
        return self.text[: len(self.text) - held]

    def _kv_cache(self) -> CachedSequence:
        sampler = self.sampler
        if not sampler.has_exact_cache:
            return StaleSequence([self.settings.block_size + sampler.shift])
        # A step runs one block, with the slot before it under a shift. A block's first step runs two.
        block = sampler.block_size
        shares = self.settings.cache != "none"
        if sampler.is_causal:
            return ExactSequence([1] if self._lookup is None else [1, 4, 1 + MOST_SLOTS], shares)
        return ExactSequence([block + sampler.shift, 2 * block], shares, unsettled=block + sampler.shift)
