"""What an attached model cannot get right, it refuses by name, and the cache is unchanged."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch

import kvcache
from kvcache import CapacityError, InputError, SettingsError, UnsupportedError
from tests.models import assert_same, generate, left_padded, tiny, tokens


@pytest.fixture
def model():
    return tiny()


def _offloaded():
    model = tiny()
    model.model.layers[1].to("meta")
    return model


def _custom():
    model = tiny()
    attention = model.model.layers[1].self_attn
    attention.__class__ = type("MyAttention", (type(attention),), {})
    return model


@pytest.mark.parametrize(
    ("make", "settings", "error", "cause"),
    [
        (lambda: tiny("cohere2"), {}, UnsupportedError, "'cohere2'.*llama"),
        (lambda: torch.nn.Linear(2, 2), {}, UnsupportedError, "not Linear"),
        (lambda: tiny("gemma", use_bidirectional_attention=True), {}, UnsupportedError, "both directions"),
        (_offloaded, {}, UnsupportedError, "offloaded"),
        (_custom, {}, UnsupportedError, "MyAttention is custom code"),
        (lambda: tiny().double(), {}, SettingsError, "float64"),
        (tiny, {"k": "int44"}, SettingsError, "Did you mean 'int4'"),
        (tiny, {"batch": 2}, SettingsError, "Unknown setting 'batch'"),
        (tiny, {"vram": "1KiB"}, CapacityError, "too small"),
    ],
)
def test_attach_fails_and_leaves_the_model_untouched(make, settings, error, cause):
    model = make()
    before = [dict(vars(module)) for module in model.modules()]
    with pytest.raises(error, match=cause):
        kvcache.attach(model, **settings)
    assert [vars(module) for module in model.modules()] == before


def _longer(ids):
    return torch.cat([ids, tokens(10)], 1)


# Each gets a model whose cache holds `ids`, which are 30 tokens.
ON_A_WARM_CACHE = {
    "use_cache=False": lambda model, ids, **cache: model.generate(_longer(ids), use_cache=False, **cache),
    "ends in padding": lambda model, ids, **cache: model.generate(ids, attention_mask=ids != ids[0, -1], **cache),
    "cache_implementation": lambda model, ids, **cache: model.generate(ids, cache_implementation="static", **cache),
    "batch of 1": lambda model, ids, **cache: model(tokens(1, batch=2), **cache),
    "4-D": lambda model, ids, **cache: model(tokens(2), torch.zeros(1, 1, 2, 32), **cache),
    "must cover": lambda model, ids, **cache: model(tokens(2), torch.ones(1, 2), **cache),
    "hides a cached token": lambda model, ids, **cache: model(tokens(2), torch.arange(32)[None] != 5, **cache),
    "Packed": lambda model, ids, **cache: model(tokens(4), position_ids=torch.tensor([[30, 31, 0, 1]]), **cache),
    "cu_seq_lens_q": lambda model, ids, **cache: model(tokens(4), cu_seq_lens_q=torch.tensor([0, 2, 4]), **cache),
    "output_attentions": lambda model, ids, **cache: model(tokens(1), output_attentions=True, **cache),
    "is_causal=False": lambda model, ids, **cache: model(tokens(2), is_causal=False, **cache),
    "another model": lambda model, ids, **cache: copy.deepcopy(model)(tokens(1), **cache),
    "not attached": lambda model, ids, **cache: tiny()(tokens(1), **cache),
    "inner module": lambda model, ids, **cache: model.model(tokens(1), **cache),
    "pickled": lambda model, ids, past_key_values: pickle.dumps(past_key_values),
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Using the model-agnostic default")
@pytest.mark.parametrize("cause", ON_A_WARM_CACHE)
def test_a_refused_call_changes_nothing(model, cause):
    ids, cache = tokens(30), kvcache.attach(model)
    model(ids, past_key_values=cache)
    with pytest.raises(UnsupportedError, match=cause):
        ON_A_WARM_CACHE[cause](model, ids, past_key_values=cache)
    assert cache.length == 30
    ids = _longer(ids)
    assert_same(generate(model, ids, cache=cache, new=2), generate(model, ids, new=2))


def test_cached_padding_needs_its_mask(model):
    cache = kvcache.attach(model)
    model(*left_padded([tokens(9), tokens(4)]), past_key_values=cache)
    with pytest.raises(UnsupportedError, match="shows cached padding"):
        model(tokens(1, batch=2), past_key_values=cache)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("checkpointing", [False, True])
def test_training_is_refused(checkpointing):
    model = tiny(attention_dropout=0.0 if checkpointing else 0.1).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    with pytest.raises(UnsupportedError, match=r"model\.eval"):
        model(tokens(5), past_key_values=kvcache.attach(model))


def test_backward_is_refused(model):
    ids = tokens(5)
    loss = model(ids, labels=ids, past_key_values=kvcache.attach(model)).loss
    with pytest.raises(UnsupportedError, match="Gradients"):
        loss.backward()


def test_a_batch_too_large_for_the_budget_leaves_a_working_cache(model):
    ids, cache = tokens(8), kvcache.attach(model, vram="8MiB")
    with pytest.raises(CapacityError, match="batch size"):
        model(ids.repeat(200, 1), past_key_values=cache)
    assert_same(model(ids, past_key_values=cache).logits, model(ids).logits)


def test_mistaken_arguments(model):
    cache = kvcache.attach(model)
    with pytest.raises(InputError, match=r"truncate\(5\)"):
        cache.crop(5)
    with pytest.raises(InputError, match="at least one token"):
        model(tokens(0), past_key_values=cache)
    with pytest.raises(InputError, match="2 entries for 3 tokens"):
        model(tokens(3), position_ids=torch.arange(2)[None], past_key_values=cache)
    with pytest.raises(InputError, match="assistant_cache"):
        model.generate(tokens(3), past_key_values=cache, assistant_model=tiny(), assistant_cache=kvcache.attach(model))
    with pytest.raises(InputError, match="prefill_chunk_size"):
        model.generate(tokens(3), past_key_values=cache, prefill_chunk_size=-1)
    with pytest.raises(InputError, match="bfloat16"):
        model.bfloat16()(tokens(3), past_key_values=cache)


def test_a_missing_transformers_names_the_extra():
    script = "import sys, kvcache; sys.modules['transformers'] = None; kvcache.attach(None)"
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.splitlines()[-1]
    assert "KVCacheError" in error
    assert "`hf` extra" in error
