"""The dry run on transformers configs: the geometry, the weights, and files as people save them."""

import json

import pytest
import torch
from transformers import AutoConfig

import kvcache
from kvcache import InputError, KVCacheError, UnsupportedError
from kvcache.dryrun import machine
from kvcache.hf import loading, models
from kvcache.hf.families import FAMILIES
from kvcache.sizes import describe
from tests.models import SMOLLM, tiny, tokens
from tests.test_dryrun import GIB, gpu_file

LLAMA = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
TEXT = json.dumps(LLAMA, indent=2)


@pytest.fixture
def plan(tmp_path):
    """Plans for a made-up GPU. A dict or bytes are saved as a config file first."""

    def plan(config, context="128k", **options):
        if isinstance(config, dict | bytes):
            data, config = config, tmp_path / "my model (1).txt"
            config.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
        return kvcache.plan(config, context, probes=gpu_file(tmp_path / "gpu.json"), **options)

    return plan


def test_an_8b_model(plan):
    report = plan(LLAMA)
    assert report.model.weights == pytest.approx(2 * 8_030_261_248, abs=1024)  # RoPE's frequencies count too
    assert report.memory.dense == 16 * GIB
    assert (report.fits, report.past_trained_length, report.notes) == (True, False, [])
    assert "past the model's trained length of 131,072" in str(plan(LLAMA, 131073))
    assert plan(LLAMA, None).context == 131072


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tied", [False, True])
def test_it_sees_what_attach_sees(plan, family, tied):
    model = tiny(family, tie_word_embeddings=tied)
    found = plan(model.config, dtype=model.dtype).model
    seen = found.geometry._asdict() | {"weight_bytes": found.weight_bytes, "dtype": found.dtype, "device": model.device}
    assert seen == models.geometry_of(model)
    assert (found.weights, found.refusal) == (model.get_memory_footprint(), "")


def test_planned_bytes_are_an_attached_cache_s():
    model = tiny("mistral", sliding_window=480)
    cache = kvcache.attach(model, vram_cells=256)
    with torch.no_grad():
        model(tokens(1000, batch=2), past_key_values=cache)
    report = kvcache.plan(model.config, 1000, batch=2, dtype=model.dtype, device="cpu", vram_cells=256)
    assert report.memory == cache.memory()
    assert report.memory.host > 0


def _stock_layers(model, length):
    with torch.no_grad():
        return model(tokens(length), use_cache=True).past_key_values.layers


def _keys_and_values(layers):
    """Their bytes at 16 bits."""
    stored = [layer for layer in layers if getattr(layer, "keys", None) is not None]
    return sum(2 * (layer.keys.numel() + layer.values.numel()) for layer in stored)


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "gpt_oss", "phi3", "qwen3_5"])
def test_unusual_families_are_sized_as_they_cache(plan, family):
    model = tiny(family)
    report = plan(model.config.to_json_string().encode(), 300, dtype=model.dtype)
    # transformers keeps one token less of a window.
    assert report.memory.dense == pytest.approx(_keys_and_values(_stock_layers(model, 300)), rel=0.005)
    assert not report.model.refusal


def test_what_the_figures_leave_out_is_told(plan):
    hybrid, latent = tiny("qwen3_next"), tiny("deepseek_v3")
    recurrent = [layer for layer in _stock_layers(hybrid, 9) if hasattr(layer, "conv_states")]
    state = sum(layer.conv_states[0].nbytes + layer.recurrent_states[0].nbytes for layer in recurrent)
    assert f"Their state takes {describe(state)} a row" in plan(hybrid.config, dtype=hybrid.dtype).model.notes[0]
    report = plan(latent.config, 300)
    assert (
        f"takes {_keys_and_values(_stock_layers(latent, 300)) / report.memory.dense:.0%} of" in report.model.notes[-1]
    )
    assert "3 of the 7 layers read another's keys" in plan(tiny("gemma4").config).model.notes[-1]


def test_deepseek_v3_at_full_size(plan):
    config = AutoConfig.for_model("deepseek_v3", dtype="bfloat16")
    found = plan(config).model
    assert {(*sizes,) for sizes in zip(*found.geometry[1:], strict=True)} == {(128, 1, 576, 512, None)}
    # Its published sizes: 671 billion weights, of which a token uses 37, with 2 in the embeddings and the head.
    assert found.weights == pytest.approx(2 * 671e9, rel=0.01)
    assert 61 * found.weight_bytes == pytest.approx(2 * 35.7e9, rel=0.02)
    config.quantization_config = {"quant_method": "fp8"}
    assert "kv_b_proj" in plan(config).model.refusal


def test_no_weights_are_read_or_made(plan, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"vocab_size": 1 << 30}))
    (tmp_path / "model.safetensors").write_text("not weights")
    assert plan(tmp_path).model.weights > 16_000 * GIB


def test_the_random_state_and_the_config_are_left_alone():
    config = AutoConfig.for_model("llama", num_hidden_layers=1, num_attention_heads=7, hidden_size=448)
    fields, state = config.to_dict(), torch.get_rng_state()
    assert kvcache.plan(config, "8k", device="cpu", dtype="float32").ms > 0
    assert torch.equal(torch.get_rng_state(), state)
    assert config.to_dict() == fields


