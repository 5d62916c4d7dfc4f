"""Cuts, and calls that fail halfway."""

from itertools import product

import pytest
import torch

from kvcache import CapacityError, InputError, KVCache
from kvcache.formats import pages
from kvcache.kernels.cpu.codec import CpuCodec
from kvcache.store.ring import Ring
from tests.logs import Events
from tests.memory import vram_for
from tests.reference import SMALL, TOLERANCE, attention, error, tokens


def twins(device, prompt, **options):
    """Two caches that have seen the same prompt, with some pages on the host."""
    options = SMALL | options | {"device": device}
    pair = [KVCache(**options, vram=vram_for(2, **options)) for _ in range(2)]
    step = tokens(pair[0], prompt) if prompt else None
    for cache in pair * bool(prompt):
        for layer in range(options["layers"]):
            cache.attend(layer, *step)
    return pair


def assert_same_future(cache, twin):
    assert (cache.length, cache.positions.tolist()) == (twin.length, twin.positions.tolist())
    for count in (1, 2, 300, 1):
        step = tokens(cache, count)
        for layer in range(len(cache.specs)):
            assert torch.equal(cache.attend(layer, *step), twin.attend(layer, *step))


@pytest.mark.parametrize("options", [{}, {"tail": 0}, {"window": 300}, {"window": 6}])
@pytest.mark.parametrize("prompt", [0, 865, 895])
def test_a_cut_within_rollback_is_as_if_the_tokens_had_never_come(device, prompt, options):
    cache, twin = twins(device, prompt, **options)
    for count in (2, 29, 1):
        cache.attend(0, *tokens(cache, count))
    cache.truncate(prompt)
    assert_same_future(cache, twin)


@pytest.mark.parametrize("lengths", [[800], [600], [300], [100], [3], [850, 800, 750, 700, 650, 600]])
def test_a_deeper_cut_brings_the_page_back(device, lengths):
    """Failure case 2: into the tail, into a page in VRAM and into one on the host."""
    cache, _ = twins(device, 900)
    before = cache.read(0)
    for length in lengths:
        cache.truncate(length)
    for got, want in zip(cache.read(0), before, strict=True):
        assert (got - want[:, :, :length]).norm() < 0.1 * got.norm()
    for count in (1, 300, 1):
        q, k, v = tokens(cache, count)
        out = cache.attend(0, q, k, v)
        assert count > 1 or error(out, attention(q, *cache.read(0))[0]) < TOLERANCE[cache.dtype]
    assert error(cache.read(0)[1][:, :, :length], before[1][:, :, :length]) < 0.3


def test_the_log_names_the_tokens_that_a_deep_cut_left_inexact():
    log = Events()
    cache = KVCache(**SMALL, device="cpu", audit=log.logger)
    _, k, v = tokens(cache, 900)
    cache.append(0, k, v)
    cache.truncate(870)
    cache.truncate(700)
    changed = (cache.read(0)[1] != v[:, :, :700]).any(3).any(1)[0]
    assert [(cut["tokens"], cut["removed"], cut["inexact"]) for cut in log.named("cut")] == [
        (700, 170, [[0, 512, 580]])
    ]
    assert changed[512:580].all()
    assert not changed[580:].any()


def test_a_cut_counts_padding():
    cache = KVCache(**SMALL, device="cpu", batch=2)
    mask = torch.tensor([[0] * 10 + [1] * 30, [1] * 20 + [0] * 10 + [1] * 10])
    cache.attend(0, *tokens(cache, 40), mask=mask)
    for length, positions in ((35, [25, 25]), (25, [15, 20]), (5, [0, 5])):
        cache.truncate(length)
        assert cache.positions.tolist() == positions


def test_reset_keeps_the_memory_and_nothing_else(device):
    cache, _ = twins(device, 900, window=500)
    held = cache.memory()[:2]
    cache.reset()
    assert cache.memory()[:2] == held
    assert_same_future(cache, KVCache(**SMALL, device=device, window=500))


def test_prepare_seals_ahead_and_changes_no_output(device):
    cache, twin = twins(device, 890)
    cache.prepare(16)
    assert cache.memory().host == twin.memory().host + cache.specs[0].slot_bytes
    assert_same_future(cache, twin)


