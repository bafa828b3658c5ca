r"""Hints from the text after a gap. They decide what a search tries, and are no part of any score.

The prefix alone proposes badly. After "The", "dog" is the default model's 1,557th guess, but after " barked
at the.\nThe" it is the 15th. So the model also reads the suffix before the prefix, and its prediction there
is mixed into the proposals. That needs no training. A model that conditions on later tokens is asked as well.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from bothways.engine.queries import next_logprobs
from bothways.engine.reductions import Distribution, best_first, stacked
from bothways.engine.scheduler import Request
from bothways.engine.trie import Node
from bothways.inference.candidates import Candidate, Search
from bothways.inference.constraint import whole_text
from bothways.inference.context import beginning, continuing
from bothways.inference.gaps import Gap, word_start

SUFFIX_TOKENS = 8  # that a conditional model is given
REORDERED_SUFFIX_TOKENS = 16
REORDERED_PREFIX_TOKENS = 8
CONDITIONAL_PREFIX_TOKENS = 16
CONDITIONAL_LENGTHS = 2  # the gap's length in tokens is unknown, so this many of the shortest are tried


def suffix_proposal_nodes(search: Search, before: Candidate, literal: str) -> list[Node]:
    """The node before the gap, and the same after the suffix. Nothing, if the suffix has no words.

    Where no space comes before the gap, as at the start of a text, a third node is for `spaced_words`.
    """
    tokenizer = search.tokenizer
    right = beginning(search.engine, literal.removeprefix(word_start(literal)), REORDERED_SUFFIX_TOKENS)[
        0
    ].rstrip()
    if not any(character.isalnum() for character in right):
        return []
    left = before.text.removesuffix(" ")
    encoding = tokenizer.encode(left)
    is_long = len(encoding.tokens) > REORDERED_PREFIX_TOKENS
    tail = left[encoding.starts[-REORDERED_PREFIX_TOKENS] :] if is_long else left
    if not left:  # the gap begins a sentence, so the suffix should end one
        right = right.rstrip(",;:-–—( ")
        right += "." * right[-1].isalnum()
    is_spaced = left != before.text or left[-1:].isalnum() or tokenizer.prefix_space
    texts = [f"{right}\n{tail}", *([] if is_spaced else [right])]
    nodes = [search.stem.extend(encoding.tokens)]
    nodes += [search.trie.root.extend(tokenizer.encode(text).tokens) for text in texts]
    return nodes if all(node.position < search.engine.window for node in nodes) else []


def spaced_words(search: Search, row: Distribution) -> Iterator[tuple[str, float]]:
    """The likeliest words to follow the suffix, with their log probabilities.

    The next sentence often begins as this one did. And " Oslo" is one token, where "Oslo" is two rare ones.
    """
    pieces = search.tokenizer.token_bytes
    for token, logprob in best_first(stacked([row]))[0]:
        if token < len(pieces) and pieces[token][:1] == b" " and (word := whole_text(pieces[token][1:])):
            yield word, logprob


def proposal_bonus(left: Tensor, *proposals: Tensor) -> Tensor:
    """What to add to the prefix's log probabilities to mix them evenly with the other proposals."""
    mixture = torch.stack([left, *proposals]).logsumexp(0) - math.log(1 + len(proposals))
    return (mixture - left).nan_to_num(0.0, 0.0, 0.0)


def conditional_proposal(search: Search, gap: Gap, before: Candidate, literal: str) -> Request[Tensor | None]:
    """Log probabilities for the gap's first token, given both sides. None if the model cannot say."""
    engine = search.engine
    right = continuing(engine, beginning(engine, literal, SUFFIX_TOKENS)[0].rstrip(" "))
    shortest = max(1, gap.min_words if gap.counted_tokens is None else gap.counted_tokens[0])
    lengths = range(shortest, min(shortest + CONDITIONAL_LENGTHS, gap.max_tokens + 1))
    left = engine.tokenizer.encode(before.text.removesuffix(" ")).tokens[-CONDITIONAL_PREFIX_TOKENS:]
    if (
        not (engine.method.sees_ahead and right and lengths)
        or len(left) + lengths[-1] + len(right) >= engine.window
    ):
        return None
    texts = ([*left, *[0] * length, *right] for length in lengths)
    queries = [
        (text, [*range(len(left)), *range(len(text) - len(right), len(text))], [len(left)]) for text in texts
    ]
    return (yield from next_logprobs(engine, queries)).logsumexp(0) - math.log(len(lengths))
