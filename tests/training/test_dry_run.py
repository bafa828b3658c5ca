import json

import pytest
import torch
from families import tiny_model
from tiny_tokenizers import byte_level
from transformers import AutoConfig

import bothways
from bothways.training.dry_run import PeakMemory
from bothways.training.step import TrainStep

QWEN3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
WEIGHTS = 8_190_735_360


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """It has no weights."""
    path = tmp_path_factory.mktemp("large")
    AutoConfig.for_model("qwen3", **QWEN3_8B).save_pretrained(path)
    byte_level().save_pretrained(path)
    return path


def test_the_tracker_counts_new_storage_while_it_lives():
    before = torch.zeros(1000)
    with PeakMemory() as tracker:
        for _ in range(3):
            (before[:500].add_(1) * 2).view(5, 100).sum(1)
    assert tracker.peak == 4 * (500 + 5)


@pytest.mark.parametrize(("method", "tuning"), [("block", "lora"), ("causal", "full")])
def test_it_predicts_a_real_run(method, tuning, story, tmp_path, monkeypatch):
    tiny_model(vocabulary_size=len(byte_level()), num_hidden_layers=5).save_pretrained(tmp_path / "base")
    byte_level().save_pretrained(tmp_path / "base")
    options = {
        "data": story,
        "tuning": tuning,
        "length": 128,
        "epochs": 0.5,
        "device": "cpu",
        "progress": False,
    }
    plan = bothways.dry_run(method, tmp_path / "base", **options)
    optimize, peaks, slots = TrainStep.optimize, [], []

    def measured(self, rows, *arguments):
        slots.append(sum(len(layout) for row in rows for _, layouts in row for layout in layouts))
        with PeakMemory() as tracker:
            result = optimize(self, rows, *arguments)
        peaks.append(tracker.peak)
        return result

    monkeypatch.setattr(TrainStep, "optimize", measured)
    assert bothways.train(method, tmp_path / "base", out=tmp_path / "run", **options).steps == plan.steps
    assert plan.slots_per_step == pytest.approx(slots[0], rel=0.15)
    assert plan.memory["activations"] == pytest.approx(max(peaks), rel=0.15)


@pytest.mark.slow
def test_gpu_defaults_and_what_sharding_saves(large, story):
    options = {"data": story, "tokens": 10**6, "progress": False}
    lora = bothways.dry_run("acgpt", large, device="cuda", **options)
    assert (lora.length, lora.batch_size, lora.lr, lora.steps) == (1024, 16, 2.1e-4, 62)
    assert lora.memory["weights"] == pytest.approx(2 * WEIGHTS, rel=0.02)
    assert lora.fits
    assert not lora.activation_checkpointing
    assert bothways.dry_run("acgpt", large, device_memory=32, **options).activation_checkpointing

    alone, sharded = (
        bothways.dry_run("causal", large, tuning="full", devices=8, fsdp=fsdp, **options)
        for fsdp in (False, True)
    )
    assert (alone.fits, sharded.fits) == (False, True)
    assert (alone.memory["optimizer"], sharded.memory["optimizer"]) == (8 * WEIGHTS, WEIGHTS)


def test_the_command_writes_nothing_and_fails_if_the_run_does_not_fit(large, story, tmp_path, cli):
    common = ["train", "causal", "-m", large, "--data", story, "--steps", 5, "--out", tmp_path / "run"]
    done = cli(*common, "--dry-run", "--device-memory", 8, "--json")
    assert (done.status, json.loads(done.out)["fits"], (tmp_path / "run").exists()) == (1, False, False)
    assert "--dry-run" in cli(*common, "--devices", 8).err
