"""An attached model gives the answers of eager attention with the stock cache."""

import copy
import gc
import pickle
import threading
import warnings
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import kvcache
from tests.models import EXACT, LIGHTHOUSE, SMOLLM, assert_same, generate, left_padded, tiny, tokens


@pytest.fixture
def model():
    return tiny()


def test_a_second_turn_with_padding_in_mid_sequence(model):
    cache = kvcache.attach(model, **EXACT)
    ids, mask = left_padded([tokens(260), tokens(9)])
    answer, _ = generate(model, ids, mask, cache)
    more, more_mask = left_padded([tokens(3), tokens(40)])
    ids, mask = torch.cat([answer, more], 1), torch.cat([mask, torch.ones(2, 6).long(), more_mask], 1)
    assert_same(generate(model, ids, mask, cache), generate(model, ids, mask))


def test_a_second_turn_may_give_the_new_tokens_alone(model):
    cache, ids = kvcache.attach(model, **EXACT), tokens(50)
    model(ids[:, :40], past_key_values=cache)
    assert_same(generate(model, ids[:, 40:], torch.ones_like(ids), cache)[1], generate(model, ids)[1])


@pytest.mark.parametrize("keyword", ["past_key_values", "cache"])
def test_plain_calls(model, keyword):
    ids, cache = tokens(300, batch=2), kvcache.attach(model, **EXACT)
    parts = [model(part, **{keyword: cache}).logits for part in ids.split([270, 1, 5, 24], 1)]
    assert_same(torch.cat(parts, 1), model(ids).logits)


def test_positional_arguments_and_embeddings(model):
    ids, mask = left_padded([tokens(30), tokens(20)])
    expected = model(ids, mask).logits[:, -1]
    assert_same(model(ids, mask, None, kvcache.attach(model)).logits[:, -1], expected)
    embedded = {"inputs_embeds": model.get_input_embeddings()(ids), "attention_mask": mask, "max_new_tokens": 4}
    assert torch.equal(model.generate(**embedded, past_key_values=kvcache.attach(model)), model.generate(**embedded))


def test_left_padded_prompts_equal_their_solo_runs(model):
    rows = [tokens(13), tokens(8), tokens(400)]
    _, together = generate(model, *left_padded(rows), kvcache.attach(model))
    for row, logits in zip(rows, together, strict=True):
        assert_same(logits, generate(model, row, cache=kvcache.attach(model))[1][0])
    assert torch.equal(generate(model, *left_padded(rows, pad=57), kvcache.attach(model))[1], together)


def test_the_vram_budget_changes_no_bit(model):
    ids = tokens(1500)
    with pytest.raises(kvcache.CapacityError, match=r"\(\d+ bytes\)") as refusal:
        kvcache.attach(model, vram=1)
    least = int(str(refusal.value).partition("(")[2].split()[0])
    _, expected = generate(model, ids, cache=kvcache.attach(model))
    for budget in (least, least + 60_000):
        cache = kvcache.attach(model, vram=budget)
        assert torch.equal(generate(model, ids, cache=cache)[1], expected)
        assert cache.memory().host > 0
        assert cache.memory().vram <= budget


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["model.layers.0.mlp", "lm_head"])
@pytest.mark.parametrize("new", [1, 400])
def test_a_failed_pass_rolls_every_layer_back(model, error, where, new):
    def fail(*_):
        raise error

    prompt, step = tokens(383), tokens(2)
    cache, untouched = kvcache.attach(model), kvcache.attach(model)
    for each in (cache, untouched):
        model(prompt, past_key_values=each)
    with model.get_submodule(where).register_forward_hook(fail), pytest.raises(error):
        model(tokens(new), past_key_values=cache)
    assert cache.length == 383
    assert torch.equal(model(step, past_key_values=cache).logits, model(step, past_key_values=untouched).logits)


