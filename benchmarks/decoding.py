"""Wall time at batch 1, beside transformers' generate and a sampler like the one that LLaDA ships.

python benchmarks/decoding.py

The weights are a causal model's, so this measures speed alone. docs/results.md has the quality.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import bothways
from bothways.methods import Block
from bothways.settings import DEFAULT_MODEL

PROMPT_TOKENS, NEW_TOKENS, BLOCK, PER_PASS = 64, 128, 8, 4
MASK = 1


@torch.no_grad()
def uncached(model: Any, prompt: list[int], passes: int) -> None:
    """The first passes of: the whole canvas with full attention and every slot's logits, for one token."""
    canvas = torch.tensor([prompt + [MASK] * NEW_TOKENS], device=model.device)
    everything = torch.ones(1, 1, canvas.shape[1], canvas.shape[1], dtype=torch.bool, device=model.device)
    for _ in range(passes):
        confidence, tokens = (
            model(canvas, attention_mask=everything, use_cache=False).logits[0].softmax(-1).max(-1)
        )
        surest = confidence.masked_fill(canvas[0] != MASK, -1).argmax().item()
        canvas[0, surest] = tokens[surest]


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-m", "--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--uncached-passes", type=int, default=16, help="all 128 cost the same, so some are timed"
    )
    parser.add_argument("--static", action="store_true", help="also with the compiled step, warmed up")
    arguments = parser.parse_args()

    causal = bothways.load(arguments.model)
    decoder = causal._decoder
    decoder.vocabulary.ends = frozenset()  # every side writes all its tokens
    in_blocks = replace(bothways.load(arguments.model)._decoder, method=Block(block_size=BLOCK, shift=True))
    in_blocks.vocabulary.ends = frozenset()
    in_blocks.example = lambda *given: replace(decoder.example(*given), mask=MASK)
    block = bothways.LanguageModel(in_blocks, "block")
    peer = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=decoder.network.model.dtype).to(
        decoder.network.device
    )
    text = " the" * PROMPT_TOKENS
    prompt = [decoder.vocabulary.bos, *decoder.vocabulary.encode(text).tokens]
    ids = torch.tensor([prompt], device=peer.device)

    def theirs(count: int) -> None:
        peer.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            min_new_tokens=count,
            max_new_tokens=count,
            pad_token_id=0,
        )

    def ours(lm: bothways.LanguageModel, **options: Any) -> float:
        lm.generate(text, max_tokens=32, **options)  # so that the weights are in the form that it uses
        return seconds(lambda: lm.generate(text, max_tokens=NEW_TOKENS, **options))

    theirs(2)
    passes = arguments.uncached_passes
    ratios: dict[str, list[float]] = {}
    for _ in range(arguments.rounds):
        plain = seconds(lambda: theirs(NEW_TOKENS))
        slow = seconds(lambda: uncached(peer, prompt, passes)) * NEW_TOKENS / passes
        for cache in ["exact", *["static"] * arguments.static]:
            single, parallel = ours(causal, cache=cache), ours(block, cache=cache, per_pass=PER_PASS)
            print(
                f"generate {plain:.1f} s, uncached {slow:.0f} s; "
                f"{cache}: causal {single:.1f} s, blocks {parallel:.1f} s"
            )
            found = {
                "causal / generate": plain / single,
                "blocks / generate": plain / parallel,
                "blocks / uncached": slow / parallel,
            }
            for name, ratio in found.items():
                ratios.setdefault(f"{cache} {name}", []).append(ratio)
    for name, values in ratios.items():
        print(
            f"{name}: {statistics.median(values):.2f} times as fast ({min(values):.2f} to {max(values):.2f})"
        )


if __name__ == "__main__":
    main()
