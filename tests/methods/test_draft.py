import json
from dataclasses import asdict

import pytest
import torch
from chats import conversations
from families import tiny_model
from helpers import logged, roughly, write_jsonl
from peft import PeftModel
from tiny_tokenizers import byte_level
from transformers import AutoModelForCausalLM, DynamicCache

import bothways
from bothways import migrations
from bothways.generate.request import GenerationRequest
from bothways.methods.draft import Distillation, draft_layout

TOKENS, PROMPT, MASKS = [40, 41, 42, 43, 44, 45, 46], 2, 3
QUICK = {"steps": 2, "length": 96, "validation_rows": 1, "progress": False}


@torch.no_grad()
def masks_by_peft(base, run, text, mask, attention):
    """The text on the base weights, and then its masks with the adapter: [masks, vocabulary]."""
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(base), max((run / "checkpoints").iterdir())
    )
    with model.disable_adapter():
        model(input_ids=torch.tensor([text]), cache=(cache := DynamicCache()))
    among = {
        "block": torch.ones(MASKS, MASKS),
        "causal": torch.ones(MASKS, MASKS).tril(),
        "alone": torch.eye(MASKS),
    }
    sees = torch.cat([torch.ones(MASKS, len(text)), among[attention]], 1)
    given = {
        "input_ids": torch.full((1, MASKS), mask),
        "attention_mask": sees.log()[None, None],
        "cache": cache,
    }
    return model(**given).logits[0].log_softmax(-1)


@pytest.mark.parametrize("attention", ["causal", "block", "alone"])
@torch.no_grad()
def test_the_loss_is_each_masks_cross_entropy_against_the_base_model(drafter, storyteller, attention):
    llm = bothways.load(drafter)._llm
    example, expected = llm.example(TOKENS, PROMPT), 0.0
    text = [example.bos, *TOKENS]
    teacher = AutoModelForCausalLM.from_pretrained(storyteller)(torch.tensor([text])).logits[0]
    for anchor in range(PROMPT, len(TOKENS)):
        student = masks_by_peft(storyteller, drafter, text[: anchor + 1], example.mask, attention)
        for depth in range(1, min(MASKS + 1, len(TOKENS) - anchor)):
            logits, tokens = teacher[anchor + depth].topk(16)
            expected -= 0.5 ** (depth - 1) * (logits / 0.7).softmax(0) @ student[depth - 1, tokens]
    layouts = [draft_layout(example, MASKS, attention, 0.5)] * 2
    found = Distillation(0.7).total(bothways.Batch([example] * 2, layouts, llm.runner))
    assert float(found) == pytest.approx(2 * float(expected), rel=1e-4)


@pytest.mark.parametrize("attention", ["causal", "block", "alone"])
def test_decoding_gives_the_masks_what_training_did(drafter, storyteller, attention, monkeypatch):
    monkeypatch.setattr("bothways.model.cpu.SMALLEST_WEIGHT", 1)  # so that the adapter is fused too
    monkeypatch.setattr("bothways.engine.static.USES_WORTH_A_TAPE", 1)  # however the trees vary
    lm, seen = bothways.load(drafter), []
    lm._llm.method, check = bothways.Draft(attention=attention), GenerationRequest._check_drafts

    def watched(request, *arguments):
        yield from check(request, *arguments)
        seen.append(
            ([request.prompt.first, *request.generation.tokens[:-1]], list(request._drafter._guesses))
        )

    monkeypatch.setattr(GenerationRequest, "_check_drafts", watched)
    lm.generate("The dog", max_tokens=40, draft_slots=24, logit_bias={"0": -100})
    checked = [(text, guesses) for text, guesses in seen if guesses]
    for text, guesses in checked[:3] + checked[-2:]:
        expected = masks_by_peft(storyteller, drafter, text, lm._llm.mask, attention).exp()
        for guess, row in zip(guesses, expected, strict=False):
            assert list(guess.values()) == pytest.approx(row.topk(5).values.tolist(), abs=1e-4)
    assert lm._llm.scheduler.static.replays > 0


def test_it_learns_to_draft_and_logs_that(drafter, storyteller):
    first, *_, last = (line for line in logged(drafter) if "validation_loss" in line)
    assert last["validation_loss"] < first["validation_loss"]
    assert last["acceptance_1"] > 0.25
    ours, lookup = (
        bothways.evaluate("drafting", model, limit=4, max_tokens=40).metrics["tokens_per_pass"]
        for model in (drafter, storyteller)
    )
    assert ours > 1.1 * lookup


def test_everything_else_is_the_base_models(drafter, storyteller, story):
    def figures(lm):
        evaluations = (
            bothways.evaluate(task, lm, data=story, limit=2) for task in ("perplexity", "conditionals")
        )
        results = (
            lm.fill("The ___{1} barked.", effort=1),
            lm.score("The [[dog]] barked.", spans_only=True, effort=1),
        )
        return [result.to_dict() for result in results] + [result.metrics for result in evaluations]

    assert figures(bothways.load(drafter)) == roughly(figures(bothways.load(storyteller)))


