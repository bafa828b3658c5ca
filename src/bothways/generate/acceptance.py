"""How often a drafter's guesses have been right."""

from collections import defaultdict
from collections.abc import Mapping

# The prior: how often a mask is right if those before it were, and how many tries that counts for.
USUAL_ACCEPTANCE = 0.55
PRIOR_TRIES = 3
# The masks rest once they have used up the misses that they are allowed. Each hit earns them more.
FIRST_MISSES = 7
MISSES_FOR_A_HIT = 4  # on a CPU, a pass with masks costs about a fifth more
MOST_MISSES = 16
MISSES_AFTER_A_REST = 4
FIRST_REST = 16  # tokens
REST_GROWTH = 4


class Acceptance:
    """For each of a drafter's masks, how its guesses have fared when those before it were right."""

    def __init__(self) -> None:
        # Tries, tries in which its best token was right, in which any was, and the expected number of those.
        self._counts: dict[int, list[float]] = defaultdict(lambda: [0.0] * 4)
        self._misses_left: float = FIRST_MISSES
        self._next_rest = FIRST_REST
        self._rest = 0

    @property
    def is_resting(self) -> bool:
        return self._rest > 0

    def count(self, mask: int, guess: Mapping[int, float], token: int) -> None:
        outcome = 1, max(guess, key=guess.__getitem__) == token, token in guess, sum(guess.values())
        self._counts[mask] = [total + new for total, new in zip(self._counts[mask], outcome, strict=True)]
        if mask == 0:
            self._note(is_right=outcome[1])

    def pass_token(self) -> None:
        self._rest = max(0, self._rest - 1)

    def _note(self, is_right: bool) -> None:
        if is_right:
            self._misses_left = min(MOST_MISSES, self._misses_left + MISSES_FOR_A_HIT)
            if self._misses_left > FIRST_MISSES:
                self._next_rest = FIRST_REST
        elif self._misses_left > 1:
            self._misses_left -= 1
        else:
            self._misses_left = MISSES_AFTER_A_REST
            self._rest = self._next_rest
            self._next_rest *= REST_GROWTH

    def rate(self, mask: int) -> float:
        tries, best_right, _, _ = self._counts[mask]
        return (best_right + USUAL_ACCEPTANCE * PRIOR_TRIES) / (tries + PRIOR_TRIES)

    def trust(self, mask: int) -> float:
        """The factor by which its own chances should be corrected."""
        _, _, any_right, expected = self._counts[mask]
        return (any_right + PRIOR_TRIES) / (expected + PRIOR_TRIES)
