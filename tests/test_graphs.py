"""CUDA graphs: a user's own capture, and `graphed`. On the harness, tests/harness/graphs.py stands in for them."""

import pytest
import torch

from examples import decode_loop
from kvcache import InputError, KVCache, KVCacheWarning, UnsupportedError, replays
from kvcache.placement import staged
from tests.logs import Events
from tests.memory import vram_for
from tests.reference import SMALL, tokens
from tests.test_placement import STAGED, LateLane

pytestmark = pytest.mark.parametrize("device", ["harness", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)


class Twins:
    """A cache whose step is for a graph, and one that runs eagerly. A layer's queries depend on the last's output."""

    def __init__(self, device, prompt, count=1, **options):
        options = SMALL | {"layers": 2, "device": device} | options
        self.cache = KVCache(**options)
        self.eager = KVCache(**options | {"vram": None, "vram_cells": None, "tactic": None, "audit": None})
        self.inputs = tokens(self.cache, count)
        self.feed(prompt)

    def feed(self, count):
        inputs = tokens(self.cache, count)
        assert torch.equal(self.step(self.cache, inputs), self.step(self.eager, inputs))

    def step(self, cache=None, inputs=None):
        cache, (q, k, v) = cache or self.cache, inputs or self.inputs
        for layer in range(len(cache.specs)):
            q = q + cache.attend(layer, q, k, v)
        return q

    def check(self, run, steps):
        for _ in range(steps):
            for place, new in zip(self.inputs, tokens(self.cache, self.inputs[0].shape[2]), strict=True):
                place.copy_(new)
            assert torch.equal(run(), self.step(self.eager))
        assert self.cache.positions.tolist() == self.eager.positions.tolist()

    def truncate(self, length):
        self.cache.truncate(length)
        self.eager.truncate(length)


def replayer(twins, graphs, count=1):
    twins.step(twins.eager.fork())  # compiles the kernel
    replay, out = graphs.capture(twins.step)

    def run():
        twins.cache.prepare(count)
        replay()
        return out

    return run


@pytest.mark.parametrize("window", [None, 400])
def test_a_graph_captured_early_equals_eager(device, graphs, window, monkeypatch):
    """Failure case 23: across seals, spills, the ring's wrap, the table's growth, a crop and a prefill."""
    for home in ("kvcache.store.table", "kvcache.blueprint"):
        monkeypatch.setattr(f"{home}.FIRST_CAPACITY", 2)
    twins = Twins(device, 200, count=16, vram_cells=128, window=window, q_heads=1, kv_heads=1)
    run = replayer(twins, graphs, 16)
    assert twins.cache.length == 200
    twins.check(run, 30)
    assert (twins.cache.length, twins.cache.memory().host > 0) == (680, True)
    twins.truncate(635 if window is None else 650)
    twins.check(run, 2)
    twins.feed(100)
    twins.check(run, 2)


def test_prepare_waits_for_the_device_only_when_a_page_is_due(device, graphs, monkeypatch):
    twins = Twins(device, 374, layers=1)
    run, waits = replayer(twins, graphs), []
    catch_up = replays.catch_up
    monkeypatch.setattr(replays, "catch_up", lambda stack: waits.append(catch_up(stack)))
    twins.check(run, 20)
    assert len(waits) == 1
    for _ in range(300):  # with no replay between them, they must not be taken for tokens
        twins.cache.prepare()
    assert twins.cache.length == 394
    twins.check(run, 2)


def test_a_replay_with_no_prepare_is_caught_and_loses_nothing(device, graphs):
    twins = Twins(device, 382)  # the first layer has sealed ahead, and the second has not
    replay, out = graphs.capture(twins.step)
    twins.check(lambda: (replay(), out)[1], 2)
    replay()
    assert out.isnan().all()
    with pytest.raises(InputError, match=r"holds 384 tokens. Call prepare\(\) before each replay"):
        twins.cache.prepare(3)
    twins.check(lambda: (twins.cache.prepare(), replay(), out)[2], 2)


def test_rows_of_a_captured_cache(device, graphs):
    twins = Twins(device, 380, batch=2, layers=1)
    run = replayer(twins, graphs)
    twins.check(run, 6)
    for cache in (twins.cache, twins.eager):
        cache.select([1, 1])
    twins.check(run, 2)
    with pytest.raises(UnsupportedError, match="batch size cannot change"):
        twins.cache.select([0])
    assert twins.cache.fork().length == 388


REFUSED = {
    "a prefill": ({}, lambda cache, q, k, v: cache.attend(0, *(x.repeat(1, 1, 9, 1) for x in (q, k, v)))),
    "a mask": ({}, lambda cache, q, k, v: cache.attend(0, q, k, v, mask=q[:, 0, :, 0] > 0)),
    "seal a page halfway": ({"tail": 0}, lambda cache, *step: cache.attend(0, *step)),
    "waits for the CPU": ({"tactic": "cpu_fa_tail"}, lambda cache, *step: cache.attend(0, *step)),
    "staging": ({"tactic": STAGED}, lambda cache, *step: cache.attend(0, *step)),
    "only `attend`": ({}, lambda cache, q, k, v: cache.append(0, k, v)),
    "Do the rest outside": ({}, lambda cache, *step: cache.length),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_a_replay_would_get_wrong_is_refused(device, graphs, message):
    options, call = REFUSED[message]
    cache = KVCache(**SMALL, device=device, **options)
    q, k, v = tokens(cache, 2)
    with pytest.raises(UnsupportedError, match=message):
        graphs.capture(lambda: call(cache, q + 1, k, v))
    assert cache.length == 0


def test_graphed_runs_its_python_twice_and_never_waits(device, graphs, monkeypatch):
    twins, calls = Twins(device, 370, count=4, vram_cells=0), []
    monkeypatch.setattr("kvcache.replays.catch_up", None)
    step = twins.cache.graphed(lambda: (calls.append(1), twins.step())[1], tokens=4)
    first = [step(), step()]
    assert all(torch.equal(out, twins.step(twins.eager)) for out in first)
    twins.check(step, 5)
    twins.truncate(380)
    twins.check(step, 3)
    assert (len(calls), twins.cache.length) == (2, 392)


@pytest.mark.parametrize("layers", [1, 5])
def test_graphed_follows_staging_as_pages_spill(device, graphs, layers, monkeypatch):
    monkeypatch.setattr(staged, "Lane", LateLane)
    options = {"layers": layers, "tactic": STAGED, "device": device, "q_heads": 1, "kv_heads": 1}
    twins = Twins(prompt=500, count=16, vram=vram_for(200, **options), vram_cells=128, **options)
    calls = []
    step = twins.cache.graphed(lambda: (calls.append(1), twins.step())[1], tokens=16)
    twins.check(step, 10)
    assert len(calls) < 5
    twins.feed(1)
    twins.check(step, 2)
    twins.feed(1500)
    twins.check(step, 2)
    twins.truncate(400)
    twins.check(step, 2)


def test_a_replayed_step_is_undone_with_its_atomic_block(device, graphs):
    twins = Twins(device, 382)
    step = twins.cache.graphed(twins.step)
    twins.check(step, 2)
    with pytest.raises(ZeroDivisionError), twins.cache.atomic():
        step() / 1 + 1 / 0
    assert twins.cache.length == 384
    twins.check(step, 2)


def test_a_step_that_reads_a_value_runs_eagerly_and_the_log_says_why(device, graphs, h100_probes):
    log = Events()
    twins = Twins(device, 30, audit=log.logger)
    step = twins.cache.graphed(lambda: twins.step() * bool(twins.inputs[0].isfinite().all()))
    with pytest.warns(KVCacheWarning, match="declines a CUDA graph"):
        twins.check(step, 3)
    assert [event["reason"] for event in log.named("decline")] == [
        "the step needs values on the host, in aten._local_scalar_dense"
    ]


def test_a_step_that_reads_the_length_runs_eagerly(device, graphs):
    twins = Twins(device, 30)
    step = twins.cache.graphed(lambda: twins.step() * (twins.cache.length > 0))
    with pytest.warns(KVCacheWarning, match="the capture failed"):
        twins.check(step, 3)


def test_the_log_tells_of_the_graph_and_still_has_timings(device, graphs, h100_probes):
    log = Events()
    twins = Twins(device, 30, layers=1, audit=log.logger)
    twins.check(twins.cache.graphed(twins.step), 22)
    twins.cache.close()
    assert [(event["tokens"], event["step_tokens"]) for event in log.named("graph")] == [(31, 1)]
    assert [event["samples"] for event in log.named("timing")] == [4, 4]


def test_layers_that_share_keys_replay(device, graphs):
    twins = Twins(device, 380, layers=1)

    def step(cache=None):
        cache, (q, k, v) = cache or twins.cache, twins.inputs
        return cache.attend(0, q + cache.attend(0, q, k, v, store=False), k, v)

    twins.step = step
    twins.check(twins.cache.graphed(step), 8)


def test_the_example(device, graphs, capsys, monkeypatch):
    endings = []
    for eager in ("0", "1"):
        monkeypatch.setenv("KVCACHE_EAGER", eager)
        torch.manual_seed(0)
        decode_loop.main(380, 8)
        first, second = capsys.readouterr().out.splitlines()
        endings.append(first.partition("ending in")[2])
        assert second.startswith("388 tokens")
    assert endings[0] == endings[1]


def test_a_graph_outlives_the_autocast_block_that_captured_it(device, graphs):
    twins, linear = Twins(device, 30, layers=1), torch.nn.Linear(4, 4, device=device)
    x = torch.ones(1, 4, device=device)
    step = twins.cache.graphed(lambda: (twins.step(), linear(x))[1])
    for _ in range(2):
        with torch.autocast(device):
            for _ in range(3):
                assert torch.equal(step(), linear(x))
        linear.weight.data += 1
