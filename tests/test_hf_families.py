"""Each family of models gives the answers of eager attention with the stock cache, and others are refused by name."""

import copy
import pickle

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, DynamicCache

import kvcache
from kvcache import UnsupportedError
from kvcache.hf import families, models
from tests.models import EXACT, WRAPPERS, assert_same, generate, left_padded, tiny, tokens
from tests.passes import joined

# Every family is offered a window, so those that ignore the field are tested on it too.
SLIDING = {"sliding_window": 40, "use_sliding_window": True}
MIXED = {"layer_types": ["full_attention", "sliding_attention"]}
EXTRAS = {
    "ministral": MIXED,
    "qwen2": MIXED,
    "qwen2_moe": MIXED,
    "qwen3": MIXED | {"head_dim": 32},
    "smollm3": MIXED,
    "granite": {"attention_multiplier": 0.4},
}
UNUSUAL = ["deepseek_v3", "gemma2", "gemma4_text", "gpt_oss", "qwen3_5"]


@pytest.mark.parametrize("family", families.FAMILIES)
def test_each_family_equals_eager_attention(family):
    model = tiny(family, **SLIDING | EXTRAS.get(family, {}))
    ids, mask = left_padded([tokens(300), tokens(21)])
    expected = generate(model, ids, mask, use_cache=False, new=3)
    assert_same(generate(model, ids, mask, kvcache.attach(model, **EXACT), new=3), expected)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_each_family_resumes_into_beams_and_then_verifies_drafts_on_an_edited_prompt(family, tmp_path):
    model, ids = tiny(family, **SLIDING | EXTRAS.get(family, {})), tokens(64)
    cache = kvcache.attach(model, **EXACT)
    generate(model, ids[:, :45], cache=cache, new=1, prefill_chunk_size=25)
    cache.save(tmp_path / "cache")
    cache = kvcache.attach(model, snapshot=tmp_path / "cache")
    expected = generate(model, ids, use_cache=False, new=2, num_beams=2)
    assert_same(generate(model, ids, cache=cache, new=2, num_beams=2), expected)
    ids = joined(ids[:, :50], ids[:, :5])
    try:
        drafted = generate(model, ids, cache=cache, new=4, prompt_lookup_num_tokens=3)
    except ValueError as refusal:  # by transformers before 5.27
        assert cache.recurrent
        assert f"stateful models, such as {type(model).__name__}" in str(refusal)  # noqa: PT017
    else:
        assert_same(drafted, generate(model, ids, use_cache=False, new=4))


@pytest.mark.parametrize("family", UNUSUAL)
def test_plain_calls_that_decode_across_a_seal(family):
    model, ids = tiny(family), tokens(290)
    cache = kvcache.attach(model, **EXACT)
    parts = [model(part, past_key_values=cache).logits for part in ids.split([254, 1, 1, 1, 5, 28], 1)]
    assert_same(torch.cat(parts, 1), model(ids).logits)


@pytest.mark.parametrize("family", UNUSUAL)
def test_in_16_bits_with_the_default_formats(family):
    """The bound is what 16-bit arithmetic costs the stock cache, as a short prompt is all in the exact tail."""
    model, ids = tiny(family), tokens(50)
    with torch.no_grad():
        exact, stock = model(ids).logits, model.bfloat16()(ids).logits
        cache = kvcache.attach(model)
        ours = torch.cat([model(part, past_key_values=cache).logits for part in ids.split([48, 1, 1], 1)], 1)
    assert (ours - exact).abs().median() < 2 * (stock - exact).abs().median()


@pytest.mark.parametrize("family", UNUSUAL)
def test_calls_without_the_cache_keep_their_bits_and_detach_restores_the_model(family):
    model, ids = tiny(family), tokens(50)
    expected = generate(model, ids, new=2)[1]
    before = [dict(vars(module)) for module in model.modules()]
    generate(model, ids, cache=kvcache.attach(model), new=2)
    kvcache.detach(model)
    assert [vars(module) for module in model.modules()] == before
    kvcache.attach(model)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(generate(each, ids, new=2)[1], expected)


def test_detach_leaves_a_wrapper_that_came_after_attach():
    model, ids = tiny(), tokens(9)
    expected = model(ids).logits
    kvcache.attach(model)
    inner = model.forward
    model.forward = outer = lambda *args, **kwargs: inner(*args, **kwargs)
    kvcache.detach(model)
    assert model.forward is outer
    assert_same(model(ids, past_key_values=kvcache.attach(model)).logits, expected)


