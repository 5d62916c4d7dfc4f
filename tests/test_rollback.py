"""Cuts, windows, and calls that fail halfway."""

import pytest
import torch

from kvcache import CapacityError, InputError, KVCache
from kvcache.formats import pages
from kvcache.store.ring import Ring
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


def test_a_cut_past_what_a_window_keeps_changes_nothing(device):
    cache, twin = twins(device, 2000, window=300)
    with pytest.raises(InputError, match=r"has been freed\. Raise `rollback`"):
        cache.truncate(1500)
    assert_same_future(cache, twin)


@pytest.mark.parametrize("window", [130, 256, 300, 352])
@pytest.mark.parametrize("prepare", [False, True])
def test_a_window_decodes_within_what_max_tokens_reserved(window, prepare):
    cache = KVCache(**SMALL, device="cpu", window=window, max_tokens=2000)
    held, step = cache.memory().vram, tokens(cache, 15)
    for _ in range(130):
        if prepare:
            cache.prepare(15)
        cache.attend(0, *step)
    assert cache.memory().vram == held


def test_a_window_rolls_in_flat_memory():
    cache, held = KVCache(**SMALL, device="cpu", window=300), []
    for _ in range(50):
        cache.append(0, *tokens(cache, 60)[1:])
        held.append(cache.memory())
    assert held[-1] == held[20]
    assert (cache.length, cache.read(0)[0].shape[2]) == (3000, 304)


def test_drafts_read_a_page_that_leaves_the_window_during_the_step(device):
    cache, twin = twins(device, 256, window=135, rollback=0)
    step = tokens(cache, 16)
    one_by_one = [twin.attend(0, *(x[:, :, at : at + 1] for x in step)) for at in range(16)]
    assert error(cache.attend(0, *step), torch.cat(one_by_one, 2)) < TOLERANCE[cache.dtype]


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
    fail_on_call(monkeypatch, pages, "decode", 2, torch.OutOfMemoryError)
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
