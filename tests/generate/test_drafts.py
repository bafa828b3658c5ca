"""Drafts change the number of forward passes, and nothing else."""

import json
import shutil
from copy import deepcopy
from itertools import groupby, pairwise

import pytest
from engines import pass_sizes
from families import tiny_model
from tiny_tokenizers import byte_level

import bothways
from bothways.corpora.bigrams import Bigrams
from bothways.generate.drafts import Drafter, DraftNode, tree_sizes
from bothways.generate.lookup import PromptLookup
from bothways.settings.model import DEFAULT_MODEL

FUNCTION = """def total(items):
    result = 0
    for item in items:
        result += item.price
    return result

"""
SCHEMA = {"type": "array", "items": {"enum": ["dog", "cat"]}, "minItems": 6}
OPTIONS = [
    {},
    {"temperature": 0.6, "top_p": 0.9, "seed": 1},
    {"temperature": 1, "seed": 2, "stop": "aab aab", "frequency_penalty": 0.05, "repeat_penalty": 1.1},
]


def outcome(result):
    return result.text, result.tokens, result.finish


def test_lookup_guesses_what_followed_the_longest_match():
    tokens = [1, 2, 3, 4, 5, 9, 4, 7, 1, 2, 3, 4]
    assert [PromptLookup().guess(tokens, drafts) for drafts in ((), (5,), (5, 9))] == [
        (5, 0.6),
        (9, 0.7),
        (4, 0.75),
    ]
    assert PromptLookup().guess([1, 2, 3])[1] == 0


def drafter_with(guesses, masks=3, attention="causal", samples=()):
    drafter = Drafter(bothways.CausalSampler(masks=masks, mask_attention=attention), Bigrams(samples))
    drafter.leave_at(DraftNode((), 1.0, guesses=guesses))
    return drafter


def shape_of(root):
    return {node.path: node.masks for node in root.walk()}


@pytest.mark.parametrize("attention", ["causal", "block", "alone"])
@pytest.mark.parametrize("slots", [1, 5, 24])
def test_a_tree_fills_its_slots_and_each_sees_its_ancestors(attention, slots):
    drafter = drafter_with([[7, 0.6, 8, 0.2, 9, 0.1], [5, 0.5, 6, 0.3], [4, 0.5]], attention=attention)
    tree, owners = drafter.slots(drafter.tree_of([1, 2, 3], 50, slots), mask=0)
    assert slots - 3 < len(tree) <= slots
    assert owners[0][0].path == (7,)
    for at, (node, mask) in enumerate(owners):
        seen = {owners[other] for other, slot in enumerate(tree) if slot.opens <= at < slot.closes}
        masks = (
            {"causal": range(1, mask + 1), "block": range(1, 4), "alone": [mask]}[attention] if mask else ()
        )
        above = {
            (other, 0)
            for other, number in owners
            if not number and node.path[: len(other.path)] == other.path
        }
        assert seen == above | {(node, number) for number in masks}
        assert tree[at].depth == len(node.path) + mask


@pytest.mark.parametrize(
    ("last", "path"),
    [(3, (7, 5)), (2, (8, 6)), (7, (8, 6))],
    ids=["an unseen token", "one that 8 follows", "the best guess itself"],
)
def test_each_guess_heeds_the_token_before_it(last, path):
    samples = [[2, 8, 6], [4, 7, 5], [10, 11, 12]] * 50
    drafter = drafter_with([[7, 0.5, 8, 0.4], [5, 0.5, 6, 0.45]], masks=0, samples=samples)
    paths = [node.path for node in drafter.tree_of([1, last], 50, 6).walk()]
    assert paths[2] == path


def test_one_chance_pair_in_the_samples_does_not_overturn_a_sure_guess():
    chances = Bigrams([[2, 8], [10, 11] * 2500]).corrected({7: 0.6, 8: 0.1}, before=2)
    assert chances[7] > chances[8] > 0.1


def test_a_run_drafts_with_the_bigrams_of_its_samples_and_works_without_them(drafter, tmp_path):
    first = json.loads((drafter / "samples.jsonl").read_text().splitlines()[0])
    before, token = next(pair for pair in pairwise(first["ids"][1 + first["given"] :]) if pair[0] != pair[1])
    copy = shutil.copytree(drafter, tmp_path / "run", ignore=shutil.ignore_patterns("samples.jsonl"))
    whole, bare = bothways.load(drafter), bothways.load(copy)
    chances = [lm._llm.bigrams.corrected({token: 0.5}, before)[token] for lm in (whole, bare)]
    assert chances[0] > chances[1] == 0.5
    assert whole.generate("The dog", max_tokens=20).text == bare.generate("The dog", max_tokens=20).text


def test_nothing_is_drafted_past_the_room():
    drafter = drafter_with([[7, 0.9], [5, 0.9], [4, 0.9]])
    assert max(slot.depth for slot in drafter.slots(drafter.tree_of([1], 2, 24), 0)[0]) == 2


def usual_slots(drafter, tokens, batch=1):
    return len(drafter.slots(drafter.usual_tree(tokens, 50, tree_sizes(True, batch)), 0)[0])


def test_a_tree_is_small_unless_a_lookup_is_confident():
    drafter = drafter_with([[7, 0.7, 8, 0.2], [5, 0.6], [4, 0.5]])
    repeating = [*range(20, 50), *range(20, 32)]
    assert [usual_slots(drafter, [1, 2, 3], batch) for batch in (1, 2, 64)] == [3, 0, 0]
    assert [usual_slots(drafter_with([], masks=0), repeating, batch) for batch in (1, 2, 64)] == [11, 7, 0]