def fail_on_call(monkeypatch, owner, name, number, failure):
    original, calls = getattr(owner, name), []

    def flaky(*arguments):
        calls.append(original(*arguments))
        if len(calls) == number:
            raise failure
        return calls[-1]

    monkeypatch.setattr(owner, name, flaky)


@pytest.mark.parametrize(("owner", "name", "number"), [(pages, "encode", 1), (pages, "encode", 2), (Ring, "write", 2)])
@pytest.mark.parametrize(("failure", "raised"), [(KeyboardInterrupt,) * 2, (torch.OutOfMemoryError, CapacityError)])
def test_a_prefill_that_fails_halfway_changes_nothing(owner, name, number, failure, raised, monkeypatch):
    cache, twin = twins("cpu", 890)
    fail_on_call(monkeypatch, owner, name, number, failure)
    with pytest.raises(raised):
        cache.attend(0, *tokens(cache, 1000))
    assert_same_future(cache, twin)


@pytest.mark.parametrize("count", [1, 16, 1000])
@pytest.mark.parametrize("options", [{}, {"window": 300, "rollback": 0}, {"window": 600}])
def test_a_failed_step_rolls_back_every_layer(device, count, options):
    cache, twin = twins(device, 890, layers=2, **options)

    def step():
        with cache.atomic():
            cache.attend(0, *tokens(cache, count))
            cache.attend(1, *tokens(cache, count))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        step()
    assert_same_future(cache, twin)


def test_a_failed_first_prompt_leaves_no_trace_for_a_later_cut(monkeypatch):
    cache, twin = twins("cpu", 0)
    fail_on_call(monkeypatch, Ring, "write", 2, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        cache.attend(0, *tokens(cache, 1000))
    step = tokens(cache, 50)
    for each in (cache, twin):
        each.attend(0, *step)
        each.truncate(40)
    assert_same_future(cache, twin)


def test_a_cut_that_fails_changes_no_layer(monkeypatch):
    cache, twin = twins("cpu", 1000, layers=2)
    fail_on_call(monkeypatch, CpuCodec, "unpack", 2, torch.OutOfMemoryError)
    with pytest.raises(CapacityError, match="ran out of memory"):
        cache.truncate(500)
    assert_same_future(cache, twin)


def test_a_cut_that_is_interrupted_is_finished(monkeypatch):
    cache, twin = twins("cpu", 1000, layers=2)
    twin.truncate(500)
    fail_on_call(monkeypatch, Ring, "write", 1, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        cache.truncate(500)
    assert_same_future(cache, twin)


def test_atomic_refuses_what_it_could_not_undo():
    cache, twin = twins("cpu", 300)
    step = tokens(cache, 1)
    with cache.atomic():
        cache.attend(0, *step)
        with pytest.raises(InputError, match="has had its call"):
            cache.attend(0, *step)
        with pytest.raises(InputError, match="Cannot truncate inside"):
            cache.truncate(3)
    twin.attend(0, *step)
    assert_same_future(cache, twin)


def test_a_block_of_several_calls_goes_back_whole(device):
    cache, twin = twins(device, 500, layers=2, window=300)

    def overrun():
        with cache.atomic(tokens=500):
            for count, layer in product((1, 400, 99, 1), range(2)):
                cache.attend(layer, *tokens(cache, count))

    with pytest.raises(InputError, match="would pass the 500 tokens"):
        overrun()
    assert_same_future(cache, twin)


@pytest.mark.parametrize("count", [1, 16, 200])
def test_a_call_that_stores_nothing_answers_as_one_that_does(device, count):
    cache, twin = twins(device, 890)
    step = tokens(cache, count)
    assert torch.equal(cache.attend(0, *step, store=False), twin.fork().attend(0, *step))
    assert_same_future(cache, twin)


def test_a_chunk_longer_than_the_ring_writes_each_slot_once(monkeypatch):
    """Failure case 10."""
    cache, slots, write = KVCache(**SMALL, device="cpu"), [], Ring.write

    def noting(ring, rows, start, fields):
        for _, stretch in ring._stretches(start, start + fields[0].shape[2]):
            slots.extend(range(stretch.start, stretch.stop))
        write(ring, rows, start, fields)

    monkeypatch.setattr(Ring, "write", noting)
    cache.attend(0, *tokens(cache, 1000))
    assert len(slots) == len(set(slots)) == 4 + cache.specs[0].ring_slots
