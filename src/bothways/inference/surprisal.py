"""Surprisal from left to right, which must know where words end."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache, partial
from itertools import accumulate

import torch
from torch import Tensor

from bothways.engine.reductions import Read, Reduction
from bothways.engine.scheduler import Request
from bothways.engine.trie import TokenTrie
from bothways.inference.markup import is_unspaced
from bothways.llm import LLM
from bothways.model.tokenizer import Encoding, Tokenizer

# Where words end, in tokens.
#
# Most tokenizers attach a space to the word after it, so a word's own tokens do not say that it has ended: "
# cat" is also the start of " cats". What says so is the next token, if it begins with a boundary.

JOINERS = (b"'", "’".encode(), b"-", b"_")


class Boundary(IntEnum):
    """Each kind is a set of tokens that could come next. Up to NOT_A_LETTER, it includes those before it."""

    NONE = 0
    SPACE = 1  # what minicons counts, at the end of a text too
    WHITE_SPACE = 2
    NOT_A_LETTER = 3
    END_OF_WORD = 4  # also the end of the text, but no apostrophe or hyphen, after which a word goes on
    END_OF_TEXT = 5  # any special token, since models end a middle with different ones


@dataclass(frozen=True)
class BoundaryLogprob(Reduction):
    """The log probability of a kind of boundary. A kind that has no tokens costs nothing."""

    tokenizer: Tokenizer

    def reduce(self, logprobs: Tensor, arguments: Tensor) -> Tensor:
        return self.of_probabilities(logprobs.exp(), arguments)

    def of_probabilities(self, probabilities: Tensor, kinds: Tensor) -> Tensor:
        members = _members(self.tokenizer, probabilities.shape[1], probabilities.device)
        mass = (probabilities @ members.T).gather(1, kinds).clamp_(min=torch.finfo().tiny)
        return mass.log_().mul_(members.amax(1)[kinds])


def boundaries_in(tokenizer: Tokenizer, text: str, encoding: Encoding) -> list[Boundary]:
    """The kind of boundary before each token, and after the last."""
    kinds = [Boundary.NONE, *(_before(tokenizer.token_bytes[token]) for token in encoding.tokens[1:])]
    kinds.append(Boundary.NONE if text[-1].isspace() else Boundary.SPACE)
    if is_unspaced(text):  # there a character is a row, and no space is needed to end it
        for index, end in enumerate(encoding.ends, 1):
            if is_unspaced(text[max(0, end - 2) : end]) and not text[end - 1].isascii():
                kinds[index] = Boundary.NONE
    return kinds


def first_token(text: str, encoding: Encoding, start: int) -> int:
    """The first token of the word at `start`. Tokens of white space alone go with the word after them."""
    if start == 0:
        return 0
    first = bisect_right(encoding.ends, start)
    while first > 0 and not text[encoding.starts[first - 1] : encoding.ends[first - 1]].strip():
        first -= 1
    return first


def _before(piece: bytes) -> Boundary:
    start = piece[:1]
    if start.isspace():
        return Boundary.SPACE if start == b" " else Boundary.WHITE_SPACE
    first = piece.decode(errors="replace")[:1]
    return Boundary.NONE if first.isalnum() or first in ("", "\ufffd") else Boundary.NOT_A_LETTER


@lru_cache(maxsize=4)
def _members(tokenizer: Tokenizer, size: int, device: torch.device) -> Tensor:
    """[kinds, vocabulary]: 1 for the tokens of each kind."""
    pieces = tokenizer.token_bytes + [b""] * (size - tokenizer.size)
    leading = torch.tensor(list(map(_before, pieces)))
    nested = [(leading > 0) & (leading <= kind) for kind in range(Boundary.END_OF_WORD)]
    special = torch.tensor([not piece for piece in pieces])
    joins = torch.tensor([piece.startswith(JOINERS) and not piece.startswith(b"--") for piece in pieces])
    return torch.stack([*nested, nested[-1] & ~joins | special, special]).float().to(device)


# Surprisal from left to right, with the entropy and rank of each prediction.
#
# A word's probability includes the probability that a boundary comes next, and leaves out the boundary that
# the word before has paid for (Pimentel and Meister 2024; Oh and Schuler 2024).

BITS = 1 / math.log(2)
OVERLAP = 4  # a later window spends one part in this many on text that is already scored


@dataclass(frozen=True)
class TokenScores:
    """Entry i is about the prediction of token i. The last is about what follows the text."""

    before: list[float]  # log probability of all the tokens before
    boundary: list[float]  # log probability of the kind of boundary that is there
    entropy: list[float]  # bits
    rank: list[int]

    @classmethod
    def of(cls, measured: list[list[float]]) -> "TokenScores":
        """From the results of `TokenMeasures`."""
        steps, boundaries, entropies, ranks = zip(*measured, strict=True)
        return cls([0.0, *accumulate(steps[:-1])], list(boundaries), list(entropies), list(map(int, ranks)))

    def surprisal(self, tokens: range, word_ending: bool) -> float:
        """In bits."""
        logprob = self.before[tokens.stop] - self.before[tokens.start]
        if word_ending:
            logprob += self.boundary[tokens.stop] - self.boundary[tokens.start]
        return max(0.0, -logprob * BITS)


@dataclass(frozen=True)
class TokenMeasures(Reduction):
    """From (a target, a kind of boundary): the log probability of each, the entropy and the target's rank."""

    tokenizer: Tokenizer

    def reduce(self, logprobs: Tensor, arguments: Tensor) -> Tensor:
        targets, kinds = arguments.split(1, dim=1)
        steps, shares = logprobs.gather(1, targets), logprobs.exp()
        boundaries = BoundaryLogprob(self.tokenizer).of_probabilities(shares, kinds)
        entropies = shares.mul_(logprobs).nansum(1, keepdim=True) * -BITS
        ranks = torch.gt(logprobs, steps, out=shares).sum(1, keepdim=True) + 1
        return torch.cat([steps, boundaries, entropies, ranks], 1)


def left_scores(
    engine: LLM, text: str, encoding: Encoding, skipped: int, bos: bool, shared: TokenTrie | None
) -> Request[TokenScores]:
    """The first `skipped` tokens are context, which needs no logits. Without BOS that must be at least one.

    Searches will use the `shared` trie, so it gets the score of every token in the first window.
    """
    tokens, kinds = encoding.tokens, boundaries_in(engine.tokenizer, text, encoding)
    targets, measures = [*tokens, 0], TokenMeasures(engine.tokenizer)
    measured = [[0.0] * 4] * len(targets)

    windows = [window for window in _windows(len(tokens), engine.window) if window[2] > skipped]
    engine.expected_tokens += sum(end - max(first, skipped) for _, first, end in windows)
    for start, first, end in windows:
        if bos:
            trie = shared if shared is not None and start == 0 else engine.new_trie()
        else:
            trie, start = engine.new_trie(tokens[start]), start + 1
        path = trie.root.extend(tokens[start : end - 1]).path()
        if trie is shared:
            trie.score(path[-1:])
        for index in range(max(first, skipped), end):
            store = partial(measured.__setitem__, index)
            trie.read(path[index - start], Read(measures, (targets[index], kinds[index]), store))
        yield [trie]
    return TokenScores.of(measured)


def _windows(count: int, window: int) -> list[tuple[int, int, int]]:
    """Sliding windows (start, first, end): predictions first..end are made from the tokens since `start`."""
    windows = [(0, 0, min(window, count + 1))]
    while (first := windows[-1][2]) <= count:
        start = first - window // OVERLAP
        windows.append((start, first, min(start + window, count + 1)))
    return windows
