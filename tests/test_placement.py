"""Each tactic runs, and a running cache plans again when it should."""

import pytest
import torch

from kvcache import CapacityError, KVCache
from kvcache.placement import staged
from kvcache.tactics import TACTICS, select
from tests.logs import Events
from tests.memory import vram_for
from tests.reference import SMALL, Checked, tokens

RESIDENT, IN_PLACE, STAGED, CPU_TAIL = TACTICS
native = pytest.mark.parametrize(
    "device", ["cpu", "harness", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def same_bits(cache, counts, order=None):
    """Feeds it beside a resident cache. Each layer gets tokens of its own."""
    layers = len(cache.specs)
    free = KVCache(**SMALL | {"layers": layers}, device=cache.device, batch=cache.batch, window=cache.settings.window)
    for count in counts:
        if count < 0:
            free.truncate(cache.length + count)
            cache.truncate(cache.length + count)
            continue
        for layer in order or range(layers):
            step = tokens(cache, count)
            assert torch.equal(cache.attend(layer, *step), free.attend(layer, *step))


def staged_cache(device, layers, pages=14, **options):
    options = SMALL | options | {"device": device, "layers": layers, "tactic": STAGED}
    return KVCache(**options, vram=vram_for(pages, **options), vram_cells=256)


@native
@pytest.mark.parametrize("layers", [1, 3])
def test_staging_gives_the_same_bits(device, layers):
    """Across seals, spills and a cut, with more on the host than a lane holds."""
    cache = staged_cache(device, layers, batch=2)
    same_bits(cache, (767, 1, 1, 2, -20, 1, 300, 1))
    assert cache.plan.tactics == [STAGED] * layers
    assert cache.memory().vram <= cache.settings.vram


def test_staging_with_a_window_and_layers_out_of_turn():
    same_bits(staged_cache("cpu", 4, pages=40, window=700), (1000, *[16] * 30), order=(2, 0, 3, 1))


def test_staged_pages_are_read_from_the_lane():
    cache = staged_cache("cpu", 1, pages=200)
    cache.attend(0, *tokens(cache, 1000))
    cache.attend(0, *tokens(cache, 1))
    step = tokens(cache, 1)
    want = cache.attend(0, *step)
    cache.truncate(1001)
    for slab in cache._layers[0].store.body.host.slabs.values():
        slab.zero_()
    assert torch.equal(cache.attend(0, *step), want)


class LateLane(staged.Lane):
    """A side stream that is as late as it may be: until it is waited for, the buffer holds rubbish."""

    def __init__(self, nbytes, device):
        super().__init__(nbytes, device)
        self.queued, self.filled = [], 0

    def _start(self, copies):
        self.buffer.fill_(0xFF)
        self.queued, self.filled = self.queued + copies, self.filled + 1

    def wait(self):
        super()._start(self.queued)
        self.queued = []


@pytest.mark.parametrize("layers", [2, 3, 5])
def test_staging_with_a_late_side_stream(layers, monkeypatch):
    """Failure case 22, as far as a CPU can show it."""
    monkeypatch.setattr(staged, "Lane", LateLane)
    same_bits(staged_cache("cpu", layers, pages=30), (893, 1, 1, 1, 1, 1))


def test_each_layer_is_copied_once_a_step_and_ahead_of_its_turn(monkeypatch):
    monkeypatch.setattr(staged, "Lane", LateLane)
    cache = staged_cache("cpu", 5, pages=30)
    same_bits(cache, (900, 1))
    lanes, step = cache._stack.engines[0].planner._lanes, tokens(cache, 1)
    before = sum(lane.filled for lane in lanes)
    for layer in range(5):
        assert lanes[layer % 2].queued
        cache.attend(layer, *step)
    assert sum(lane.filled for lane in lanes) - before == 5


@pytest.mark.gpu
@pytest.mark.parametrize("delayed", ["main", "side"])
def test_staging_with_a_delay_on_either_stream(delayed, monkeypatch):
    """Failure case 22."""
    owner, name = (staged.StreamLane, "wait") if delayed == "main" else (staged.Lane, "_start")
    original = getattr(owner, name)

    def slowly(*arguments):
        if delayed == "side":
            torch.cuda._sleep(5_000_000)
        original(*arguments)
        if delayed == "main":
            torch.cuda._sleep(5_000_000)

    monkeypatch.setattr(owner, name, slowly)
    cache, free = staged_cache("cuda", 5, pages=30), KVCache(**SMALL | {"layers": 5}, device="cuda")
    steps = [(layer, tokens(cache, count)) for count in (890, *[1] * 12) for layer in range(5)]
    got, want = ([each.attend(layer, *step) for layer, step in steps] for each in (cache, free))
    assert all(map(torch.equal, got, want))


@native
@pytest.mark.parametrize("options", [{}, {"window": 500}, {"vram_cells": 0}])
def test_the_cpu_attends_the_host_pages(device, options):
    cache = Checked(device, **{"vram_cells": 256} | options, tactic=CPU_TAIL, batch=2)
    cache.feed(1)
    cache.feed(893, mask=torch.arange(893, device=device) >= torch.tensor([[0], [700]], device=device))
    for count in (1, 2, 300, 1):
        cache.feed(count, sink_logits=torch.tensor([-5.0, 0, 5, 9]))
    assert cache.cache.plan.tactics == [CPU_TAIL]
    assert cache.cache.memory().host


def test_a_forced_resident_cache_never_spills():
    cache = Checked("cpu", tactic=RESIDENT, vram=vram_for(2, device="cpu"))
    cache.feed(512)
    with pytest.raises(CapacityError, match="tactic='gpu_resident' allows no pages"):
        cache.feed(1)
    assert cache.cache.memory().host == 0


def test_vram_cells_bounds_each_layer():
    cache = KVCache(**SMALL, device="cpu", vram_cells=400, batch=2)
    cache.append(0, *tokens(cache, 1200)[1:])
    assert [(choice.vram_pages, choice.host_pages) for choice in cache.plan.choices] == [(6, 10)]
    assert cache.memory().host == 10 * cache.specs[0].slot_bytes


def test_sliding_layers_leave_their_share_to_the_others():
    options = SMALL | {"device": "cpu", "layers": 2, "sliding_window": [200, None]}
    cache = KVCache(**options, vram=vram_for(10, **options))
    for layer in (0, 1) * 4:
        cache.append(layer, *tokens(cache, 600)[1:])
    assert (cache.memory().host, cache._layers[1].store.body.pages) == (0, 17)


@pytest.mark.parametrize("device", ["harness"], indirect=True)
@pytest.mark.usefixtures("h100_probes")
def test_auto_follows_the_plan_as_the_cache_spills_grows_and_is_cut(device, monkeypatch):
    monkeypatch.setattr(staged, "Lane", LateLane)
    log = Events()
    cache = KVCache(**SMALL | {"layers": 3}, device=device, weight_bytes=1 << 30, vram_cells=256, audit=log.logger)
    same_bits(cache, (500, 1, 100, 1, 2500, 1, 1, -2900, 1))
    plans = [(event["trigger"], event["plan"]["choices"][0]["tactic"]) for event in log.named("plan")]
    assert plans == [
        ("start", RESIDENT),
        ("growth", RESIDENT),
        ("first spill", IN_PLACE),
        ("growth", STAGED),
        ("cut", RESIDENT),
    ]
    assert all(lane.filled for lane in cache._stack.engines[0].planner._lanes)
    assert cache.plan == select(cache._stack.engines[0].planner.situation())


def test_pages_come_back_from_the_host_after_a_cut(device):
    cache = Checked(device, vram=vram_for(4, device=device))
    cache.feed(2000)
    before = cache.cache.read(0)[1][:, :, :640]
    cache.cache.truncate(800)
    assert [(choice.vram_pages, choice.host_pages) for choice in cache.cache.plan.choices] == [(4, 1)]
    assert [page.number for page in cache.cache._layers[0].store.body.far] == [0]
    assert torch.equal(cache.cache.read(0)[1][:, :, :640], before)


def test_forced_staging_with_no_room_is_refused():
    with pytest.raises(CapacityError, match="no room for the buffers of position_window_staged"):
        staged_cache("cpu", 1, pages=1)
