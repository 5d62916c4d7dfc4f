"""Each family of models gives the answers of eager attention with the stock cache."""

import pytest

import kvcache
from kvcache.hf import models
from tests.models import EXACT, assert_same, generate, left_padded, tiny, tokens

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
HYBRIDS = [family for family in models.FAMILIES if family.startswith(("qwen3_5", "qwen3_next"))]


@pytest.mark.parametrize("family", [family for family in models.FAMILIES if family not in HYBRIDS])
def test_each_family_equals_eager_attention(family):
    model = tiny(family, **SLIDING | EXTRAS.get(family, {}))
    ids, mask = left_padded([tokens(300), tokens(21)])
    expected = generate(model, ids, mask, use_cache=False, new=4)
    assert_same(generate(model, ids, mask, kvcache.attach(model, **EXACT), new=4), expected)


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_hybrid_caches_only_its_attention_layers(family):
    model = tiny(family)
    assert models.cache_layers(model) == [None, 0, None, 1]
    assert len(kvcache.attach(model).kv.specs) == 2