def samples_of(run):
    return [json.loads(line) for line in (run / "samples.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ([{"prompt": "Who barked?"}], {"chat": True}),
        ([{"prompt": "Who barked?", "response": "Unread."}], {"chat": True}),
        ([{"messages": [{"role": "user", "content": "Who barked?"}]}], {}),
        (
            [
                {
                    "messages": [
                        {"role": "user", "content": "Who barked?"},
                        {"role": "assistant", "content": "Unread."},
                    ]
                }
            ],
            {},
        ),
    ],
)
def test_it_learns_the_models_own_answers_to_the_users_prompts(chat_folder, rows, options, tmp_path):
    data = write_jsonl(tmp_path / "prompts.jsonl", rows)
    bothways.train("draft", chat_folder, data=data, out=tmp_path / "run", **QUICK, **options)
    llm = bothways.load(chat_folder)._llm
    prompt = llm.tokenizer.pretrained.apply_chat_template(
        [{"role": "user", "content": "Who barked?"}], add_generation_prompt=True, return_dict=False
    )
    assert {tuple(sample["ids"][: 1 + sample["given"]]) for sample in samples_of(tmp_path / "run")} == {
        tuple(prompt)
    }


def test_a_chat_model_writes_its_own_prompts(chat_folder, tmp_path):
    bothways.train("draft", chat_folder, out=tmp_path, **QUICK | {"length": 256})
    tokenizer = bothways.load(chat_folder)._llm.tokenizer.pretrained
    prompts = [tokenizer.decode(sample["ids"][: 1 + sample["given"]]) for sample in samples_of(tmp_path)]
    assert len(set(prompts)) == len(prompts) > 1
    assert all("user" in prompt and "assistant" in prompt for prompt in prompts)


def test_a_prompt_that_is_too_long_is_named_and_the_speed_is_printed(cli, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("bothways.evaluation.drafting.ANSWER_TOKENS", 8)
    data = write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": "The dog"}, {"prompt": "woof " * 200}, {"prompt": "A cat"}]
    )
    done = cli("train", "draft", "-m", folder, "--data", data, "--out", tmp_path / "run", "--length", 64)
    assert (done.status, len(samples_of(tmp_path / "run"))) == (0, 2)
    assert "Prompts skipped: 1" in done.err
    assert "times as fast as plain decoding" in " ".join(done.out.split())


def test_it_resumes_exports_and_runs_on_a_hybrid(tmp_path):
    tiny_model("lfm2", len(byte_level())).save_pretrained(base := tmp_path / "base")
    byte_level().save_pretrained(base)
    settings = QUICK | {
        "length": 32,
        "schedule": "constant",
        "warmup": 0,
        "corpus_tokens": 300,
        "field": "green",
    }
    whole = bothways.train("draft", base, out=tmp_path / "whole", **settings | {"steps": 3})
    bothways.train("draft", base, out=tmp_path / "parts", **settings)
    parts = bothways.train("draft", out=tmp_path / "parts", resume=True, steps=3, progress=False)
    assert parts.validation_loss == pytest.approx(whole.validation_loss, rel=1e-5)
    with pytest.raises(bothways.BothwaysError, match="other prompts"):
        bothways.train("draft", out=tmp_path / "parts", resume=True, data=conversations(3), steps=4)
    exported = bothways.load(bothways.export(parts.run, tmp_path / "export", adapter=True, base=str(base)))
    options = {"max_tokens": 16, "temperature": 1, "seed": 0}
    assert (
        exported.generate("A", draft_slots=6, **options).text
        == bothways.load(base).generate("A", **options).text
    )


def adapter_of(run):
    config = json.loads(next(run.glob("checkpoints/*/adapter_config.json")).read_text())
    return config["r"], config["lora_alpha"]


def test_a_cpu_gets_a_small_adapter_and_an_earlier_run_keeps_its_own(folder, tmp_path):
    settings = QUICK | {"length": 32, "device": "cpu"}
    bothways.train("draft", folder, out=tmp_path / "new", **settings)
    [flags] = migrations.training_flags({"format": 2, "flags": [asdict(bothways.Draft())]})
    bothways.train("draft", folder, out=tmp_path / "begun", **settings, **flags)
    assert [adapter_of(tmp_path / name) for name in ("new", "begun")] == [(4, 64), (16, 32)]


def test_sampling_counts_toward_the_minutes(folder, tmp_path, monkeypatch):
    result = bothways.train("draft", folder, out=tmp_path, minutes=0.03, length=32, progress=False)
    sampling = json.loads((tmp_path / "run.json").read_text())["corpus"]["sampling_seconds"]
    assert result.steps == 1 or 0 < result.seconds - result.seconds / result.steps < 1.8 - sampling + 0.5


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"tuning": "full"}, "adapter"),
        ({"validation": [{"text": "a"}]}, "drop --validation"),
        ({"masks": 0}, "masks"),
    ],
)
def test_what_cannot_be_a_drafter_is_refused(folder, tmp_path, settings, words):
    with pytest.raises(bothways.BothwaysError, match=words):
        bothways.train("draft", folder, out=tmp_path, **settings)
