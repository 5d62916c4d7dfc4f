"""A long prompt is fed in chunks, and nothing shows it but the memory that it takes."""

import pytest
import torch

import kvcache
from kvcache.hf import chunks
from tests.logs import Events
from tests.models import EXACT, assert_same, generate, left_padded, tiny, tokens
from tests.passes import failing, joined, passes

LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK", 100)


def _phi3():
    """Its frequencies change past 150 tokens."""
    return tiny("phi3", original_max_position_embeddings=150, rope_parameters=LONGROPE)


def test_the_size_of_a_chunk_is_fixed():
    model, ids = tiny(num_hidden_layers=1), tokens(4200)
    least, results = kvcache.attach(model).kv.least_vram, []
    for vram in (least, "1GiB"):
        with passes(model) as seen:
            results.append(generate(model, ids, cache=kvcache.attach(model, vram=vram), new=1)[1])
        assert seen == [(1, 4096), (1, 104)]
    assert torch.equal(*results)


@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"logits_to_keep": 1},
        {"logits_to_keep": 70},
        {"logits_to_keep": torch.tensor([249, 3, -2, 3])},
        {"output_hidden_states": True, "logits_to_keep": 1},
        {"labels": torch.arange(500).view(2, 250) % 90},
        {"labels": torch.arange(500).view(2, 250) % 90, "num_items_in_batch": 7000, "return_dict": False},
    ],
    ids=lambda options: " ".join(options),
)
def test_the_outputs_are_those_of_one_pass(options):
    model, ids = tiny(), tokens(250, batch=2)
    expected, cache = model(ids, use_cache=False, **options), kvcache.attach(model, **EXACT)
    with passes(model) as seen:
        output = model(ids, past_key_values=cache, **options)
    assert seen == [(2, 100), (2, 100), (2, 50)]
    assert type(output) is type(expected)
    assert_same([each for each in output[:] if each is not cache], list(expected[:]))


@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_model_with_no_head_and_a_chunk_that_is_all_padding(family):
    model, (ids, mask) = tiny(family).base_model, left_padded([tokens(201), tokens(30)])
    given = {"inputs_embeds": model.get_input_embeddings()(ids), "attention_mask": mask}
    output = model(**given, past_key_values=kvcache.attach(model, **EXACT))
    assert_same(output.last_hidden_state[mask.bool()], model(**given).last_hidden_state[mask.bool()])


@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_5_text"])
@pytest.mark.parametrize(("held", "new", "chunk"), [(0, 450, 2), (383, 450, 1), (383, 450, 5), (383, 1, 1)])
def test_a_failure_in_any_chunk_rolls_every_layer_back(error, family, held, new, chunk):
    model, prompt, step = tiny(family, sliding_window=200), tokens(held), tokens(140)
    cache, untouched = kvcache.attach(model), kvcache.attach(model)
    for each in (cache, untouched) if held else ():
        model(prompt, past_key_values=each)
    with failing(model.model.layers[-1].input_layernorm, error, chunk), pytest.raises(error):
        model(tokens(new), past_key_values=cache)
    assert cache.transcript.tolist() == prompt.tolist()
    assert torch.equal(model(step, past_key_values=cache).logits, model(step, past_key_values=untouched).logits)


@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize("make", [_phi3, lambda: tiny(max_position_embeddings=150, rope_parameters=DYNAMIC)])
def test_every_chunk_is_rotated_for_the_whole_length(make):
    model, ids = make(), tokens(250)
    assert_same(model(ids, past_key_values=kvcache.attach(model, **EXACT)).logits, model(ids).logits)


@pytest.mark.parametrize("length", [147, 200], ids=["in the answer", "in the prompt"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
def test_phi3_keeps_its_cache_past_its_original_length(length, options):
    model, (ids, mask) = _phi3(), left_padded([tokens(length), tokens(20)])
    cache, expected = kvcache.attach(model, **EXACT), generate(model, ids, mask, use_cache=False, new=8, **options)
    assert_same(generate(model, ids, mask, cache, new=8, **options), expected)
    assert cache.length == length + 7


def test_keys_that_were_rotated_for_another_length_are_not_reused():
    model, ids, log = _phi3(), tokens(200), Events()
    cache, first_passes = kvcache.attach(model, audit=log.logger, **EXACT), []
    for prompt in (ids[:, :100], ids, joined(ids, tokens(9)), ids[:, :120]):
        expected = generate(model, prompt, use_cache=False, new=1)
        with passes(model) as seen:
            assert_same(generate(model, prompt, cache=cache, new=1), expected)
        first_passes.append(seen[0][1])
    assert first_passes == [100, 200, 9, 120]
    assert ["RoPE" in event["reason"] for event in log.named("decline")] == [True, True]
