"""A hybrid model's recurrent state follows all that happens to its cache."""

import copy

import pytest
import torch
import transformers
from packaging.version import Version

import kvcache
from tests.logs import Events
from tests.models import EXACT, assert_same, generate, left_padded, tiny, tokens
from tests.passes import failing, joined, passes

croppable = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"), reason="this transformers keeps no past recurrent states"
)


@pytest.fixture(params=["qwen3_5_text", "qwen3_next"])
def model(request):
    return tiny(request.param)


def _addresses(cache):
    layers = [layer for layer, linear in zip(cache.layers, cache.is_linear, strict=True) if linear]
    return [each[0].data_ptr() for layer in layers for each in (layer.conv_states, layer.recurrent_states)]


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"prefill_chunk_size": 23}], ids=str)
def test_a_padded_batch_and_its_second_turn(model, options):
    cache, (ids, mask) = kvcache.attach(model, **EXACT), left_padded([tokens(70), tokens(9)])
    answer, _ = generate(model, ids, mask, cache, new=3)
    more, more_mask = left_padded([tokens(3), tokens(40)])
    ids, mask = joined(answer, more), joined(mask, torch.ones(2, 3).long(), more_mask)
    expected = generate(model, ids, mask, new=4, num_beams=options.get("num_beams", 1))
    with passes(model) as seen:
        assert_same(generate(model, ids, mask, cache, new=4, **options), expected)
    assert sum(rows * count for rows, count in seen[:-3]) == 2 * 41


def test_an_edited_prompt_is_read_again_and_a_fork_saves_that(model):
    document, log = tokens(70), Events()
    cache = kvcache.attach(model, audit=log.logger, **EXACT)
    model(document, past_key_values=cache)
    fork = cache.fork()
    generate(model, joined(document, tokens(5)), cache=cache, new=2)
    ids = joined(document, tokens(8))
    expected = generate(model, ids, new=2)
    for each, read in ((cache, 78), (fork, 8)):
        with passes(model) as seen:
            assert_same(generate(model, ids, cache=each, new=2), expected)
        assert seen[0] == (1, read)
    assert ["recurrent" in event["reason"] for event in log.named("decline")] == [True]


def test_a_crop_that_cannot_be_done_is_refused_and_changes_nothing(model):
    ids, cache = tokens(30), kvcache.attach(model)
    model(ids[:, :-1], past_key_values=cache)
    cache.crop(0)
    with pytest.raises(kvcache.UnsupportedError, match=r"recurrent.*fork\(\)"):
        cache.crop(-1)
    assert_same(model(ids[:, -1:], past_key_values=cache).logits, model(ids).logits[:, -1:])


def test_the_state_stays_at_its_address_until_the_batch_changes(model):
    ids, cache = tokens(20, batch=2), kvcache.attach(model)
    with torch.inference_mode():
        model(ids[:, :-2], past_key_values=cache)
    before = _addresses(cache), cache.epoch
    model(ids[:, -2:-1], past_key_values=cache)
    cache.select([1, 0])
    with failing(model.lm_head, RuntimeError), pytest.raises(RuntimeError):
        model(tokens(1, batch=2), past_key_values=cache)
    assert_same(model(ids[[1, 0], -1:], past_key_values=cache).logits, model(ids[[1, 0]]).logits[:, -1:])
    cache.reset()
    assert_same(model(ids, past_key_values=cache).logits, model(ids).logits)
    assert (_addresses(cache), cache.epoch) == before
    cache.select([1])
    assert cache.epoch > before[1]


@croppable
@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 12}], ids=["whole", "last chunk within the draft"])
def test_speculation_equals_plain_decoding(model, options):
    ids, draft, log = tokens(45), copy.deepcopy(model), Events()
    draft.generation_config.update(num_assistant_tokens=5, assistant_confidence_threshold=0.0)
    draft.lm_head.weight.data += torch.randn_like(draft.lm_head.weight) * 0.05  # right about half the time
    cache, expected = kvcache.attach(model, audit=log.logger, **EXACT), generate(model, ids, new=20)
    options = options | {"assistant_model": draft, "assistant_cache": kvcache.attach(draft)}
    assert_same(generate(model, ids, cache=cache, new=20, **options), expected)
    assert log.named("decline") == []
    ids, before = joined(expected[0], tokens(2)), (_addresses(cache), cache.epoch)
    assert_same(generate(model, ids, cache=cache, new=3), generate(model, ids, new=3))
    assert (_addresses(cache), cache.epoch) == before


@croppable
def test_a_recording_cache_crops_as_far_as_it_has_recorded(model):
    ids, cache = tokens(30), kvcache.attach(model)
    model(ids[:, :10], past_key_values=cache)
    before = _addresses(cache)
    cache.activate_past_recording(recurrent_states_to_keep=4)
    model(joined(ids[:, 10:20], tokens(4)), past_key_values=cache)
    with pytest.raises(kvcache.UnsupportedError, match="recurrent"):
        cache.crop(-5)
    cache.crop(-4)
    assert _addresses(cache) == before
    assert_same(model(ids[:, 20:], past_key_values=cache).logits, model(ids).logits[:, 20:])


def test_a_cache_made_in_inference_mode_works_outside_it(model):
    ids = tokens(20)
    with torch.inference_mode():
        cache = kvcache.attach(model, **EXACT)
    assert_same(generate(model, ids, cache=cache, new=2), generate(model, ids, new=2))