@pytest.mark.parametrize("attached", [False, True])
def test_a_hook_may_run_a_model_in_mid_pass(attached):
    model, draft, ids, results = tiny(), tiny("qwen3"), tokens(20), []
    expected, ours = [draft(ids).logits, model(ids).logits], kvcache.attach(draft)

    def interleave(*_):
        results.append(draft(ids, None, None, ours if attached else DynamicCache()).logits)

    with model.model.layers[0].register_forward_hook(interleave):
        results.append(model(ids, past_key_values=kvcache.attach(model)).logits)
    assert_same(results, expected)


def test_an_attached_draft_model_keeps_a_cache_of_its_own():
    model, draft, ids = tiny(), tiny(), tokens(30)
    expected, unused = generate(model, ids), kvcache.attach(draft)
    assert_same(generate(model, ids, cache=kvcache.attach(model), assistant_model=draft), expected)
    assert unused.length == 0


@pytest.mark.parametrize(
    ("family", "stored"),
    [("qwen3_next", [None, 0, None, 1]), ("gemma4", [0, 1, 2, 3, None, None, None]), ("deepseek_v2", [0, 1])],
)
def test_only_layers_that_make_keys_take_memory(family, stored):
    model = tiny(family)
    assert models.cache_layers(model) == stored
    assert len(kvcache.attach(model).kv.specs) == len(stored) - stored.count(None)


@pytest.mark.parametrize("kept", [1, 3])
def test_shared_layers_may_run_on_the_last_tokens_alone(kept):
    model = tiny("gemma4_text")
    ids, mask = left_padded([tokens(301), tokens(4)])
    cache, expected = kvcache.attach(model, **EXACT), model(ids, mask).logits
    first = model(ids[:, :300], mask[:, :300], past_key_values=cache, logits_to_keep=kept).logits
    second = model(ids[:, 300:], mask, past_key_values=cache).logits
    assert_same(torch.cat([first, second], 1), expected[:, -kept - 1 :])


def test_a_failure_between_the_readers_of_shared_keys_changes_nothing():
    def fail(*_):
        raise KeyboardInterrupt

    model, ids = tiny("gemma4_text"), tokens(60)
    cache = kvcache.attach(model, **EXACT)
    model(ids[:, :50], past_key_values=cache)
    with model.model.layers[4].register_forward_hook(fail), pytest.raises(KeyboardInterrupt):
        model(tokens(200), past_key_values=cache, logits_to_keep=1)
    assert_same(model(ids[:, 50:], past_key_values=cache).logits, model(ids).logits[:, 50:])


@pytest.mark.parametrize("length", [1, 20])
def test_sink_logits_are_the_models_present_ones(length):
    model, ids = tiny("gpt_oss"), tokens(length + 1)
    cache = kvcache.attach(model, **EXACT)
    with torch.inference_mode():
        model(ids, past_key_values=cache)
    cache.reset()
    for layer in model.model.layers:
        layer.self_attn.sinks.data = torch.tensor([-5.0, 0, 5, 20])
    parts = [model(part, past_key_values=cache).logits for part in ids.split([length, 1], 1)]
    assert_same(joined(*parts), model(ids).logits)


def test_latent_attention_at_its_real_width_runs_natively():
    model, ids = tiny("deepseek_v2", kv_lora_rank=512, qk_rope_head_dim=64, head_dim=64), tokens(290)
    cache = kvcache.attach(model, **EXACT)
    assert_same(generate(model, ids, cache=cache, new=2), generate(model, ids, new=2))
    assert cache.route == "cpu"