@pytest.mark.parametrize(("slow", "dtype"), [(True, torch.float32), (False, torch.bfloat16)])
def test_a_hub_model_gets_the_dtype_and_the_size_that_generate_loads(monkeypatch, slow, dtype):
    for module in (machine, loading):
        monkeypatch.setattr(module, "slow_in_16_bits", lambda _: slow)
    model, found = loading.Checkpoint(SMOLLM).load("cpu", "auto"), kvcache.plan(SMOLLM, device="cpu").model
    assert found.dtype == model.dtype == dtype
    assert found.weights == model.get_memory_footprint()


@pytest.mark.parametrize(
    ("quantization", "bits"),
    [
        ({"quant_method": "awq", "bits": 4}, 4),
        ({"quant_method": "bitsandbytes", "load_in_4bit": False, "load_in_8bit": True}, 8),
        ({"quant_method": "fp8"}, 8),
        ({"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": {"num_bits": 4}}}}, 4),
        ({"quant_method": "unheard-of"}, 16),
    ],
)
def test_quantized_weights_are_estimated_and_said_to_be(plan, quantization, bits):
    report = plan(LLAMA | {"quantization_config": quantization})
    embeddings = 2 * 128256 * 4096
    assert report.model.weights == pytest.approx(2 * embeddings + (8_030_261_248 - embeddings) * bits / 8, rel=0.05)
    assert "--weights" in report.notes[0]


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("cohere2", {"sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"]}),
        ("gpt2", {"num_key_value_heads": None}),
    ],
)
def test_a_family_that_attach_refuses_is_sized_and_said_to_be_refused(plan, family, fields):
    model = tiny(family, **fields)
    report, stock = plan(model.config, 200), _keys_and_values(_stock_layers(model, 200))
    assert report.memory.dense == pytest.approx(stock, rel=0.005)  # transformers keeps one token less of a window
    assert "kvcache.attach refuses this model" in str(report)


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("minicpm3", "MLA"),
        ("jamba", "recurrent"),
        ("falcon_h1", "recurrent"),
        ("gemma3n_text", "share keys"),
        ("mimo_v2_flash", "not all alike"),
        ("llama4_text", "chunked_attention"),
        ("bart", "cross-attention"),
        ("bert", "do not have the attention heads"),
    ],
)
def test_a_model_whose_usual_fields_mislead_is_not_sized(plan, family, cause):
    config = AutoConfig.for_model(family)
    for source in (config, config.to_json_string(use_diff=False).encode()):
        with pytest.raises(UnsupportedError, match=cause):
            plan(source)


def test_a_model_type_that_transformers_lacks(plan):
    report = plan(LLAMA | {"model_type": "homemade", "auto_map": {"AutoConfig": "never.Imported"}})
    assert (report.memory.dense, report.model.weights) == (16 * GIB, None)
    assert "'homemade' are not supported" in report.model.refusal
    with pytest.raises(UnsupportedError, match="lacks num_key_value_heads"):
        plan(LLAMA | {"model_type": "homemade", "num_key_value_heads": None})


def test_a_nested_text_config(plan):
    report, plain = plan({"model_type": "llava", "text_config": LLAMA}), plan(LLAMA)
    assert (report.memory, report.model.dtype) == (plain.memory, torch.bfloat16)
    assert report.model.weights > plain.model.weights  # by the vision tower
    assert report.model.refusal


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_config_as_windows_saves_it(plan, encoding):
    assert plan(TEXT.replace("\n", "\r\n").encode(encoding)).as_json() == plan(LLAMA).as_json()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (b"", "is empty"),
        (TEXT[:100].encode(), r"not valid JSON .*line \d"),
        (b'{"a": "caf\xe9"}', "saved as UTF-8"),
        (b"[1]", "should hold a JSON object"),
        ({}, "lacks model_type"),
        ({"model_type": "llama"}, "lacks num_hidden_layers, num_attention_heads, hidden_size"),
        (LLAMA | {"num_hidden_layers": "32"}, "num_hidden_layers must be a whole number"),
        (LLAMA | {"num_hidden_layers": 10**9}, "num_hidden_layers must be at most"),
        (LLAMA | {"num_key_value_heads": 0}, "num_key_value_heads must be a whole number"),
        (LLAMA | {"num_key_value_heads": 5}, "multiple of kv_heads"),
        (LLAMA | {"torch_dtype": "bfloat17"}, "bfloat17"),
    ],
)
def test_a_broken_config_names_the_cause(plan, config, cause):
    with pytest.raises(KVCacheError, match=cause):
        plan(config)


def test_a_field_left_to_its_default_is_told(plan):
    report = plan({name: value for name, value in LLAMA.items() if name not in ("num_key_value_heads", "torch_dtype")})
    assert "lacks num_key_value_heads, so transformers' default of 32 is used" in report.notes[0]
    assert "bfloat16 is assumed" in report.notes[1]


def test_a_model_in_place_of_its_config(plan):
    with pytest.raises(InputError, match=r"model\.config"):
        plan(tiny())
