"""An attached cache resumes from a file, for the model that wrote it and no other."""

from pathlib import Path

import pytest
import torch

import kvcache
from kvcache import InputError, KVCacheError
from tests.models import VOCABULARY, generate, left_padded, tiny, tokens
from tests.passes import joined, passes

VERSION_1 = Path(__file__).parent / "fixtures" / "attached-v1.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache.safetensors"


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_5_text"])
def test_decoding_goes_on_bit_equal_under_another_budget(family, path):
    """With the hybrid, this is failure case 27."""
    model, (ids, mask) = tiny(family, sliding_window=150), left_padded([tokens(420), tokens(30)])
    cache = kvcache.attach(model, k="int8")
    ids, _ = generate(model, ids, mask, cache, new=3)
    cache.save(path)
    resumed = kvcache.attach(model, snapshot=path, vram=cache.kv.least_vram)
    ids, mask = joined(ids, tokens(4, batch=2)), joined(mask, torch.ones(2, 7).long())
    with passes(model) as seen:
        assert torch.equal(generate(model, ids, mask, resumed)[1], generate(model, ids, mask, cache)[1])
    assert seen[0] == (2, 5)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_an_empty_cache_can_be_saved(family, path):
    model, ids = tiny(family), tokens(9)
    (cache := kvcache.attach(model)).save(path)
    resumed = kvcache.attach(model, snapshot=path)
    assert torch.equal(generate(model, ids, cache=resumed)[1], generate(model, ids, cache=cache)[1])


def _seeded(*args, **fields):
    torch.manual_seed(0)
    return tiny(*args, **fields)


def _tuned():
    model = _seeded()
    model.model.layers[0].mlp.down_proj.weight.data *= 1.001
    return model


@pytest.mark.parametrize(
    ("make", "mismatch"),
    [
        (lambda: _seeded("qwen2"), "model_type was 'llama' and is 'qwen2'"),
        (lambda: _seeded(num_hidden_layers=3), "num_hidden_layers was 2 and is 3"),
        (lambda: _seeded().bfloat16(), "dtype was 'float32' and is 'bfloat16'"),
        (lambda: _seeded(rope_parameters={"rope_type": "default", "rope_theta": 5e5}), "rope_parameters.*500000"),
        (lambda: _seeded(rms_norm_eps=0.1), "rms_norm_eps"),
        (_tuned, "model: weights was"),
    ],
)
def test_another_model_is_refused_with_the_mismatch_named(make, mismatch, path):
    """Failure case 25."""
    model, other = _seeded(), make()
    model(tokens(9), past_key_values=(cache := kvcache.attach(model)))
    cache.save(path)
    with pytest.raises(InputError, match=mismatch):
        kvcache.attach(other, snapshot=path)
    assert "forward" not in vars(other)
    assert kvcache.attach(_seeded(eos_token_id=5, use_cache=False), snapshot=path).length == 9


def test_a_wrong_file_or_setting_is_explained(path):
    model = tiny()
    cache = kvcache.attach(model)
    with pytest.raises(KVCacheError, match=path.name):
        kvcache.attach(model, snapshot=path)
    with pytest.raises(InputError, match="must be a path"):
        kvcache.attach(model, snapshot=cache)
    cache.kv.save(path)
    with pytest.raises(InputError, match="no token ids"):
        kvcache.attach(model, snapshot=path)
    cache.save(path)
    with pytest.raises(KVCacheError, match="int8"):
        kvcache.attach(model, snapshot=path, k="int8")


def version_1_model():
    """Its weights come from whole-number arithmetic, so that every release and machine makes the same."""
    fields = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "num_key_value_heads": 1}
    model = tiny("qwen3_5_text", **fields)
    for name, weight in model.named_parameters():
        values = (torch.arange(weight.numel()) + sum(name.encode())) ** 2 % 257 - 128
        weight.data = (values / 512).view_as(weight)
    return model


def version_1_ids():
    return torch.arange(160)[None] ** 2 % (VOCABULARY - 7) + 1


def test_a_version_1_file_opens():
    """It holds the first 150 tokens, with k="int8", v="int8" and tail=16."""
    model, ids = version_1_model(), version_1_ids()
    cache = kvcache.attach(model, snapshot=VERSION_1)
    assert cache.transcript.tolist() == ids[:, :150].tolist()
    logits = model(ids[:, 150:], past_key_values=cache).logits
    torch.testing.assert_close(logits, model(ids).logits[:, 150:], atol=0.03, rtol=0)
