import pytest
import torch
from families import FOLLOW_LAYOUTS, tiny_model
from tiny_tokenizers import byte_level

from bothways.model.hooks import decoder_layers
from bothways.model.load import load_model
from bothways.model.shards import LATER, materialising

CPU = torch.device("cpu")
CONVERTED = {
    "phimoe",
    "qwen3_moe",
    "mixtral",
    "gpt_neox",
}  # transformers fuses or renames weights as it loads these


@pytest.mark.parametrize("family", FOLLOW_LAYOUTS)
def test_deferred_layers_take_no_memory_and_become_the_stored_ones(family, tmp_path):
    tiny_model(family, len(byte_level())).save_pretrained(tmp_path, max_shard_size="40kB")
    byte_level().save_pretrained(tmp_path)
    model, whole = (load_model(str(tmp_path), place, torch.bfloat16).model for place in (LATER, CPU))
    sizes = {weight.untyped_storage().nbytes() for weight in decoder_layers(model).parameters()}
    assert (sizes == {2}) == (family not in CONVERTED)
    for layer in decoder_layers(model):
        with materialising(layer, CPU):
            pass
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(
        dict(model.named_buffers()), dict(whole.named_buffers()), atol=1e-5, rtol=0.01, check_dtype=False
    )
    assert len([*model.parameters()]) == len([*whole.parameters()])  # tied weights stay tied
