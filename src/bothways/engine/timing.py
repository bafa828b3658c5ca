"""What the engine learns from its own passes: how long they take, and how often a drafter is right."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low

import torch

SHORT_TOKENS = 256  # a request is short until it has run this many
TRICKLE = 0.1  # of a pass
FEWEST_TOKENS = 4  # of a share, so that every request moves
SMALLEST_PASS = 32
SMOOTHING = 0.3

# Until it has been measured: a step of this many more tokens takes twice as long, and the adapter adds this
# share.
FREE_TOKENS_ON_CPU, FREE_TOKENS_ON_GPU, ADAPTER_SHARE = 18, 128, 0.12
TIMINGS_KEPT, STEPS_REMEMBERED = 5, 400
# Until its drafts have been checked: how often a mask is right if those before it were, and over how many
# tries.
USUAL_ACCEPTANCE, PRIOR_TRIES = 0.55, 3
FADING = 0.995  # at each token, so that a drafter that was given up is tried again


@dataclass
class FairShares:
    """Divides a forward pass among clients who all wait for their answers, as a server's do.

    Without it the oldest request fills every pass, which suits a file. With it a pass is kept short, so that
    a new request soon joins one, and each request that waits gets an equal share. While any request is still
    short, the long ones together get only a trickle.
    """

    seconds: float  # how long a pass should take
    tokens: float = 64  # how many fit into that time, as far as is known

    def share(self, spent: Sequence[int], used: int, has_short: bool) -> int:
        """For the first of the requests that have yet to get theirs, given the tokens that each has run."""
        left = self.tokens - used
        if not has_short:
            return max(FEWEST_TOKENS, int(left / len(spent)))
        short = sum(tokens < SHORT_TOKENS for tokens in spent)
        if spent[0] < SHORT_TOKENS:
            return max(FEWEST_TOKENS, int(left / short))
        return max(FEWEST_TOKENS, int(TRICKLE * self.tokens / (len(spent) - short)))

    def measure(self, tokens: int, seconds: float, most: int) -> None:
        """A nearly empty pass says little, since it mostly waits for the weights."""
        if tokens >= self.tokens / 2 or seconds > self.seconds:
            fitting = min(tokens * self.seconds / max(seconds, 1e-6), most)
            self.tokens = max(SMALLEST_PASS, self.tokens + SMOOTHING * (fitting - self.tokens))


class StepTimes:
    """The seconds of a decode step, by its number of tokens and by whether a gated adapter runs."""

    def __init__(self, device: torch.device) -> None:
        self._free_tokens = FREE_TOKENS_ON_CPU if device.type == "cpu" else FREE_TOKENS_ON_GPU
        # For each kind of step, its last times over the expected, and the step at which it last ran.
        self._ratios: dict[tuple[int, bool], deque[float]] = defaultdict(lambda: deque(maxlen=TIMINGS_KEPT))
        self._last_steps: dict[tuple[int, bool], int] = {}
        self._steps, self._level, self._last_correction = 0, 1.0, 1.0

    def measure(self, tokens: int, is_adapted: bool, seconds: float) -> None:
        """A machine's speed drifts, so each time is kept as a multiple of the level at that moment."""
        kind, ratio = _kind_of(tokens, is_adapted), seconds / self._expected(tokens, is_adapted)
        self._level = self._level if self._steps else ratio
        if not self._is_known(kind):
            self._ratios[kind].clear()
        usual = self._correction(kind)
        self._ratios[kind].append(ratio / self._level)
        if len(self._ratios[kind]) == TIMINGS_KEPT:
            self._level *= (ratio / usual / self._level) ** SMOOTHING
            self._last_correction = usual
        self._steps += 1
        self._last_steps[kind] = self._steps

    def relative(self, sequences: int, slots: int, is_adapted: bool) -> float:
        """The time with that many slots for each sequence, over the time with one."""
        drafting, plain = (sequences * slots, is_adapted), (sequences, False)
        times = [self._expected(*step) * self._correction(_kind_of(*step)) for step in (drafting, plain)]
        return max(1 + (slots - 1) / FREE_TOKENS_ON_GPU, times[0] / times[1])

    def _expected(self, tokens: int, is_adapted: bool) -> float:
        return (1 + (tokens - 1) / self._free_tokens) * (1 + ADAPTER_SHARE * is_adapted)

    def _is_known(self, kind: tuple[int, bool]) -> bool:
        return self._steps - self._last_steps.get(kind, -STEPS_REMEMBERED) < STEPS_REMEMBERED

    def _correction(self, kind: tuple[int, bool]) -> float:
        """The median of its own. Until there are enough, that of the last step has a vote."""
        ratios = list(self._ratios[kind]) if self._is_known(kind) else []
        return median_low([*ratios, self._last_correction][:TIMINGS_KEPT])


def _kind_of(tokens: int, is_adapted: bool) -> tuple[int, bool]:
    """Sizes within a factor of about 1.4 are alike."""
    return (tokens * tokens).bit_length(), is_adapted


class Acceptance:
    """For each of a drafter's masks, how its guesses have fared when those before it were right."""

    def __init__(self) -> None:
        # Tries, tries in which its best token was right, in which any was, and in which it expected one to
        # be.
        self._counts: dict[int, list[float]] = defaultdict(lambda: [0.0] * 4)

    def count(self, mask: int, guess: Mapping[int, float], token: int) -> None:
        outcome = 1, next(iter(guess)) == token, token in guess, sum(guess.values())
        self._counts[mask] = [total + new for total, new in zip(self._counts[mask], outcome, strict=True)]

    def fade(self) -> None:
        for mask, counts in self._counts.items():
            self._counts[mask] = [FADING * total for total in counts]

    def rate(self, mask: int) -> float:
        tries, best_right, _, _ = self._counts[mask]
        return (best_right + USUAL_ACCEPTANCE * PRIOR_TRIES) / (tries + PRIOR_TRIES)

    def trust(self, mask: int) -> float:
        """The factor by which its own chances should be corrected."""
        _, _, any_right, expected = self._counts[mask]
        return (any_right + PRIOR_TRIES) / (expected + PRIOR_TRIES)
