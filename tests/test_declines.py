import warnings

import pytest
import torch

from kvcache import KVCache, KVCacheWarning, UnsupportedError
from kvcache.kernels import routes, support
from tests.logs import Events
from tests.memory import PeakMeter
from tests.reference import SMALL, Checked


@pytest.fixture
def no_native_route(monkeypatch):
    monkeypatch.delitem(routes.NATIVE, "cpu")


@pytest.mark.usefixtures("no_native_route")
def test_with_no_native_route_the_tail_is_declined_once():
    """Failure case 34."""
    log = Events()
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        for cache in (Checked("cpu", audit=log.logger), Checked("cpu")):
            for count in (300, 1, 1, 1):
                cache.feed(count)
    (decline,) = log.named("decline")
    assert decline["reason"] == "there is no native kernel for cpu"
    assert "allow_generic=True" in decline["remedy"]
    assert [str(warning.message) for warning in told] == [
        f"kvcache declines {decline['what']}, because {decline['reason']}. {decline['remedy']}."
    ]
    assert (log.named("start")[0]["asked"]["tail"], log.named("settings")[0]["effective"]["tail"]) == (128, 0)
    assert (cache.cache.route, cache.spec.tail) == ("generic", 0)


@pytest.mark.usefixtures("no_native_route")
@pytest.mark.parametrize("by_variable", [False, True])
def test_allow_generic_keeps_the_tail_and_is_still_logged(by_variable, monkeypatch):
    log = Events()
    monkeypatch.setenv("KVCACHE_ALLOW_GENERIC", str(int(by_variable)))
    cache = KVCache(**SMALL, device="cpu", audit=log.logger, allow_generic=None if by_variable else True)
    assert (cache.route, cache.settings.tail, len(log.named("decline"))) == ("generic", 128, 1)


def test_layers_on_the_cpu_stay_quiet():
    log = Events()
    cache = KVCache(**SMALL, device="cpu", audit=log.logger)
    assert (cache.route, cache.settings.tail, log.named("decline")) == ("cpu", 128, [])


@pytest.mark.parametrize("device", ["harness", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_pair_with_no_gpu_kernel_is_unpacked_in_tiles_on_that_gpu(device, monkeypatch):
    monkeypatch.setitem(support.NATIVE_FORMATS, "cuda", frozenset({"int4"}))
    with pytest.warns(KVCacheWarning, match="bounded tiles on the same device.*no kernel for q8_0"):
        cache = Checked(device, k="int4", v="q8_0")
    cache.feed(900)
    assert (cache.feed(1).device.type, cache.cache.route, cache.spec.tail) == (device, "generic", 128)


@pytest.mark.parametrize("pair", [{"k": "q6_0"}, {"v": "q6_0"}])
def test_a_cuda_only_format_on_the_cpu_is_refused_before_anything_is_allocated(pair):
    log = Events()
    with PeakMeter("cpu") as meter, pytest.raises(UnsupportedError, match=r"q6_0 on the CPU.*allow_generic=True"):
        KVCache(**SMALL, **pair, device="cpu", audit=log.logger)
    assert (meter.peak, [event["event"] for event in log.all]) == (0, ["start", "decline"])


@pytest.mark.parametrize("device", ["harness"], indirect=True)
def test_the_cpu_tactic_is_refused_for_a_cuda_only_format(device):
    with pytest.raises(UnsupportedError, match="cpu_fa_tail, because the CPU has no kernel for q6_0"):
        KVCache(**SMALL, device=device, v="q6_0", tactic="cpu_fa_tail", allow_generic=True)


@pytest.mark.parametrize("device", ["harness"], indirect=True)
def test_the_log_says_why_a_cuda_only_format_has_no_cpu_cost(device, monkeypatch):
    monkeypatch.setattr("kvcache.placement.planner.kinds_for", lambda route: ["cpu_attention"])
    log = Events()
    KVCache(**SMALL, device=device, k="q6_0", audit=log.logger)
    (probe,) = log.named("probe")
    assert (probe["fixed_ms"], probe["gb_per_s"], probe["reason"]) == (0, 0, "the cpu route has no kernel for q6_0")
    assert log.named("plan")[0]["plan"]["choices"][0]["candidates"][3]["ms"] == 0.0


@pytest.mark.usefixtures("no_native_route")
@pytest.mark.parametrize("tactic", ["position_window_staged", "cpu_fa_tail"])
def test_a_tactic_that_needs_a_native_route_is_refused_without_one(tactic):
    with pytest.raises(UnsupportedError, match="needs a native route"):
        KVCache(**SMALL | {"dtype": torch.float32}, device="cpu", tactic=tactic, allow_generic=True)
