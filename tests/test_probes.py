import random

import numpy as np
import pytest
import torch

import kvcache
from kvcache import KVCache, probes
from kvcache.formats import FORMATS
from kvcache.kernels import support
from kvcache.kernels.cpu import CpuRoute
from kvcache.probes import measures, running
from tests.memory import PeakMeter, vram_for
from tests.reference import SMALL, tokens

LLAMA = {"q_heads": 32, "kv_heads": 8, "head_dim": 128, "tokens": 4096}


@pytest.fixture(autouse=True)
def _nothing_remembered(monkeypatch):
    monkeypatch.setattr(running, "_remembered", {})


@pytest.fixture
def cpu_kernels(monkeypatch):
    """Lists the CPU decoders that are built."""
    built, decoder = [], CpuRoute.decoder
    monkeypatch.setattr(CpuRoute, "decoder", lambda self, operands: built.append(1) or decoder(self, operands))
    return built


def subject(device="cpu", **options):
    cache = KVCache(**SMALL | options, device=device)
    return probes.Subject(cache.specs[0], cache.batch, cache.dtype, cache.device)


@pytest.mark.parametrize("name", FORMATS)
def test_the_guard_looks_at_k_and_at_v(name):
    want = name in support.NATIVE_FORMATS["cpu"]
    assert probes.cpu_attention_capable(name, "int4") is probes.cpu_attention_capable("INT4", name.upper()) is want


def test_the_guard_and_dispatch_share_one_table(monkeypatch):
    monkeypatch.setitem(support.NATIVE_FORMATS, "cpu", frozenset({"int4"}))
    assert not probes.cpu_attention_capable("int4", "q8_0")
    assert KVCache(**SMALL, device="cpu", v="q8_0", allow_generic=True).route == "generic"


@pytest.mark.parametrize(("k", "v"), [("q6_0", "int4"), ("int4", "q6_0"), ("turbo3_0", "q8_0")])
def test_the_cpu_kernel_is_not_entered_for_a_cuda_only_format(k, v, cpu_kernels):
    assert kvcache.probes.attention_ms(device="cpu", k=k, v=v, **LLAMA) == 0.0
    assert not cpu_kernels


def test_a_cpu_probe_runs_the_real_kernel_once(cpu_kernels):
    first = probes.attention_ms(device="cpu", **LLAMA)
    built = len(cpu_kernels)
    assert first > 0
    assert built
    assert probes.attention_ms(device="cpu", **LLAMA) == first
    assert len(cpu_kernels) == built


@pytest.mark.parametrize(
    "change", [{"device": "cuda:99"}, {"device": "abacus"}, {"head_dim": 4096}, {"q_heads": 7}, {"tokens": -1}]
)
def test_any_shortfall_gives_zero(change):
    assert probes.attention_ms(**LLAMA | {"device": "cpu"} | change) == 0.0


@pytest.mark.parametrize("kind", ["gpu_attention", "link_read", "link_copy", "round_trip"])
def test_with_no_gpu_its_probes_are_not_modelled(kind):
    probe = probes.run(kind, subject())
    assert (probe.ms(1 << 20), probe.reason) == (0.0, "there is no GPU")


def test_a_probe_with_no_memory_is_tried_again_later(monkeypatch):
    assert probes.run("cpu_attention", subject(), allowance=1000).reason == "the budget leaves no room for it"
    with monkeypatch.context() as patch:
        patch.setattr(measures, "ordinary", lambda device: lambda nbytes: torch.empty(1 << 60))
        assert probes.run("cpu_attention", subject()).ms(1 << 20) == 0.0
    assert probes.run("cpu_attention", subject()).ms(1 << 20) > 0


@pytest.mark.parametrize("device", ["harness", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("kind", probes.KINDS)
def test_each_probe_measures_within_its_allowance(device, kind, monkeypatch):
    monkeypatch.setattr(measures, "_LINK_BYTES", (1 << 20, 2 << 20))  # the harness is slow
    target, allowance = subject(device), 2 << 20
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    with PeakMeter(device) as meter:
        probe = probes.run(kind, target, allowance)
    assert (probe.reason, probe.ms(1 << 20) > 0) == ("", True)
    assert meter.peak <= allowance
    assert torch.equal(states[0], torch.get_rng_state())
    assert (states[1].tolist(), states[2]) == (np.random.get_state()[1].tolist(), random.getstate())


@pytest.mark.parametrize(
    ("points", "line"),
    [
        ([(10**6, 0.03), (10**7, 0.21), (10**8, 2.01)], (0.01, 50)),
        ([(10**6, 0.03), (10**7, 0.01)], (0.02, 0)),
        ([(10**6, 0.01), (10**7, 0.2)], (0.001, 10 / 0.199)),
    ],
)
def test_the_fit(points, line):
    probe = running._fit("link_copy", "", points)
    assert (probe.fixed_ms, probe.gb_per_s) == pytest.approx(line, rel=1e-5)


@pytest.mark.parametrize("device", ["harness"], indirect=True)
def test_a_cache_with_no_log_probes_only_when_it_spills(device, h100_probes):
    options = SMALL | {"device": device, "layers": 3, "weight_bytes": 1 << 30}
    cache = KVCache(**options, vram=vram_for(20, **options))
    for count, asked in ((2000, []), (1000, ["gpu_attention", "link_read", "link_copy"])):
        for layer in range(3):
            cache.append(layer, *tokens(cache, count)[1:])
        assert h100_probes == asked
