"""`select` and `fork`: rows share their sealed pages, and never see each other's tokens."""

import copy
import pickle
import signal

import pytest
import torch

from kvcache import CapacityError, InputError, KVCache, UnsupportedError
from kvcache.store.ring import Ring
from tests.memory import PeakMeter, least_vram, vram_for
from tests.reference import SMALL, tokens


def fed(steps, rows=slice(None), **options):
    """A new cache that has had these rows of each step."""
    batch = len(steps[0][0][rows])
    cache = KVCache(**SMALL | options, device=steps[0][0].device, batch=batch)
    for step in steps:
        cache.attend(0, *(x[rows] for x in step))
    return cache


def prompt(device, batch, *counts):
    return [tokens(KVCache(**SMALL, device=device, batch=batch), count) for count in counts]


def assert_alike(cache, fresh, counts=(1, 3, 200, 1)):
    assert cache.length == fresh.length
    for count in counts:
        step = tokens(cache, count)
        assert torch.equal(cache.attend(0, *step), fresh.attend(0, *step))
    assert cache.positions.tolist() == fresh.positions.tolist()


@pytest.mark.parametrize("order", [[2, 0, 0], [1], [0, 2, 2, 1]])
def test_selected_rows_equal_fresh_ones_across_tiers(device, order):
    """Failure case 1. Each row then gets tokens of its own."""
    steps = prompt(device, 3, 900, 1)
    cache = fed(steps, vram=vram_for(9, device=device, batch=4), vram_cells=256)
    cache.select(order)
    assert cache.batch == len(order)
    assert cache.memory().host
    assert_alike(cache, fed(steps, order))
    assert cache.memory().vram <= cache.settings.vram


def test_repeated_rows_store_their_pages_once():
    cache = fed(prompt("cpu", 1, 2000))
    pages = cache.memory().vram - KVCache(**SMALL, device="cpu").memory().vram
    cache.select(torch.zeros(8, dtype=torch.int32))
    assert cache.memory().vram == KVCache(**SMALL, device="cpu", batch=8).memory().vram + pages


def test_beams_free_the_pages_of_rows_that_die():
    cache = fed(prompt("cpu", 1, 300))
    cache.select([0] * 4)
    empty = KVCache(**SMALL, device="cpu", batch=4).memory().vram
    for _ in range(20):
        cache.attend(0, *tokens(cache, 128))
        cache.select([1, 1, 1, 1])
    assert cache.memory().vram - empty <= (21 + 3) * cache.specs[0].slot_bytes


def test_select_moves_padding_with_its_row():
    cache, (q, k, v) = KVCache(**SMALL, device="cpu", batch=2), prompt("cpu", 2, 600)[0]
    cache.attend(0, q, k, v, mask=torch.arange(600) >= torch.tensor([[0], [590]]))
    cache.select([1, 0])
    cache.truncate(595)
    assert cache.positions.tolist() == [5, 595]
    assert torch.equal(cache.read(0)[0][0, :, -5:], k[1, :, 590:595].float())


@pytest.mark.parametrize("order", [[0, 0, 0], [1, 0], [1]])
def test_the_budget_holds_while_rows_are_selected(order):
    budget, steps = vram_for(6, device="cpu", batch=3), prompt("cpu", 2, 9000)
    with PeakMeter("cpu") as meter:
        cache = fed(steps, vram=budget)
        meter.peak = 0
        cache.select(order)
        assert meter.peak - cache.memory().host <= budget
    assert cache.memory().vram <= budget - cache._stack.engines[0].blueprint.transient_bytes
    assert_alike(cache, fed(steps, order))


def test_a_batch_that_the_budget_cannot_hold_changes_nothing():
    steps = prompt("cpu", 1, 900)
    cache = fed(steps, vram=least_vram(device="cpu"))
    with pytest.raises(CapacityError, match="too small"):
        cache.select([0, 0])
    assert_alike(cache, fed(steps))


@pytest.mark.parametrize("order", [[], [2], [-1, 0], [0.0, 1], [True, False], 1, "01", torch.zeros(2, 2).long()])
def test_bad_rows(order):
    with pytest.raises(InputError, match="batch_indices must list one or more rows, each from 0 to 1"):
        KVCache(**SMALL, device="cpu", batch=2).select(order)


def test_ctrl_c_waits_until_every_layer_is_reordered(monkeypatch):
    cache = KVCache(**SMALL | {"layers": 3}, device="cpu", batch=2)
    _, k, v = tokens(cache, 50)
    for layer in range(3):
        cache.append(layer, k, v)
    select = Ring.select
    monkeypatch.setattr(Ring, "select", lambda *given: (select(*given), signal.raise_signal(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        cache.select([1, 0])
    assert all(torch.equal(cache.read(layer)[0], k.flip(0).float()) for layer in range(3))


@pytest.mark.parametrize("options", [{}, {"window": 400}])
def test_a_fork_and_its_parent_go_their_own_ways(device, options):
    steps = prompt(device, 1, 900)
    cache = fed(steps, vram=vram_for(3, device=device, **options), **options)
    fork = cache.fork()
    cache.reset()
    cache.attend(0, *tokens(cache, 1500))  # it would take the shared pages' slots, if they were free
    assert_alike(fork, fed(steps, **options))
    second = copy.deepcopy(fork)
    reference = fork.fork()
    cache.close()
    fork.close()
    assert_alike(second, reference)
    assert second.memory().vram <= second.settings.vram


def test_a_fork_copies_no_page_and_gives_its_slots_back():
    cache = fed(prompt("cpu", 1, 5000))
    with PeakMeter("cpu") as meter:
        fork = cache.fork()
    assert meter.alive == pytest.approx(KVCache(**SMALL, device="cpu").memory().vram, abs=64)
    assert fork.memory() == cache.memory()
    cache.reset()
    before = cache.memory()
    del fork
    cache.attend(0, *tokens(cache, 5000))
    assert cache.memory().vram == before.vram


def test_a_failed_prefill_brings_back_shared_pages_that_left_the_window():
    steps = prompt("cpu", 1, 900)
    cache = fed(steps, window=600)
    cache.select([0, 0])
    fork = cache.fork()
    for each in (cache, fork):
        with pytest.raises(ZeroDivisionError), each.atomic():  # noqa: PT012
            each.attend(0, *tokens(each, 2000))
            raise ZeroDivisionError
        assert_alike(each, fed(steps, [0, 0], window=600))


def test_pickling_points_to_save():
    with pytest.raises(UnsupportedError, match=r"save\(\)"):
        pickle.dumps(KVCache(**SMALL, device="cpu"))
