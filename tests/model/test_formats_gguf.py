"""A GGUF file is the model that it was written from."""

import json

import gguf
import pytest
import torch
from families import tiny_model
from tiny_tokenizers import CORPUS, byte_level

import bothways

TEXT = "The dog barked at the moon."


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Qwen3, whose weights llama.cpp stores in transformers' own order."""
    tokenizer, path = byte_level(), tmp_path_factory.mktemp("gguf") / "model.gguf"
    model = tiny_model("qwen3", len(tokenizer), head_dim=128, tie_word_embeddings=False)
    config, writer = model.config, gguf.GGUFWriter(path, "qwen3")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    writer.add_token_types([3] + [1] * (len(tokenizer) - 1))
    writer.add_token_merges(
        [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    )
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config.num_hidden_layers)
    for name, weight in model.state_dict().items():
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    tiny_model("gpt2").save_pretrained(path.parent)  # another model beside it must not matter
    return path, bothways.load(model, tokenizer).score(TEXT, left_only=True).logprob


def test_it_scores_as_its_source_does(written):
    path, expected = written
    assert bothways.load(str(path)).score(TEXT, left_only=True).logprob == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_training_starts_from_it(written, tuning, tmp_path):
    path, expected = written
    (data := tmp_path / "text.txt").write_text("\n\n".join(CORPUS * 5))
    settings = {"data": data, "steps": 1, "length": 16, "lr": 1e-8, "tuning": tuning, "progress": False}
    assert bothways.dry_run("causal", str(path), **settings).fits
    bothways.train("causal", str(path), out=tmp_path / "run", **settings)
    lm = bothways.load(str(bothways.export(tmp_path / "run", tmp_path / "export", dtype=torch.float32)))
    assert lm.score(TEXT, left_only=True).logprob == pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize(("size", "message"), [(None, "No file"), (0, "Cannot load"), (9000, "Cannot load")])
def test_a_missing_or_cut_file_is_one_line(written, size, message, tmp_path):
    if size is not None:
        (tmp_path / "a.gguf").write_bytes(written[0].read_bytes()[:size])
    with pytest.raises(bothways.BothwaysError, match=message):
        bothways.load(str(tmp_path / "a.gguf"))
