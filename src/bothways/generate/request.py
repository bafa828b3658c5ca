"""One prompt's continuation: its decode steps, its KV cache, its random draws and its text."""

import codecs
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import exp
from random import Random
from typing import NamedTuple, cast

from bothways.corpora.chat import Chat
from bothways.engine.pending import PendingGradient
from bothways.engine.reductions import Distribution, Draw, Guess, RatedDraw, Read, Steer, noise_keys
from bothways.engine.requests import Request
from bothways.engine.sequence import CachedSequence, DraftingSequence, ExactSequence, StaleSequence
from bothways.engine.static import step_sizes
from bothways.errors import BothwaysError
from bothways.files.conversation import Conversation
from bothways.generate.drafts import Drafter, DraftNode, TreeSizes, tree_sizes
from bothways.generate.guidance import guided, without_prompt
from bothways.generate.reasoning import AnswerReader, Thought, thought_of
from bothways.generate.steering import Steering
from bothways.llm import LLM
from bothways.methods.sampler import CausalSampler, DecodeStep, Generation, Prediction
from bothways.settings.generate import GenerateSettings


class Written(NamedTuple):
    """What a generation has so far."""

    text: str  # that is finished
    later: list[str | None]  # the text of each token after it, with None for one that is still masked
    reasoning: str | None = None


Watcher = Callable[[Written], None]


@dataclass(frozen=True)
class TokenPrompt:
    """A prompt's tokens, and the special tokens of the text that it begins."""

    first: int  # in the place of BOS
    tokens: list[int]  # after that
    ends: frozenset[int]
    spellings: Mapping[int, str] = field(default_factory=dict)  # of the others that may be generated
    thought: Thought | None = None  # that may come before the answer

    @classmethod
    def of_text(cls, llm: LLM, tokens: list[int], first: int | None = None) -> "TokenPrompt":
        return cls(llm.tokenizer.bos if first is None else first, tokens, llm.tokenizer.eos_tokens)

    @classmethod
    def of(cls, llm: LLM, chat: Chat | None, prompt: str | Conversation) -> "TokenPrompt":
        """Only a conversation needs a `chat`."""
        if isinstance(prompt, str):
            return cls.of_text(llm, llm.tokenizer.encode(prompt).tokens).fitting(llm)
        assert chat is not None
        first, *tokens = chat.prompt(prompt)
        marks = thought_of(chat)
        return cls(
            first,
            tokens,
            chat.ends,
            chat.markup,
            marks and marks.after(chat, prompt, tokens),
        ).fitting(llm)

    def fitting(self, llm: LLM) -> "TokenPrompt":
        """Itself, if the model's context has room after it."""
        count = len(self.tokens)
        context = llm.runner.context
        if context is not None and count >= context - 1:
            raise BothwaysError(
                f"The prompt has {count:,} tokens and the model's context is {context:,}", "shorten it"
            )
        return self


