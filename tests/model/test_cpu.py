"""However a model's weights are rearranged for speed, plain transformers gives the same numbers."""

import pytest
import torch
from families import tiny_model
from reference import logprob
from tiny_tokenizers import byte_level
from transformers import AutoModelForCausalLM

import bothways
from bothways.model import cpu
from bothways.model.cpu import FastRMSNorm, is_supported, replace_rms_norms
from bothways.model.precision import has_fast_bfloat16

TEXT = "The quick brown fox jumps over the lazy dog."

pytestmark = pytest.mark.skipif(not is_supported(), reason="needs an x86 CPU")


def kinds(lm):
    return {type(group._matmul).__name__ for group in lm._llm.runner.packer._groups}


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "SMALLEST_WEIGHT", 0)

    def save(family, dtype):
        model = tiny_model(family, len(byte_level()))
        for name, weight in model.named_parameters():
            weight.data = (weight.data + 0.1 * name.endswith("bias")).to(dtype).float()
        model.save_pretrained(tmp_path)
        byte_level().save_pretrained(tmp_path)
        return model, bothways.load(tmp_path, device="cpu")

    return save


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt_neox", "opt", "mamba"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_packed_weights_give_the_same_numbers(saved, family, dtype):
    model, lm = saved(family, dtype)
    expected = pytest.approx(logprob(model, byte_level(), TEXT), abs=1e-3)
    written = bothways.load(model, byte_level()).generate(TEXT, max_tokens=32)
    runner = lm._llm.runner

    assert lm.score(TEXT, left_only=True).logprob == expected
    assert lm.generate(TEXT, max_tokens=32) == written
    assert kinds(lm) == {"Fp16Matmul" if dtype == torch.bfloat16 else "OneDnnMatmul"}
    assert runner.packer.changes == 1
    runner.unpack_weights()
    torch.testing.assert_close(runner.model.state_dict(), model.state_dict(), atol=1e-7, rtol=0)


def test_layers_with_one_input_are_one_matmul(saved):
    _, lm = saved("llama", torch.float32)
    lm.score(TEXT, left_only=True)
    groups = {tuple(group._names) for group in lm._llm.runner.packer._groups}
    assert {("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("o_proj",), ("down_proj",)} <= groups


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "gpt_neox", "mamba", "mixtral"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_file_in_16_bits_is_packed_as_it_is_loaded_and_loses_nothing(tmp_path, monkeypatch, family, dtype):
    monkeypatch.setattr(cpu, "SMALLEST_WEIGHT", 0)
    for part in (tiny_model(family, len(byte_level())).to(dtype), byte_level()):
        part.save_pretrained(tmp_path)
    exact = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    lm = bothways.load(tmp_path, device="cpu")
    assert lm._llm.runner.packer.changes == 1
    expected = logprob(exact, byte_level(), TEXT)
    assert lm.score(TEXT, left_only=True).logprob == pytest.approx(expected, abs=1e-3)
    lm._llm.runner.unpack_weights()
    torch.testing.assert_close(lm._llm.runner.model.state_dict(), exact.state_dict(), atol=1e-7, rtol=0)


@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_fastest_rounds_only_the_matmuls_and_only_where_that_is_faster(
    saved, tmp_path, monkeypatch, has_bfloat16
):
    if has_bfloat16 and not has_fast_bfloat16(torch.device("cpu")):
        pytest.skip("needs a CPU with bfloat16")
    monkeypatch.setattr("bothways.model.precision.has_fast_bfloat16", lambda _: has_bfloat16)
    _, exact = saved("llama", torch.bfloat16)
    fastest = bothways.load(tmp_path, device="cpu", dtype="fastest")
    error = abs(fastest.score(TEXT, left_only=True).logprob - exact.score(TEXT, left_only=True).logprob)
    assert (1e-4 < error < 1) if has_bfloat16 else error == 0
    assert ("Bfloat16Matmul" in kinds(fastest)) == has_bfloat16
    assert fastest._llm.runner.dtype == torch.float32

    narrow = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    wrapped = bothways.load(narrow, tokenizer=byte_level(), dtype="fastest")
    error = abs(wrapped.score(TEXT, left_only=True).logprob - exact.score(TEXT, left_only=True).logprob)
    assert (1e-3 < error < 1) if has_bfloat16 else error < 1e-3


@pytest.mark.parametrize(("family", "is_plain"), [("llama", True), ("gemma2", False)])
def test_only_a_plain_rms_norm_is_shortened(family, is_plain):
    model, tokens = tiny_model(family), torch.arange(8)[None]
    before = model(tokens).logits
    replace_rms_norms(model)
    assert any(isinstance(module, FastRMSNorm) for module in model.modules()) == is_plain
    torch.testing.assert_close(model(tokens).logits, before, atol=1e-4, rtol=1e-4)


def test_weights_that_are_too_small_to_gain_are_not_packed(saved, monkeypatch):
    monkeypatch.setattr(cpu, "SMALLEST_WEIGHT", 10**6)
    _, lm = saved("llama", torch.float32)
    lm.score(TEXT, left_only=True)
    assert kinds(lm) == set()


def test_a_model_that_reads_its_heads_dtype_does_not_unpack_it(tmp_path, monkeypatch):
    model = tiny_model("mamba", len(byte_level()), hidden_size=256)
    for part in (model, byte_level()):
        part.save_pretrained(tmp_path)
    lm = bothways.load(tmp_path, device="cpu")
    lm.score("The", left_only=True)
    head = lm._llm.runner.model.lm_head
    assert isinstance(head, cpu.FusedLinearSlice)
    assert torch.equal(head.weight + 0, model.lm_head.weight)
    monkeypatch.setattr(cpu.FusedLinears, "layers", None)
    assert lm.score(TEXT, left_only=True).logprob == pytest.approx(
        logprob(model, byte_level(), TEXT), abs=1e-2
    )
