r"""A hint from the right side about which fills are worth trying.

After "The", "dog" is the default model's 1,557th guess. After " barked at the.\nThe" it is the
15th. So we show the model the right side first, and mix what it then expects with the left
context's own prediction. This needs no training and no special layout. It only decides what is
tried, and is no part of any score.
"""

import math

import torch
from torch import Tensor

from bothways.decode.drafts import Draft, Search
from bothways.decode.tree import Node
from bothways.decode.windows import beginning

RIGHT_TOKENS = 8
LEFT_TOKENS = 10


def rehearsal_nodes(search: Search, before: Draft, literal: str) -> list[Node]:
    """The node before the gap, and its twin after the right side. Nothing, if that side has no words."""
    vocabulary = search.vocabulary
    right = beginning(search.decoder, literal, RIGHT_TOKENS)[0].rstrip()
    if not any(character.isalnum() for character in right):
        return []
    left = before.text.removesuffix(" ")
    spelled = vocabulary.encode(left)
    tail = left[spelled.starts[-LEFT_TOKENS] :] if len(spelled.tokens) > LEFT_TOKENS else left
    rehearsed = vocabulary.encode(right + (".\n" if right[-1].isalnum() else "\n") + tail)
    nodes = [search.stem.extend(spelled.tokens), search.tree.root.extend(rehearsed.tokens)]
    return nodes if all(node.position < search.decoder.window for node in nodes) else []


def lift_from(left: Tensor, *hints: Tensor) -> Tensor:
    """What to add to the left context's log probabilities to get an even mixture of them and the hints."""
    mixture = torch.stack([left, *hints]).logsumexp(0) - math.log(1 + len(hints))
    return (mixture - left).nan_to_num(0.0, 0.0, 0.0)


def patience(following: int) -> float:
    """How much of a lift still counts once that many tokens of the right side have really been scored."""
    return max(0.0, 1 - following / RIGHT_TOKENS)
