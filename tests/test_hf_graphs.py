"""An attached model's decode steps are replayed from graphs, and give the bits of eager ones."""

import gc
import weakref

import pytest
import torch

import kvcache
from kvcache import KVCacheWarning
from kvcache.hf import step, streaming
from kvcache.hf.families import FAMILIES
from tests.logs import Events
from tests.models import generate, left_padded, tiny, tokens

pytestmark = [
    pytest.mark.parametrize("device", ["harness", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True),
    pytest.mark.usefixtures("graphs"),
]


@pytest.fixture
def runs(monkeypatch):
    """Gets an entry whenever the model's Python runs."""
    seen, make = [], step.attention.Step
    monkeypatch.setattr(step.attention, "Step", lambda *given: (seen.append(1), make(*given))[1])
    return seen


@pytest.fixture
def both_ways(monkeypatch, runs):
    """Checks `work()` against itself with graphs off. Returns how many runs of the model the graphs saved."""

    def check(work):
        results = []
        for eager in ("1", "0"):
            monkeypatch.setenv("KVCACHE_EAGER", eager)
            runs.clear()
            torch.manual_seed(1)
            results.append((work(), len(runs)))
        torch.testing.assert_close(results[1][0], results[0][0], atol=0, rtol=0)
        return results[0][1] - results[1][1]

    return check


def model_on(device, family="llama", **overrides):
    model = tiny(family, **overrides).to(device, torch.float16)
    model.set_experts_implementation("batched_mm")
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_replayed(device, both_ways, family):
    model, ids = model_on(device, family), tokens(5).to(device)
    if family == "gemma3":
        model.config.image_token_id = 0  # within the vocabulary, as in its checkpoints
    assert both_ways(lambda: generate(model, ids, cache=kvcache.attach(model), new=6)) == 3


def test_one_graph_serves_padded_rows_a_seal_a_spill_and_a_second_turn(device, both_ways):
    model, (ids, mask) = model_on(device), (x.to(device) for x in left_padded([tokens(250), tokens(20)]))

    def chat():
        cache = kvcache.attach(model, vram_cells=0)
        first, _ = generate(model, ids, mask, cache, new=10)
        assert cache.memory().host
        edited = torch.cat([first[:, :-3], ids[:, -20:]], 1)
        return generate(model, edited, torch.nn.functional.pad(mask, (0, 27), value=1), cache, new=4)

    assert both_ways(chat) == 7 + 3


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("options", [{"num_beams": 2}, {"do_sample": True, "num_return_sequences": 2}], ids=str)
def test_several_rows_from_one_prompt(device, both_ways, family, options):
    model, ids = model_on(device, family), tokens(20).to(device)
    assert both_ways(lambda: generate(model, ids, cache=kvcache.attach(model), new=7, **options)) == 4


def test_drafts_are_verified_in_a_graph(device, both_ways):
    model, ids = model_on(device), torch.arange(1, 96, device=device).repeat(1, 2)
    assert both_ways(lambda: generate(model, ids, cache=kvcache.attach(model), new=12, prompt_lookup_num_tokens=3)) > 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_loop_of_your_own_keeps_each_steps_output(device, both_ways, mode):
    model, ids = model_on(device), tokens(26).to(device)

    @mode()
    def loop():
        cache = kvcache.attach(model)
        outputs = [model(part, past_key_values=cache) for part in ids.split([20, 1, 1, 1, 1, 1, 1], 1)]
        assert all(any(field is cache for field in output.values()) for output in outputs)
        return [output.logits for output in outputs]

    assert both_ways(loop) == 4


def test_new_weights_get_a_new_graph(device, both_ways):
    ids = tokens(20).to(device)

    def work():
        model = model_on(device)
        cache = kvcache.attach(model)
        first, _ = generate(model, ids, cache=cache, new=5)
        model.lm_head.weight = torch.nn.Parameter(-model.lm_head.weight)
        return generate(model, first, cache=cache, new=5)

    assert both_ways(work) == 2 + 3


def test_hooks_are_still_called_and_the_log_says_why(device, h100_probes):
    model, log, calls = model_on(device), Events(), []
    cache = kvcache.attach(model, audit=log.logger)
    first, _ = generate(model, tokens(20).to(device), cache=cache, new=4)
    model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    with pytest.warns(KVCacheWarning, match="declines a CUDA graph"):
        generate(model, first, cache=cache, new=6)
    assert len(calls) == 6
    assert ["forward hooks" in event["reason"] for event in log.named("decline")] == [True]


def test_a_model_that_reads_values_runs_eagerly(device, both_ways):
    model = model_on(device, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    ids = tokens(20).to(device)
    with pytest.warns(KVCacheWarning, match="needs values on the host"):
        assert both_ways(lambda: generate(model, ids, cache=kvcache.attach(model))) == 0


def test_closing_a_cache_frees_its_graphs(device):
    model = model_on(device)
    cache = kvcache.attach(model)
    generate(model, tokens(20).to(device), cache=cache)
    graphs = weakref.ref(cache.kv._stack.graphs), weakref.ref(cache.graphs)
    cache.close()
    assert [each() for each in graphs] == [None, None]


def test_graphs_do_not_keep_a_dropped_cache_alive(device):
    model = model_on(device)
    cache = kvcache.attach(model)
    gc.disable()
    try:
        generate(model, tokens(20).to(device), cache=cache)
        ring, cache = weakref.ref(cache.kv._layers[0].store.ring), None
        assert ring() is None
    finally:
        gc.enable()


def test_the_command_line_reports_progress_and_is_replayed(device, both_ways):
    model, ids = model_on(device), tokens(20).to(device)

    def work():
        cache, reports = kvcache.attach(model), []
        with streaming.reporting(cache, 20, reports.append):
            output = generate(model, ids, cache=cache, new=6)
        assert reports == [20]
        return output

    assert both_ways(work) == 3


def test_a_new_tensor_attribute_gets_a_new_graph(device, both_ways):
    model, ids = model_on(device), tokens(20).to(device)
    head = model.lm_head
    head.forward = lambda x: torch.nn.functional.linear(x * head.gain, head.weight)

    def work():
        cache, outputs = kvcache.attach(model), []
        for head.gain in torch.tensor([1.0, -1.0]).to(model.device, model.dtype):
            outputs.append(generate(model, ids, cache=cache, new=5))
        return outputs

    assert both_ways(work) == 2 + 3