class GenerationRequest:
    """One prompt's continuation: its decode steps, its KV cache, its random draws and its text."""

    def __init__(
        self,
        llm: LLM,
        prompt: TokenPrompt,
        settings: GenerateSettings,
        seed: int = 0,
        watch: Watcher | None = None,
    ) -> None:
        self.llm = llm
        self.settings = settings
        self.sampler = llm.sampler
        self._watch = watch
        self.prompt = prompt
        start = len(prompt.tokens)
        mask = llm.example([]).mask
        self.generation = Generation(
            list(prompt.tokens),
            start,
            start + settings.max_tokens,
            settings,
            prompt.first,
            mask,
            llm.tokenizer.closing,
        )
        self.text = ""
        self.passes = 0
        self.end: int | None = None  # the token that ended the text, if one did
        self._window = range(0)
        self._is_revised = False
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        allowed = prompt.ends | set(prompt.spellings) - {mask}
        self._rng = Random(seed)
        self._draw = (Draw if self.sampler.is_causal else RatedDraw)(
            llm.tokenizer,
            settings.temperature,
            settings.top_p,
            allowed,
            settings.top_k,
            settings.min_p,
        )
        self._upcoming_keys = deque[tuple[int, int]]()  # of the places that drafts have reached
        self._steering = Steering(llm.tokenizer, settings, prompt.ends, prompt.thought)
        self._reader = AnswerReader(prompt.thought)
        self._drafter = self._make_drafter()
        self._device = llm.runner.device  # too slow to look up in every step of a large batch
        self._unprompted = self._kv_cache() if settings.guidance else None

    @property
    def written(self) -> list[int]:
        return self.generation.tokens[self.generation.start :]

    @property
    def reasoning(self) -> str | None:
        return self._reader.reasoning

    def _make_drafter(self) -> Drafter | None:
        sampler = self.sampler
        settings = self.settings
        can_draft = isinstance(sampler, CausalSampler) and sampler.accepts("draft_slots")
        if not can_draft or settings.draft_slots == 0 or settings.cache == "none":
            return None
        return Drafter(cast(CausalSampler, sampler), self.llm.bigrams)

    def run(self) -> Request[bool]:
        """Generate to the end. Return whether the start of the text left the window."""
        llm = self.llm
        generation = self.generation
        unit = self.sampler.block_size
        first = 0
        # A last block may reach past the window, as it does in training, but never past the context.
        reach = llm.window - 1 + unit - 1
        if llm.runner.context is not None:
            reach = min(reach, self.sampler.usable_context(llm.runner.context))
        room = max(unit, reach // unit * unit)
        llm.expected_tokens += self.settings.max_tokens
        sequence = self._kv_cache()
        while generation.finish is None:
            # A full window drops its older half at once, so that the KV cache stays valid for a while.
            length = len(generation.tokens)
            if length >= first + room:
                first = min(length, length - room // 2 + unit - 1) // unit * unit
            # A canvas keeps one spare mask, at which the text can end.
            self._window = range(first, min(generation.limit + 1, first + room))
            for step in self.sampler.decode(generation, self._window):
                self.passes += 1
                if isinstance(sequence, DraftingSequence):
                    yield from self._check_drafts(step, sequence)
                else:
                    draws = yield from self._forward(step, sequence)
                    yield from self.commit(list(step.predictions), draws)
                self._show(max(step.predictions))
        return first > 0

    def _check_drafts(self, step: DecodeStep, sequence: DraftingSequence) -> Request[None]:
        """Run a step with a tree of drafts below it, and commit the model's own tokens along the tree."""
        assert step.run is not None
        assert self._drafter is not None
        generation = self.generation
        index = len(self.generation.tokens)
        node = self._tree(self._drafter)
        sequence.widths = self._step_sizes()
        sequence.tree, owners = self._drafter.slots(node, generation.mask)
        reads = []
        guess = Guess(self.settings.temperature)
        for slot, (owner, mask) in enumerate([(node, 0), *owners], len(step.tokens) - 1):
            depth = len(owner.path) + mask
            if mask:
                reads.append((slot, Read(guess, self._keys(depth), owner.guesses.append)))
            else:
                arguments = self.target(index + depth), *self._keys(depth)
                reads.append((slot, Read(self._draw, arguments, owner.draws.append, self._steer(owner.path))))
        sequence.queue(step, step.run, reads)
        yield [sequence]
        if not sequence.tree:
            node.children.clear()
        accepted = []
        while True:
            self._upcoming_keys.popleft()
            yield from self.commit([len(generation.tokens)], node.draws)
            if generation.finish is not None or generation.tokens[-1] not in node.children:
                break
            node = node.children[generation.tokens[-1]]
            accepted.append(owners.index((node, 0)))
        sequence.accept(accepted)
        self._drafter.leave_at(node)

    def _tree(self, drafter: Drafter) -> DraftNode:
        tokens = self.generation.tokens
        room = min(self.generation.limit, self._window.stop) - len(tokens) - 1
        if self.settings.draft_slots:
            return drafter.tree_of(tokens, room, self.settings.draft_slots)
        return drafter.usual_tree(tokens, room, self._tree_sizes())

    def _tree_sizes(self) -> TreeSizes:
        return tree_sizes(self._device.type == "cpu", self.llm.scheduler.running)

    def _step_sizes(self) -> list[int]:
        """That a step may be padded to. The default trees have few, since each is recorded."""
        if not self.settings.draft_slots:
            return sorted({1, *(1 + slots for slots in self._tree_sizes())})
        most = 1 + self.settings.draft_slots
        return [*(size for size in step_sizes(self._device) if size < most), most]

    def _keys(self, ahead: int) -> tuple[int, int]:
        """For the noise of the draw that many after the next."""
        while len(self._upcoming_keys) <= ahead:
            self._upcoming_keys.append(noise_keys(self._rng))
        return self._upcoming_keys[ahead]

    def commit(self, indices: Sequence[int], draws: Sequence[Sequence[float]]) -> Request[None]:
        """Commit some of a step's predictions, which start at the first mask. Each is a result of `Draw`."""
        generation = self.generation
        chosen = self.choose(indices, draws)
        generation.ahead |= chosen
        if self.settings.revise is None or (len(chosen) == len(indices) and not (yield from self._revise())):
            while generation.finish is None and len(generation.tokens) in generation.ahead:
                self._append(generation.ahead.pop(len(generation.tokens)))

    def _show(self, last_index: int) -> None:
        generation = self.generation
        if self._watch is not None:
            end = 0 if generation.finish else max([last_index, *generation.ahead]) + 1
            later = (generation.ahead.get(index) for index in range(len(generation.tokens), end))
            pieces = [
                None if token is None else self._bytes(token).decode(errors="replace") for token in later
            ]
            self._watch(Written(self._streamable_text(), pieces, self.reasoning))

    def choose(self, indices: Sequence[int], draws: Sequence[Sequence[float]]) -> dict[int, int]:
        """Let the sampler select among the tokens that were drawn."""
        drawn = zip(indices, draws, strict=True)
        predictions = [
            Prediction(index, int(token), exp(logprob), *ratings)
            for index, (token, logprob, _, *ratings) in drawn
        ]
        if not self.sampler.commits_any_end:
            predictions[1:] = [
                prediction for prediction in predictions[1:] if prediction.token not in self.prompt.ends
            ]
        selected = self.sampler.select(predictions, self.generation)
        if not selected:
            raise BothwaysError(
                f"{type(self.sampler).__name__} selected no token", "make it select at least one in each step"
            )
        return {prediction.at: prediction.token for prediction in selected}

    def target(self, index: int) -> int:
        """A token whose log probability at that index comes back with the draw."""
        return 0

    def _forward(self, step: DecodeStep, sequence: CachedSequence) -> Request[list[list[float]]]:
        """Run a decode step, and draw a token for each of its predictions."""
        draws: list[list[float]] = []
        reads = [
            (
                slot,
                Read(self._draw, (self.target(index), *noise_keys(self._rng)), draws.append, self._steer()),
            )
            for index, slot in step.predictions.items()
        ]
        if step.run is None:
            trie = self.llm.new_trie(self.prompt.first)
            trie.read(trie.root.extend(step.tokens[1:]), reads[0][1])
            yield [trie]
        elif self._unprompted is None:
            sequence.queue(step, step.run, reads)
            yield [sequence]
        else:
            yield from self._with_guidance(step, reads, sequence, self._unprompted)
        return draws

    def _with_guidance(
        self,
        step: DecodeStep,
        reads: list[tuple[int, Read]],
        sequence: CachedSequence,
        unprompted: CachedSequence,
    ) -> Request[None]:
        """Run the step without its prompt, and then with it. Only work that is yielded keeps its pages."""
        assert step.run is not None
        self.passes += 1
        prompt_slots = 1 + max(0, self.generation.start - self._window.start)
        hidden = replace(step, tokens=without_prompt(self.llm, step.tokens, prompt_slots))
        rows: list[Distribution] = []
        unprompted.queue(hidden, step.run, [(slot, Read(None, (0,), rows.append)) for slot, _ in reads])
        yield [unprompted, sequence]
        scale = self.settings.guidance or 0.0
        pairs = zip(reads, rows, strict=True)
        sequence.queue(step, step.run, [(slot, guided(read, row, scale)) for (slot, read), row in pairs])
        yield [sequence, unprompted]

    def _steer(self, drafts: Sequence[int] = ()) -> Steer | None:
        if not self._steering.is_needed:
            return None
        generation = self.generation
        return self._steering.after(
            [*generation.tokens, *generation.ahead.values()], generation.start, drafts
        )

    def _revise(self) -> Request[bool]:
        """Mask some of a finished block again, once for each block. Return whether that happened.

        Until then the whole block stays in `ahead`, in the order that it was committed.
        """
        llm = self.llm
        ahead = self.generation.ahead
        first = self._window.start
        self._is_revised = not self._is_revised and len(ahead) > 1
        if self._is_revised:
            self.passes += 2  # a forward and a backward pass
            text = self.generation.canvas(range(first, max(self._window.stop, max(ahead) + 1)))[1:]
            order = [index - first for index in ahead]
            count = self.settings.revise or 0
            example = llm.example(text, first=self.prompt.first)
            revision = PendingGradient(
                partial(self.sampler.tokens_to_revise, llm.runner, example, order, count)
            )
            yield [revision]
            for index in revision.result:
                del ahead[first + index]
        return self._is_revised

    def _append(self, token: int) -> None:
        generation = self.generation
        tokenizer = self.llm.tokenizer
        if token in self.prompt.ends:
            generation.finish = "end"
            self.end = token
        else:
            piece = self._bytes(token)
            self._reader.add(
                self._utf8.decode(piece if generation.tokens else piece.removeprefix(tokenizer.prefix_space))
            )
            generation.tokens.append(token)
            self._steering.accept(token)
            if self._drafter is not None:
                self._drafter.learn(generation.tokens)
            if len(generation.tokens) == generation.limit:
                generation.finish = "length"
        if generation.finish is not None:
            self._reader.finish()
        self._take_answer()

    def _take_answer(self) -> None:
        """Up to any stop string. One in the reasoning stops nothing."""
        searched = len(self.text)
        self.text = self._reader.answer
        places = (self.text.find(stop, max(0, searched - len(stop))) for stop in self.settings.stop)
        found = [at for at in places if at >= 0]
        if found:
            self.text = self.text[: min(found)]
            self.generation.finish = "stop"

    def _bytes(self, token: int) -> bytes:
        return self.llm.tokenizer.token_bytes[token] or self.prompt.spellings.get(token, "").encode()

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
        if self._drafter is not None:
            return DraftingSequence(self._step_sizes())
        if sampler.is_causal:
            return ExactSequence([1], shares)
        return ExactSequence([block + sampler.shift, 2 * block], shares, unsettled=block + sampler.shift)
