"""Which token follows which in a drafter's samples.

A mask guesses in the same pass that draws the token before its own, and so cannot know that one. By the time
that its guesses are used, it is known, and these counts correct their chances for it.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, pairwise
from pathlib import Path

from bothways.files.opening import InputFile, open_rows

MOST_ANSWERS = 2000  # more would hold up the first call
PRIOR_COUNT = 10  # after a token that was seen this often, its counts weigh as much as chance
COUNTS_WEIGHT = 0.25  # the mask knew most of what they say, and a small corpus makes them noisy
REPEAT_LIFT = 0.1  # a mask often guesses the token before its own


class Bigrams:
    def __init__(self, texts: Iterable[Sequence[int]] = ()) -> None:
        self._singles = Counter[int]()
        self._pairs = Counter[tuple[int, int]]()
        for tokens in texts:
            self._singles.update(tokens)
            self._pairs.update(pairwise(tokens))
        self._total = self._singles.total()

    def corrected(self, chances: Mapping[int, float], before: int) -> dict[int, float]:
        """The chances of those tokens, given the one before. All other tokens keep their weight."""
        weights = {token: chance * self._lift(before, token) for token, chance in chances.items()}
        total = sum(weights.values()) + max(0.0, 1 - sum(chances.values()))
        return {token: weight / total for token, weight in weights.items()}

    def _lift(self, before: int, token: int) -> float:
        """It grows with how much likelier the token is there than anywhere."""
        share = (self._singles[token] + 0.5) / (self._total + 1)
        ratio = (self._pairs[before, token] / share + PRIOR_COUNT) / (self._singles[before] + PRIOR_COUNT)
        return math.pow(ratio, COUNTS_WEIGHT) * (REPEAT_LIFT if token == before else 1)


def sampled_answers(samples: Path) -> Iterator[list[int]]:
    """The tokens of the first answers in a drafter's file of samples, if it still has one."""
    if samples.is_file():
        with open_rows(InputFile(str(samples))) as source:
            for row in islice(source.rows, MOST_ANSWERS):
                yield row.fields["ids"][1 + row.fields["given"] :]