def test_crop_reset_and_close(model):
    ids, cache = tokens(60), kvcache.attach(model)
    expected = generate(model, ids, cache=cache)
    cache.crop(0)
    assert cache.length == cache.get_seq_length() == 65
    cache.crop(torch.tensor(-15))
    assert cache.length == 50
    assert_same(generate(model, ids, cache=cache), expected)
    cache.reset()
    assert_same(generate(model, ids.repeat(2, 1), cache=cache)[1][1:], expected[1])
    cache.crop(-1000)
    assert (cache.length, cache.batch_size, cache.route) == (0, 2, "cpu")
    cache.close()
    assert cache.memory() == (0, 0, 0)
    with pytest.raises(kvcache.InputError, match="closed"):
        model(ids, past_key_values=cache)


def test_dropping_a_cache_frees_it_at_once(model):
    cache = kvcache.attach(model)
    generate(model, tokens(20), cache=cache)
    gc.collect()
    kv = weakref.ref(cache.kv)
    del cache
    assert kv() is None


def test_a_window_warns_once_past_the_trained_length():
    model = tiny(max_position_embeddings=64)
    cache = kvcache.attach(model, window=32)
    model(tokens(64), past_key_values=cache)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            model(tokens(1), past_key_values=cache)
    assert ["64 tokens that this model was trained on" in str(each.message) for each in caught] == [True]


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("use_cache", [True, False])
def test_calls_without_the_cache_keep_their_bits(model, implementation, use_cache):
    model.set_attn_implementation(implementation)
    twin = type(model)(model.config).eval()
    ids, mask = left_padded([tokens(30), tokens(7)])
    before = [generate(each, ids, mask, use_cache=use_cache)[1] for each in (model, twin)]
    generate(model, ids, mask, kvcache.attach(model))
    for each, expected in zip((model, twin), before, strict=True):
        assert torch.equal(generate(each, ids, mask, use_cache=use_cache)[1], expected)


def test_another_thread_may_use_the_model_in_mid_pass(model):
    ids, results = tokens(20), []
    expected = model(ids).logits

    def interleave(*_):
        hook.remove()
        for cache in (DynamicCache(), kvcache.attach(model)):
            thread = threading.Thread(target=lambda cache=cache: results.append(model(ids, None, None, cache).logits))
            thread.start()
            thread.join()

    hook = model.model.layers[0].register_forward_hook(interleave)
    results.append(model(ids, past_key_values=kvcache.attach(model)).logits)
    assert_same(results, [expected] * 3)


def test_detach_restores_the_model(model):
    model.forward = model.forward  # as another library's wrapper would be
    before = [dict(vars(module)) for module in model.modules()]
    assert kvcache.attach(model) is not kvcache.attach(model)
    kvcache.detach(model)
    kvcache.detach(model)
    assert [vars(module) for module in model.modules()] == before


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_an_attached_model_runs_its_own_weights(model, duplicate):
    ids = tokens(20)
    kvcache.attach(model)
    expected, clone = model(ids).logits, duplicate(model)
    torch.nn.init.zeros_(model.lm_head.weight)
    assert torch.equal(clone(ids).logits, expected)
    assert_same(clone(ids, past_key_values=kvcache.attach(clone)).logits, expected)


@pytest.mark.gpu
def test_on_a_gpu(model):
    model.cuda()
    ids, mask = (each.cuda() for each in left_padded([tokens(300), tokens(21)]))
    cache = kvcache.attach(model, **EXACT)
    torch.testing.assert_close(
        generate(model, ids, mask, cache, new=2), generate(model, ids, mask, new=2), atol=0.05, rtol=0
    )
    assert cache.route == "cuda"


class TestSmolLM2:
    @pytest.fixture(scope="class")
    @classmethod
    def run(cls):
        model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
        turn = [{"role": "user", "content": LIGHTHOUSE}]
        ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        assert ids.shape[1] > 3 * 128  # two pages are sealed

        def run(**settings):
            cache = kvcache.attach(model, **settings) if settings else None
            return tokenizer.decode(generate(model, ids, cache=cache, new=16)[0][0, ids.shape[1] :])

        return run

    def test_unquantized_formats_give_the_stock_tokens(self, run):
        assert run(**EXACT) == run()

    def test_the_default_formats_recall_a_fact_from_a_sealed_page(self, run):
        assert "Marta Quill" in run(vram="auto")
