"""Prompt lookup beside plain decoding, and beside transformers' `prompt_lookup_num_tokens`.

    python benchmarks/lookup.py

The first prompt asks for a function again with one name changed. The stories are where lookup can only cost.
"""

import inspect
import textwrap
from functools import partial
from itertools import product

import torch
from measuring import cold_seconds, parser_for, seconds, spread, warmed
from transformers import AutoModelForCausalLM

import bothways
from bothways.config import DEFAULT_MODEL

ROUNDS = 3
SOURCE = inspect.getsource(textwrap.shorten) + "\n"
EDIT = f"{SOURCE}# The same function, with `text` renamed to `line`:\n\ndef shorten(line"
PEOPLE = ("A baker", "The pilot", "My aunt", "An old king", "The child", "A sailor", "Our teacher", "A thief")
PLACES = ("Oslo", "the forest", "a hotel", "the desert", "Paris", "a cave", "the market", "the snow")
STORIES = [f"{person} woke up in {place}, and" for person, place in product(PEOPLE, PLACES)]


def compare(lm: bothways.LanguageModel, name: str, prompts: list[str], **options: float) -> float:
    """Returns the seconds with lookup."""
    found: dict[int | None, list[bothways.GenerateResult]] = {}

    def run(slots: int | None) -> None:
        found[slots] = list(lm.generate_many(prompts, draft_slots=slots, **options))

    times = [[cold_seconds(lm, partial(run, slots)) for slots in (0, None)] for _ in range(ROUNDS)]
    different = sum(plain.text != drafted.text for plain, drafted in zip(found[0], found[None], strict=True))
    per_pass = sum(result.tokens for result in found[None]) / sum(result.passes for result in found[None])
    ratio = spread([plain / drafted for plain, drafted in times])
    print(
        f"{name}: {per_pass:.2f} tokens a pass, {ratio} times as fast, {different} texts differ", flush=True
    )
    return min(drafted for _, drafted in times)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("-m", "--model", default=DEFAULT_MODEL)
    model = parser.parse_args().model
    lm = warmed(bothways.load(model))
    ours = compare(lm, "a function again", [EDIT], max_tokens=128)
    compare(lm, "a story", STORIES[:1], max_tokens=128, temperature=0.8, seed=0)
    compare(lm, "64 stories", STORIES, max_tokens=24, temperature=0.8, seed=0)

    tokenizer, peer = lm._engine.tokenizer, AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    ids = torch.tensor([[tokenizer.bos, *tokenizer.encode(EDIT).tokens]])
    options = {"max_new_tokens": 128, "do_sample": False, "prompt_lookup_num_tokens": 10, "pad_token_id": 0}
    theirs = min(
        seconds(partial(peer.generate, ids, attention_mask=torch.ones_like(ids), **options)) for _ in range(2)
    )
    print(f"a function again: {theirs / ours:.2f} times as fast as transformers with its lookup")


if __name__ == "__main__":
    main()
