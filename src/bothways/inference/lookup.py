"""Prompt lookup: a text that repeats its context is its own draft.

A draft is checked in the same forward pass that gives the next token, and with the noise that plain decoding
would use at each place. So the text is the model's own, and a wrong draft costs only its slots.
"""

from collections.abc import Sequence

import torch

KEY_LENGTHS = (4, 2, 1)  # of the endings that are looked up, in order
# By the length of the match, how often the token after it is right, until the text itself says otherwise.
USUAL_RATES = (0.0, 0.15, 0.3, 0.45, 0.6, 0.7, 0.75, 0.8, 0.9)
PRIOR_TRIES = 4
MOST_SLOTS = 15
# A pass of this many slots takes twice as long as a pass of one.
FREE_SLOTS = {"cpu": 12}
FREE_SLOTS_ON_GPU = 128
CAUTION = 2.0  # a slot must be expected to save this many times what it costs


class PromptLookup:
    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], int] = {}  # where each ending was last followed by something
        self._read = 0
        self._rights, self._tries = (
            [rate * PRIOR_TRIES for rate in USUAL_RATES],
            [PRIOR_TRIES] * len(USUAL_RATES),
        )

    def draft(self, tokens: Sequence[int], most: int, least_chance: float) -> list[int]:
        """What followed the text's ending the last time, while all of it is that likely to be right."""
        end, matched = self._match(tokens, len(tokens))
        drafts: list[int] = []
        chance = 1.0
        while matched and len(drafts) < most:
            length = min(matched + len(drafts), len(USUAL_RATES) - 1)
            chance *= self._rights[length] / self._tries[length]
            if chance < least_chance:
                break
            at = end + len(drafts)
            drafts.append(tokens[at] if at < len(tokens) else drafts[at - len(tokens)])
        return drafts

    def learn(self, tokens: Sequence[int]) -> None:
        """Count whether the last token would have been drafted, whether or not it was."""
        end, matched = self._match(tokens, len(tokens) - 1)
        if matched:
            self._tries[matched] += 1
            self._rights[matched] += tokens[end] == tokens[-1]

    def _match(self, tokens: Sequence[int], length: int) -> tuple[int, int]:
        """Where an ending of the first `length` tokens ended before, and how many tokens agree there."""
        for end in range(self._read, length):
            self._ends |= {tuple(tokens[end - size : end]): end for size in KEY_LENGTHS if size <= end}
        self._read = max(self._read, length)
        for size in KEY_LENGTHS:
            if (
                size <= length
                and (found := self._ends.get(tuple(tokens[length - size : length]))) is not None
            ):
                matched = size
                while (
                    matched < min(found, len(USUAL_RATES) - 1)
                    and tokens[found - 1 - matched] == tokens[length - 1 - matched]
                ):
                    matched += 1
                return found, matched
        return 0, 0


def least_chance(sequences: int, device: torch.device) -> float:
    """A right draft saves one sequence's share of a pass, which in a large batch is about one slot."""
    return CAUTION * sequences / (sequences + FREE_SLOTS.get(device.type, FREE_SLOTS_ON_GPU))
