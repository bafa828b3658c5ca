"""Drafts change the number of forward passes, and nothing else."""

import pytest
import torch
from families import tiny_model
from tiny_tokenizers import byte_level

import bothways
from bothways.inference.lookup import PromptLookup, least_chance

FUNCTION = """def total(items):
    result = 0
    for item in items:
        result += item.price
    return result

"""


def test_a_draft_is_what_followed_the_longest_match():
    assert PromptLookup().draft([1, 2, 3, 4, 5, 9, 4, 7, 1, 2, 3, 4], 3, 0) == [5, 9, 4]
    assert PromptLookup().draft([1, 2, 1], 4, 0) == [2, 1, 2, 1]
    assert PromptLookup().draft([1, 2, 3], 4, 0) == []
    repeated = [*range(20), *range(10)]
    cpu = torch.device("cpu")
    assert len(PromptLookup().draft(repeated, 9, least_chance(1, cpu))) == 9
    assert PromptLookup().draft(repeated, 9, least_chance(64, cpu)) == []


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.6, "top_p": 0.9, "seed": 1},
        {"temperature": 1, "seed": 2, "stop": "aab aab", "frequency_penalty": 0.05, "repeat_penalty": 1.1},
    ],
)
@pytest.mark.parametrize("window", [24, 256])
def test_the_text_is_that_of_plain_decoding(tiny, options, window):
    lm = bothways.load(tiny.model, tiny.tokenizer, window=window)
    options = options | {"max_tokens": 60, "logit_bias": {"0": -100}}
    plain, *drafted = (lm.generate("ab ba a b", draft_slots=slots, **options) for slots in (0, 1, 7, None))
    assert {(one.text, one.tokens, one.finish) for one in drafted} == {
        (plain.text, plain.tokens, plain.finish)
    }
    assert plain.passes == plain.tokens
    assert drafted[1].passes < plain.passes


def test_the_default_model_repeats_a_function_in_few_passes(pretrained):
    prompt = FUNCTION + FUNCTION.replace("total", "cost") + "def price("
    for options in ({}, {"temperature": 0.8, "seed": 0}):
        plain, drafted = (
            pretrained.generate(prompt, max_tokens=24, draft_slots=n, **options) for n in (0, None)
        )
        assert drafted.text == plain.text
        assert options or drafted.passes < plain.passes / 2


def test_a_model_that_cannot_go_back_refuses_drafts():
    with pytest.raises(bothways.BothwaysError, match="recurrent layers"):
        bothways.load(tiny_model("lfm2", 380), byte_level()).generate("a", draft_slots=2)