class Adapted(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


SPOILERS = {
    "class Adapted": lambda projection: setattr(projection, "__class__", Adapted),
    "quantized weights.*float8": lambda projection: projection.to(torch.float8_e4m3fn),
}


@pytest.mark.parametrize("cause", SPOILERS)
def test_a_latent_projection_that_cannot_be_folded_is_refused(cause):
    model = tiny("deepseek_v3")
    cache = kvcache.attach(model)
    SPOILERS[cause](model.model.layers[1].self_attn.kv_b_proj)
    with pytest.raises(UnsupportedError, match=f"kv_b_proj.*{cause}"):
        model(tokens(5), past_key_values=cache)
    assert cache.length == 0
    with pytest.raises(UnsupportedError, match=f"kv_b_proj.*{cause}"):
        kvcache.attach(model)


@pytest.mark.parametrize("family", WRAPPERS)
def test_a_multimodal_model_takes_text_as_its_processor_gives_it(family):
    model, ids = tiny(family), tokens(50)
    name = "token_type_ids" if family == "gemma3" else "mm_token_type_ids"
    types = {} if family == "mistral3" else {name: torch.zeros_like(ids)}
    expected = generate(model, ids, new=2, **types)
    assert_same(generate(model, ids, cache=kvcache.attach(model), new=2, **types), expected)


@pytest.mark.parametrize(
    ("family", "fields", "name", "reason"),
    [
        ("gemma3", {}, "token_type_ids", "both directions"),
        ("gemma3", {}, "pixel_values", "both directions"),
        ("gemma4", {"use_bidirectional_attention": "vision"}, "mm_token_type_ids", "both directions"),
        ("gemma4", {}, "input_features", "token ids"),
        ("qwen3_5", {}, "pixel_values_videos", "token ids"),
    ],
)
def test_other_media_are_refused_with_the_reason(family, fields, name, reason):
    model, ids = tiny(family, **fields), tokens(9)
    cache = kvcache.attach(model)
    for call in (model, model.generate):
        with pytest.raises(UnsupportedError, match=f"`{name}`.*{reason}"):
            call(ids, past_key_values=cache, **{name: torch.ones_like(ids)})
    assert cache.length == 0


def test_the_images_of_another_call_move_no_position():
    model, ids = tiny("qwen3_5"), tokens(30)
    cache, expected = kvcache.attach(model, **EXACT), generate(model, ids)
    model(ids[:, :20], past_key_values=cache)
    model.model.rope_deltas = left_behind = torch.tensor([[7]])
    assert_same(generate(model, ids, cache=cache), expected)
    assert model.model.rope_deltas is left_behind


@pytest.mark.parametrize(
    ("keyword", "cause"),
    [
        ({"position_bias": torch.zeros(1)}, "`position_bias`"),
        ({"unheard_of": False}, "`unheard_of`"),
        ({"is_causal": False}, "`is_causal`"),
        ({"sliding_window": 7}, "sliding window of 7"),
    ],
)
def test_an_attention_keyword_that_is_not_applied_is_refused(keyword, cause):
    model = tiny()
    cache, attention = kvcache.attach(model), model.model.layers[1].self_attn
    with attention.register_forward_pre_hook(lambda _, args, given: (args, given | keyword), with_kwargs=True):
        with pytest.raises(UnsupportedError, match=cause):
            model(tokens(5), past_key_values=cache)
        keyword = dict.fromkeys(keyword)
        model(tokens(5), past_key_values=cache)
    assert cache.length == 5


@pytest.mark.parametrize(
    ("family", "fields", "cause"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "both directions"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "both directions"),
        ("qwen3_next", {"layer_types": ["linear_attention"] * 4}, "No layer.*stores keys"),
        ("qwen3", {"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ("llama4_text", {}, "'llama4_text'.*chunked_attention"),
        ("jamba", {}, "'jamba'.*recurrent"),
        ("diffllama", {}, "'diffllama'.*not been checked"),
    ],
)
def test_other_attention_is_refused_by_name(family, fields, cause):
    with torch.device("meta"):
        model = tiny(family, **fields)
    with pytest.raises(UnsupportedError, match=cause):
        kvcache.attach(model)


def test_a_known_wrapper_is_refused_for_the_model_inside():
    with torch.device("meta"):
        config = AutoConfig.for_model("mistral3", text_config={"model_type": "diffllama", "num_hidden_layers": 1})
        model = AutoModelForImageTextToText.from_config(config)
    with pytest.raises(UnsupportedError, match="'diffllama'"):
        kvcache.attach(model)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_multimodal_checkpoint_as_it_loads_for_text(family, tmp_path):
    tiny(family).save_pretrained(tmp_path)
    model, ids = AutoModelForCausalLM.from_pretrained(tmp_path), tokens(50)
    assert_same(generate(model, ids, cache=kvcache.attach(model), new=2), generate(model, ids, new=2))
