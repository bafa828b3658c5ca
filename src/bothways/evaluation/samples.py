"""The quality of conditional samples, by MAUVE: at 1 they pass for the data."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from random import Random
from typing import Any

import torch

from bothways.corpus.packing import Piece
from bothways.decode.decoder import Decoder
from bothways.decode.jobs import Job, run_jobs, together
from bothways.decode.known import Holes
from bothways.errors import unless_failed
from bothways.methods import conditioning
from bothways.model.check import checked_network
from bothways.model.device import choose_dtype
from bothways.model.opening import open_model


def mauve(decoder: Decoder, windows: Iterable[Piece], seed: int, judge: str) -> dict[str, float]:
    """Each window keeps a prefix and a suffix, as in the infilling query, and the model writes its middle."""
    from mauve import compute_mauve

    decoder.network.require_layouts()
    device, vocabulary = decoder.network.device, decoder.vocabulary
    opened = open_model(judge, device, choose_dtype(None, device))
    judge_network, judge_vocabulary = checked_network(opened.model, opened.tokenizer)

    def features(tokens: list[int]) -> Any:
        """A mean over the text. MAUVE's usual last token would lie in the suffix, which all texts share."""
        text = vocabulary.spell(tokens).decode(errors="replace")
        ids = [judge_vocabulary.bos, *judge_vocabulary.encode(text).tokens][: judge_network.context]
        with torch.no_grad():
            states = opened.model.base_model(input_ids=torch.tensor([ids], device=device), use_cache=False)[0]
        return states[0, 1:].float().mean(0).cpu()

    def job(number: int, window: Piece) -> Job[list[list[int]]]:
        chance, example = Random(f"{seed}:{number}"), decoder.example(window.tokens, window.prompt)
        given, asked = conditioning.after_prompt(
            example, conditioning.infill(len(window.tokens) - window.prompt, chance)
        )
        with_future = Holes(decoder, window.tokens, given, asked, chance).in_own_order()
        without = Holes(decoder, window.tokens, set(range(asked[0])), asked, chance)
        drawn = yield from together(
            [
                holes.sample(1, lambda _, __, token: bool(vocabulary.pieces[token]))
                for holes in (with_future, without)
            ]
        )
        # Only the middle is the model's, so every text ends with the true suffix.
        end = asked[-1] + 1
        return [window.tokens, *(path.tokens[:end] + window.tokens[end:] for [path] in drawn)]

    outcomes = run_jobs(decoder, (job(*numbered) for numbered in enumerate(windows)))
    rows = [torch.stack([*map(features, unless_failed(texts))]) for texts in outcomes]
    true, *sampled = torch.stack(rows, dim=1).numpy()
    with _without_native_warnings():
        scores = [
            float(compute_mauve(p_features=true, q_features=own, seed=seed % 2**30).mauve) for own in sampled
        ]
    return dict(zip(("mauve", "mauve_no_future"), scores, strict=True))


@contextmanager
def _without_native_warnings() -> Iterator[None]:
    """faiss complains, from C, that ten points a cluster are few. That is MAUVE's own choice."""
    sys.stderr.flush()
    kept, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 2)
    try:
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)
        os.close(nowhere)
