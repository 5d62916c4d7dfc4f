"""The benchmarks run, and time what they say. Their figures are not checked."""

import pytest
import torch

from benchmarks import cases, generation, models

TINY = models.LLAMA_8B | {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def model(request, monkeypatch):
    monkeypatch.setattr(generation, "STEPS", 3)
    return models.with_random_weights(TINY, torch.device(request.param))


def test_no_rival_computes_its_prompt(model):
    """The filled caches are really used: only single tokens reach the weights."""
    fed = []
    if model.device.type == "cpu":  # a hook does not run in a graph
        model.model.layers[0].mlp.register_forward_hook(lambda module, args, out: fed.append(out.shape[1]))
    results = list(generation.resident(model, 400, list(generation.PEERS)))
    assert [result.peer_name for result in results] == list(generation.PEERS)
    assert all(result.rate.endswith("tokens/s") for result in results)
    assert fed == [1] * 5 * (generation.WARM_UP + 3 + 1) * (model.device.type == "cpu")


def test_the_whole_body_is_on_the_host(model):
    ids = torch.zeros(1, 401, dtype=torch.long, device=model.device)
    cache = models.attached_cache(model, ids[:, :-1], vram_cells=0)
    assert cache.memory().host == 2 * sum(spec.slot_bytes for spec in cache.kv.specs)
    assert generation.ours(model, ids, vram_cells=0) > 0


@pytest.mark.gpu
def test_the_offloaded_cache():
    model = models.with_random_weights(TINY, torch.device("cuda"))
    assert [result.peer_name for result in generation.on_the_host(model, 400)] == ["DynamicCache, offloaded"]


@pytest.mark.parametrize(("case", "peer"), [(cases.drafts, "our one token"), (cases.invariant, "our default")])
def test_one_setting_against_another(case, peer):
    (result,) = case(cases.Shape(torch.device("cpu"), q_heads=2, kv_heads=1, head_dim=32), 384)
    assert (result.peer_name, result.ours > 0) == (peer, True)
