"""Scoring with a masked model: pseudo-log-likelihood, with the rest of a word masked (Kauf and Ivanova 2023).

Each token is predicted from all the others, except for the later tokens of its own word, which would give it
away. The sum is no probability of the text, but it ranks texts much as one would.
"""

from collections.abc import Iterable
from functools import partial
from typing import cast

from bothways.engine.layouts import PendingTexts
from bothways.engine.reductions import Read
from bothways.engine.scheduler import Request
from bothways.inference.boundaries import Boundary
from bothways.inference.context import around
from bothways.inference.surprisal import TokenMeasures, TokenScores
from bothways.llm import LLM
from bothways.model.masked import MaskedRunner


def masked_scores(engine: LLM, text: str, tokens: list[int], skipped: int) -> Request[TokenScores]:
    """The first `skipped` tokens are context, and are not predicted."""
    mask, words = cast(MaskedRunner, engine.runner).mask, engine.tokenizer.word_ids(text)
    measures, measured = TokenMeasures(engine.tokenizer), [[0.0] * 4] * (len(tokens) + 1)
    engine.expected_tokens += (len(tokens) - skipped) * min(len(tokens), engine.window)

    def texts() -> Iterable[tuple[list[int], dict[int, Read]]]:
        for index in range(skipped, len(tokens)):
            window = around(engine, index, index + 1, len(tokens))
            assert window is not None
            masked = [mask if at >= index and words[at] == words[index] else tokens[at] for at in window]
            store = partial(measured.__setitem__, index)
            yield masked, {index - window.start: Read(measures, (tokens[index], Boundary.NONE), store)}

    yield [PendingTexts(texts())]
    return TokenScores.of(measured)