def test_masks_that_keep_missing_rest_for_longer_each_time():
    drafter, tokens, drafted = drafter_with([]), [1], []
    for token in range(100, 228):
        drafted.append(usual_slots(drafter, tokens) > 0)
        drafter.leave_at(DraftNode((), 1.0, guesses=[[7, 0.7]] * drafted[-1]))
        tokens.append(token)
        drafter.learn(tokens)
    runs = [(is_drafting, len(list(run))) for is_drafting, run in groupby(drafted)]
    assert runs[:5] == [(True, 7), (False, 16), (True, 4), (False, 64), (True, 4)]


def test_the_same_call_makes_the_same_passes(drafter):
    lm = bothways.load(drafter)
    results = [lm.generate("The dog", max_tokens=40) for _ in range(3)]
    assert len({result.passes for result in results}) == 1
    assert results[0].passes < results[0].tokens


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("window", [24, 256])
def test_with_lookup_the_text_is_that_of_plain_decoding(tiny, options, window):
    lm = bothways.load(tiny.model, tiny.tokenizer, window=window)
    options = options | {"max_tokens": 60, "logit_bias": {"0": -100}}
    plain, *drafted = (lm.generate("ab ba a b", draft_slots=slots, **options) for slots in (0, 1, 7, None))
    assert set(map(outcome, drafted)) == {outcome(plain)}
    assert drafted[1].passes < plain.passes == plain.tokens


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text", "jamba"])
def test_recurrent_layers_go_back_to_before_a_wrong_draft(family):
    lm = bothways.load(tiny_model(family, len(byte_level())), byte_level())
    options = {"max_tokens": 40, "temperature": 1, "seed": 0, "logit_bias": {"40": 20, "41": 20}}
    plain, drafted = (lm.generate("ab", draft_slots=slots, **options) for slots in (0, 4))
    assert outcome(drafted) == outcome(plain)
    assert 10 < drafted.passes < plain.passes


@pytest.mark.parametrize("options", [*OPTIONS, {"json_schema": SCHEMA}])
def test_a_draft_run_gives_its_bases_text_in_fewer_passes(drafter, storyteller, options):
    lm, prompts, options = (
        bothways.load(drafter),
        ["The dog", "A cat sat", "The dog", ""],
        options | {"max_tokens": 40},
    )
    plain = list(bothways.load(storyteller).generate_many(prompts, draft_slots=0, **options))
    for slots in (2, 24, None):
        drafted = list(lm.generate_many(prompts, draft_slots=slots, **options))
        assert list(map(outcome, drafted)) == list(map(outcome, plain))
        assert slots is None or sum(one.passes for one in drafted) < sum(one.passes for one in plain)


def test_drafts_survive_a_pool_that_preempts_them(drafter, storyteller):
    prompts = ["The dog", "A cat sat", "The owl hooted", "At noon"]
    plain = list(bothways.load(storyteller).generate_many(prompts, max_tokens=30, draft_slots=0))
    lm = bothways.load(drafter, kv_memory=2e-5)
    assert lm._llm.scheduler.pool.capacity < 100
    assert list(map(outcome, lm.generate_many(prompts, max_tokens=30, draft_slots=8))) == list(
        map(outcome, plain)
    )


def test_an_accepted_draft_does_not_run_again(tiny):
    lm = bothways.load(deepcopy(tiny.model), tiny.tokenizer)
    sizes = pass_sizes(lm._llm)
    result = lm.generate("ab ba a b", draft_slots=1, max_tokens=60, logit_bias={"0": -100})
    assert (result.passes < 60, max(sizes[-result.passes + 1 :])) == (True, 2)


def test_the_default_model_repeats_a_function_in_few_passes(pretrained):
    prompt = FUNCTION + FUNCTION.replace("total", "cost") + "def price("
    plain, drafted = (pretrained.generate(prompt, max_tokens=24, draft_slots=n) for n in (0, None))
    assert (drafted.text, drafted.passes < plain.passes / 2) == (plain.text, True)


@pytest.mark.slow
def test_a_drafter_on_the_default_model_changes_no_token(pretrained, tmp_path):
    bothways.train(
        "draft", DEFAULT_MODEL, out=tmp_path, steps=12, length=64, validation_rows=1, progress=False
    )
    lm, prompt = bothways.load(tmp_path), "The three rules of a good recipe are"
    for options in ({"repeat_penalty": 1.2}, {"temperature": 0.8, "top_p": 0.9, "seed": 0}):
        plain = pretrained.generate(prompt, max_tokens=48, draft_slots=0, **options)
        drafted = lm.generate(prompt, max_tokens=48, draft_slots=24, **options)
        assert (outcome(drafted), drafted.passes < plain.passes) == (outcome(plain), True)
        assert len(set(plain.text.split())) > 20


@pytest.mark.parametrize("family", ["llama", "lfm2"])
@pytest.mark.parametrize("slots", [None, 16])
def test_drafts_give_way_where_the_text_alone_fits(family, slots):
    model, prompt = tiny_model(family, len(byte_level())), "The dog barked. " * 6
    lm = bothways.load(model, byte_level())
    plain = lm.generate(prompt, max_tokens=12, draft_slots=0)
    scheduler = lm._llm.scheduler
    scheduler.limit_memory(1)
    scheduler.pool.capacity = scheduler._usual_capacity = len(byte_level().encode(prompt)) + 12
    assert lm.generate(prompt, max_tokens=12, draft_slots=0).text == plain.text
    assert lm.generate(prompt, max_tokens=12, draft_slots=slots).text == plain.text
