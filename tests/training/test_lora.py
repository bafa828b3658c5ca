import json
import shutil

import pytest
import torch
from families import tiny_model
from helpers import logged
from peft import PeftModel
from reference import exported, logprob, weights
from tiny_tokenizers import byte_level
from transformers import AutoModelForCausalLM, AutoTokenizer

import bothways

TEXT = "The dog barked at noon."


def test_the_faster_lora_trains_as_pefts_own_does(trained, monkeypatch):
    ours = trained("acgpt", tuning="lora")
    monkeypatch.setattr("bothways.training.lora.speed_up", lambda model: None)
    theirs = trained("acgpt", tuning="lora", seed=0)
    assert ours != theirs
    torch.testing.assert_close(weights(ours), weights(theirs), atol=2e-3, rtol=0)


def test_in_half_precision_the_faster_lora_has_the_losses_of_pefts_own(trained, monkeypatch):
    ours = trained("causal", tuning="lora", precision="bfloat16")
    monkeypatch.setattr("bothways.training.lora.speed_up", lambda model: None)
    theirs = trained("causal", tuning="lora", precision="bfloat16", seed=0)
    assert ours != theirs
    assert logged(ours)[-1]["loss"] == pytest.approx(logged(theirs)[-1]["loss"], rel=1e-2)


def test_under_lora_only_the_frozen_base_is_in_half_precision(trained):
    run = trained("mlm", precision="bfloat16", steps=1)
    assert {value.dtype for value in weights(run).values()} == {torch.float32}
    assert bothways.train("mlm", out=run, resume=True, steps=2).steps == 2


def test_a_checkpoint_is_an_adapter_to_plain_peft(trained, folder):
    run = trained("acgpt", tuning="lora")
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(folder), run / "checkpoints/step-000003"
    )
    expected = logprob(model, AutoTokenizer.from_pretrained(folder), TEXT)
    assert bothways.load(run).score(TEXT, left_only=True).logprob == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("family", "spare_rows"), [("llama", 0), ("llama", 4), ("gpt2", 0)])
def test_a_mask_token_is_trained_under_lora_and_comes_back(story, tmp_path, family, spare_rows):
    base, run, rows = tmp_path / "base", tmp_path / "run", len(byte_level()) + spare_rows
    tiny_model(family, rows).save_pretrained(base)
    byte_level().save_pretrained(base)
    options = {"data": story, "length": 16, "lr": 0.02, "progress": False}
    bothways.train("mlm", base, out=run, steps=3, **options)

    model, tokenizer = exported(run, tmp_path / "out")
    table, original = (
        model.get_input_embeddings().weight,
        tiny_model(family, rows).get_input_embeddings().weight,
    )
    assert (tokenizer.mask_token_id, len(table)) == (len(byte_level()), rows + (not spare_rows))
    assert torch.equal(table[: len(byte_level())], original[: len(byte_level())])
    start = original[len(byte_level())] if spare_rows else original.mean(0)
    assert (table[tokenizer.mask_token_id] - start).abs().max() > 1e-3
    again = bothways.train("mlm", run, out=tmp_path / "next", steps=1, **options | {"lr": 1e-12})
    assert again.validation_loss == pytest.approx(logged(run)[-1]["validation_loss"], abs=1e-4)


def test_a_run_and_its_base_may_move_together(story, folder, tmp_path):
    shutil.copytree(folder, tmp_path / "old" / "base")
    bothways.train(
        "causal", tmp_path / "old/base", data=story, out=tmp_path / "old/run", steps=1, progress=False
    )
    (tmp_path / "old").rename(tmp_path / "new")
    assert bothways.load(tmp_path / "new/run").method == "causal"
    shutil.rmtree(tmp_path / "new/base")
    with pytest.raises(bothways.BothwaysError, match="which is gone"):
        bothways.load(tmp_path / "new/run")


def test_an_adapter_outlives_the_run_that_it_was_trained_on(trained, story, tmp_path):
    shutil.copytree(trained("causal", model="tiny", steps=1), tmp_path / "first")
    bothways.train("acgpt", tmp_path / "first", data=story, out=tmp_path / "second", steps=1, length=16)
    before = bothways.load(tmp_path / "second").score(TEXT)
    shutil.rmtree(tmp_path / "first")
    after = bothways.load(tmp_path / "second")
    assert (after.score(TEXT), after.window) == (before, 33)


def test_alpha_dropout_and_targets_reach_peft_and_its_arithmetic(
    trained, folder, story, tmp_path, monkeypatch
):
    settings = {"lora_alpha": 5, "lora_dropout": 0.5, "target_modules": ["q_proj", "mlp.up_proj"]}
    run = trained("causal", **settings)
    config = json.loads((run / "checkpoints/step-000003/adapter_config.json").read_text())
    assert {name: config[name] for name in settings} | {
        "target_modules": sorted(config["target_modules"])[::-1]
    } == settings
    assert logged(run)[-1]["loss"] != logged(trained("causal", **settings | {"lora_dropout": 0}))[-1]["loss"]
    monkeypatch.setattr("bothways.training.lora.speed_up", lambda *_: None)
    plain = bothways.train(
        "causal", folder, data=story, out=tmp_path, steps=3, length=32, lr=0.02, **settings
    )
    assert plain.loss == pytest.approx(logged(run)[-1]["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        (["--target-modules", "q_proj", "--target-modules", "vproj"], "did you mean 'v_proj'"),
        (["--target-modules", "lm_head"], "output head"),
        (["--lora-alpha", 4, "--tuning", "full"], "no adapters"),
    ],
)
def test_a_lora_option_that_would_do_nothing_is_refused(cli, folder, story, tmp_path, flags, word):
    cli("train", "causal", "-m", folder, "--data", story, "--out", tmp_path, *flags).assert_refused(word)
