"""Budgets hold, and placement never changes the bits."""

import gc
import weakref

import pytest
import torch

from kvcache import CapacityError, KVCache
from kvcache.kernels.cuda import CudaRoute
from kvcache.store import table, tiers
from tests.harness import HarnessDriver, HarnessRoute
from tests.memory import PeakMeter, least_vram, vram_for
from tests.reference import SMALL, Checked, tokens


def test_output_is_bit_identical_for_any_budget(device):
    options = SMALL | {"device": device, "layers": 2, "batch": 2}
    budgets = [vram_for(pages, **options) for pages in (0, 1, 5)]
    free, *bounded = (KVCache(**options, vram=budget) for budget in ["auto", *budgets])
    for count in (639, 1, 1, 125, 2, 2, 300, 1):
        for layer in range(2):
            step = tokens(free, count)
            want = free.attend(layer, *step)
            for cache, budget in zip(bounded, budgets, strict=True):
                assert torch.equal(cache.attend(layer, *step), want)
                assert cache.memory().vram <= budget
    slot = free.specs[0].slot_bytes
    assert [cache.memory().host // slot for cache in (free, *bounded)] == [0, 28, 26, 18]


def test_the_oldest_pages_are_the_ones_on_the_host():
    cache = KVCache(**SMALL, device="cpu", vram=vram_for(3, device="cpu"))
    for count in (400, 300, 1, 300):
        cache.append(0, *tokens(cache, count)[1:])
    body = cache._layers[0].store.body
    on_host = [id(page.slot.slab) in body.host.slabs for page in body.rows[0].values()]
    assert on_host == [True] * 3 + [False] * 3


def test_a_budget_too_small_says_how_much_is_needed(device):
    needed = least_vram(device=device)
    with pytest.raises(CapacityError, match=rf"needs \d\.\d MiB \({needed} bytes\).*exact tail.*Raise `vram`"):
        KVCache(**SMALL, device=device, vram=needed - 1)
    Checked(device, vram=needed).feed(900)


@pytest.mark.parametrize(
    ("length", "options"),
    [
        (8192, {}),
        (32768, {"q_heads": 1, "kv_heads": 1, "head_dim": 32}),
        (1500, {"q_heads": 4, "kv_heads": 4, "k": "f32", "v": "f32", "dtype": torch.float32}),
        (1500, {"q_heads": 4, "kv_heads": 4, "head_dim": 72, "k": "q8_0", "v": "int5", "batch": 3}),
        (1500, {"q_heads": 16, "kv_heads": 1, "window": 700}),
    ],
)
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_budget_holds_at_its_peak_in_prefill(where, length, options):
    """Failure case 28."""
    options = SMALL | options | {"device": where}
    budget = vram_for(4, **options)
    steps = [tokens(KVCache(**options), count) for count in (length, 1, 1100)]
    with PeakMeter(where) as meter:
        cache = KVCache(**options, vram=budget)
        for step in steps:
            meter.peak = 0
            returned = cache.attend(0, *step).nbytes
            ordinary_ram = cache.memory().host if where == "cpu" else 0
            assert cache.memory().vram <= meter.peak - returned - ordinary_ram <= budget
    assert cache.memory().host


def test_memory_counts_what_is_held(device):
    with PeakMeter(device) as meter:
        cache = KVCache(**SMALL, device=device, max_tokens=3000)
    assert cache.memory().vram == meter.alive
    cache.append(0, *tokens(cache, 3000)[1:])
    assert cache.memory() == (meter.alive, 0, 3000 * 2 * 2 * 64 * 2)


def test_growth_moves_no_page_and_wastes_under_one_percent():
    cache = KVCache(**SMALL | {"head_dim": 32}, device="cpu")
    empty = cache.memory().vram
    step, addresses = tokens(cache, 9000)[1:], []
    for _ in range(8):
        cache.append(0, *step)
        pages = cache._layers[0].store.body.rows[0]
        assert [page.slot.address for page in pages.values()][: len(addresses)] == addresses
        addresses = [page.slot.address for page in pages.values()]
        assert cache.memory().vram - empty < 1.01 * len(pages) * cache.specs[0].slot_bytes


def test_the_page_table_grows_within_a_full_budget(device, monkeypatch):
    monkeypatch.setattr(table, "FIRST_CAPACITY", 2)
    monkeypatch.setattr("kvcache.blueprint.FIRST_CAPACITY", 2)
    cache = Checked(device, vram=vram_for(2, device=device))
    for count in (400, 1, 300, 1, 1000, 1):
        cache.feed(count)
    assert cache.cache._layers[0].store.body.vram.held <= 2 * cache.spec.slot_bytes + table.table_bytes(2, 1)
    with pytest.raises(CapacityError, match=r"page table needs .* Raise `vram`"):
        Checked(device, vram=least_vram(device=device)).feed(900)


def test_auto_spills_when_free_memory_runs_out(monkeypatch):
    cache = Checked("cpu")
    cache.feed(400)
    held = cache.cache.memory().vram
    monkeypatch.setattr(tiers, "spare_bytes", lambda device: 1 << 20)  # less than the workspace
    cache.feed(400)
    cache.feed(1)
    assert cache.cache.memory()[:2] == (held, 3 * cache.spec.slot_bytes)


def test_max_tokens_fails_at_the_start():
    options = SMALL | {"device": "cpu", "vram": vram_for(2, device="cpu"), "host": "100KiB"}
    KVCache(**options, max_tokens=1000)
    with pytest.raises(CapacityError, match="Raise `vram` or `host`"):
        KVCache(**options, max_tokens=2000)
    with pytest.raises(CapacityError, match=r"takes 132\.\d GiB of pages, but .* is free"):
        KVCache(**SMALL, device="cpu", max_tokens=10**9)


@pytest.mark.parametrize("count", [1, 16, 500])
def test_a_full_host_tier_loses_nothing(device, count):
    options = SMALL | {"device": device}
    free = KVCache(**options)
    cache = KVCache(**options, vram=vram_for(2, device=device), host=3 * free.specs[0].slot_bytes)
    prompt, step = tokens(free, 896), tokens(free, 1)
    for each in (free, cache):
        each.attend(0, *prompt)
    with pytest.raises(CapacityError, match=r"full.*host tier, its budget is spent. Raise `vram` or `host`"):
        cache.attend(0, *tokens(cache, count))
    assert (cache.length, cache.positions.tolist()) == (896, [896])
    for each in (free, cache):
        each.truncate(895)
    assert torch.equal(cache.attend(0, *step), free.attend(0, *step))


class Pinner(HarnessDriver):
    """Refuses its third slab."""

    def pin(self, nbytes):
        self.slabs = getattr(self, "slabs", [])
        if sum(slab() is not None for slab in self.slabs) == 2:
            raise MemoryError("cudaErrorMemoryAllocation: out of memory")
        slab = super().pin(nbytes)
        self.slabs.append(weakref.ref(slab.untyped_storage()))
        return slab


@pytest.mark.parametrize("device", ["harness"], indirect=True)
def test_an_allocator_that_refuses_to_pin(device, monkeypatch):
    """Failure case 31."""
    monkeypatch.setattr(HarnessRoute, "driver_type", Pinner)
    cache = Checked(device, vram=least_vram(device=device))
    cache.feed(300)
    cache.feed(100)
    with pytest.raises(CapacityError, match=r"a further 35.5 KiB was refused, as pinning it failed \(cudaError"):
        cache.feed(300)
    cache.feed(1)
    assert isinstance(cache.cache._stack.engines[0].route, CudaRoute)


@pytest.mark.parametrize("device", ["harness"], indirect=True)
def test_close_frees_the_host_tier_at_once(device, monkeypatch):
    monkeypatch.setattr(HarnessRoute, "driver_type", Pinner)
    cache = KVCache(**SMALL, device=device, vram=least_vram(device=device))
    cache.attend(0, *tokens(cache, 900))
    (slab,) = cache._stack.engines[0].route._driver.slabs
    gc.disable()
    try:
        cache.close()
        assert slab() is None
    finally:
        gc.enable()
    assert cache.memory() == (0, 0, 0)
