"""`refine`: each route against the rule in float64, and the life of the exact rows."""

import math
from contextlib import suppress

import pytest
import torch

from kvcache import CapacityError, KVCache, SettingsError, Snapshot, UnsupportedError
from kvcache.store import sealing
from kvcache.tactics.records import STAGED
from tests.memory import PeakMeter, vram_for
from tests.reference import SMALL, Checked, attention, error, tokens
from tests.test_graphs import Twins, replayer
from tests.test_invariant import bits
from tests.test_snapshots import FIXTURES

REFINED = {"k": "int2", "v": "int2", "refine": 0.05}
cpu_only = pytest.mark.parametrize("device", ["cpu"], indirect=True)


def new_cache(device, **options):
    return KVCache(**SMALL | REFINED | options, device=device)


CASES = {
    "drafts": ({}, {}, (762, 1, 16, 1)),
    "scoring": (
        {"window": 500, "sinks": 40, "tail": 0},
        {"softcap": 5.0, "sink_logits": torch.arange(4.0)},
        (762, 16, 1),
    ),
    "odd group": (
        {
            "q_heads": 6,
            "kv_heads": 1,
            "head_dim": 80,
            "v_head_dim": 32,
            "k": "f16",
            "v": "q4_1",
            "dtype": torch.float32,
        },
        {},
        (765, 3, 3),
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("ignore:kvcache prefills by plain matrix products")
def test_decoding_follows_the_rule(device, case):
    """The steps straddle the sealing of a page. The tally must be the reference's too."""
    options, scoring, counts = CASES[case]
    scoring = {name: x.to(device) if torch.is_tensor(x) else x for name, x in scoring.items()}
    checked = Checked(device, **REFINED | options)
    for count in counts:
        checked.feed(count, **scoring)
    read, offered = map(sum, zip(*checked.picked, strict=True))
    mass = sum(checked.exact_mass) / len(checked.exact_mass)
    assert 0.01 < read / offered < 0.11
    assert checked.cache.refined() == pytest.approx((len(checked.exact_mass), read / offered, mass), rel=2e-3)


def flat_keys(cache, count, heavy):
    """One query, and keys that it weighs alike but for the `heavy` ones, which it weighs e^6 to e^9 times as much."""
    q, k, v = tokens(cache, count)
    q[:], k[:] = 0, k * 0.1
    q[..., 0] = 8
    k[:, :, heavy, 0] += torch.linspace(6, 9, len(heavy)).to(k)
    return q, k, v


@pytest.mark.parametrize(("heavy", "least", "most"), [(0, 0, 0), (20, 20, 20), (150, 45, 64)])
def test_it_reads_what_matters_and_no_more_than_twice_the_share(device, heavy, least, most):
    checked = Checked(device, **REFINED)
    qkv = flat_keys(checked.cache, 800, list(range(100, 100 + heavy)))
    for part in (slice(799), slice(799, None)):
        checked.attend(*(x[:, :, part] for x in qkv))
    assert least <= round(checked.cache.refined().share_read * 636) <= most


def test_rows_that_are_not_picked_are_not_read(device):
    caches = [new_cache(device) for _ in range(2)]
    q, k, v = flat_keys(caches[0], 800, [300, 301])
    for cache in caches:
        cache.attend(0, q[:, :, :799], k[:, :, :799], v[:, :, :799])
    if device == "cuda":
        torch.cuda.synchronize()
    for number, page in caches[1]._layers[0].store.body.rows[0].items():
        rows = page.twin.slot.slab[page.twin.slot.place].view(2, 128, -1)
        rows[:, [at for at in range(128) if number * 128 + at not in (300, 301)]] = 255  # NaN
    assert torch.equal(*(cache.attend(0, q[:, :, 799:], k[:, :, 799:], v[:, :, 799:]) for cache in caches))


@pytest.mark.parametrize("size", [1, 1e4])
def test_a_row_that_holds_all_the_weight_comes_back_exactly(device, size):
    """Its estimate dominates the sum, so a correction by subtraction would leave noise."""
    cache = new_cache(device)
    q, k, v = tokens(cache, 500)
    q[:, :, -1] = 30 * k[:, :, 200].repeat_interleave(2, 1)
    v *= size
    cache.attend(0, q[:, :, :-1], k[:, :, :-1], v[:, :, :-1])
    out = cache.attend(0, q[:, :, -1:], k[:, :, -1:], v[:, :, -1:])
    assert error(out[:, :, 0], v[:, :, 200].repeat_interleave(2, 1)) < 1e-3


def test_padded_rows_pick_for_themselves(device):
    checked = Checked(device, **REFINED, batch=2)
    checked.feed(600, mask=(torch.arange(600) >= torch.tensor([[0], [190]])).to(device))
    checked.feed(1)
    checked.feed(1, mask=torch.tensor([[0], [1]], device=device))


def test_a_draft_reads_what_decoding_would(device):
    """With `batch_invariant`, to the bit."""
    caches = [new_cache(device, batch_invariant=True) for _ in range(2)]
    (_, k, v), new = tokens(caches[0], 630), tokens(caches[0], 17)
    for cache in caches:
        cache.append(0, k, v)
    assert torch.equal(bits(caches[0], new, [1] * 17), bits(caches[1], new, [1, 16]))


@cpu_only
def test_placement_changes_no_bit(device):
    options = SMALL | REFINED | {"device": device, "batch": 2}
    budget = vram_for(3, **options)
    caches = [KVCache(**options | more) for more in ({}, {"vram": budget}, {"tactic": STAGED, "vram_cells": 128})]
    for count in (639, 1, 3, 300, 1):
        step = tokens(caches[0], count)
        want, *others = (cache.attend(0, *step) for cache in caches)
        assert all(torch.equal(want, other) for other in others)
    assert caches[1].memory().vram <= budget
    assert caches[1].memory().host > caches[0].memory().host == 2 * 6 * caches[0].specs[0].twin_bytes(2)


@pytest.mark.parametrize("device", ["harness", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_graph_replays_it_across_a_seal(device, graphs):
    twins = Twins(device, 380, **REFINED, layers=1)
    twins.check(replayer(twins, graphs), 8)
    assert twins.cache.refined() == pytest.approx(twins.eager.refined())


@pytest.mark.parametrize("device", ["cpu", "generic"], indirect=True)
def test_the_budget_holds_at_its_peak(device):
    options = SMALL | REFINED | {"device": device, "dtype": torch.float32, "kv_heads": 4}
    budget, steps = vram_for(4, **options), [tokens(KVCache(**options), count) for count in (1500, 16, 600)]
    with PeakMeter(device) as meter:
        cache = KVCache(**options, vram=budget)
        for step in steps:
            meter.peak = 0
            returned = cache.attend(0, *step).nbytes
            assert cache.memory().vram <= meter.peak - returned - cache.memory().host <= budget


def test_a_prefill_and_a_deep_cut_are_exact():
    cache = new_cache("cpu", dtype=torch.float32)
    q, k, v = tokens(cache, 1200)
    cache.attend(0, q, k, v)
    cache.truncate(500)
    assert torch.equal(cache.read(0)[0][:, :, 256:], k[:, :, 256:500])
    out = cache.attend(0, q[:, :, 500:], k[:, :, 500:], v[:, :, 500:])
    assert error(out, attention(q, k, v, torch.ones(1200, 1200).tril().bool())[0][:, :, 500:]) < 1e-5


def test_a_window_and_a_reset_give_the_rows_back():
    checked = Checked("cpu", **REFINED, window=400)
    for count in (900, 1, 700, 16, 130, 1):
        checked.feed(count)
    held = checked.spec.window_pages * checked.spec.twin_bytes(2)
    assert checked.cache.memory().host == held
    checked.cache.reset()
    checked.cache.attend(0, *tokens(checked.cache, 900))
    assert checked.cache.memory().host == held


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_failed_prefill_brings_back_the_rows_that_left_the_window(device, monkeypatch):
    """On a GPU, the new rows are still on their way to those slots."""
    if device == "cuda":
        fill = sealing.fill
        monkeypatch.setattr(sealing, "fill", lambda *given: torch.cuda._sleep(100_000_000) or fill(*given))
    caches = [new_cache(device, window=400) for _ in range(2)]
    prompt, lost, step = (tokens(caches[0], count) for count in (900, 700, 40))
    for cache in caches:
        cache.attend(0, *prompt)
    with suppress(KeyboardInterrupt), caches[0].atomic():
        caches[0].attend(0, *lost)
        raise KeyboardInterrupt
    assert torch.equal(*(cache.attend(0, *step) for cache in caches))


@pytest.mark.parametrize("spilling", [False, True])
def test_forks_and_rows_share_them_and_outlive_their_parent(spilling):
    options = {"vram_cells": 256} if spilling else {}
    parent, fresh = new_cache("cpu", **options), new_cache("cpu", **options)
    prompt, other, more = (tokens(parent, count) for count in (700, 900, 300))
    for cache in (parent, fresh):
        cache.attend(0, *prompt)
    child = parent.fork()
    twins = [[page.twin for page in cache._layers[0].store.body.rows[0].values()] for cache in (parent, child)]
    assert twins[0] == twins[1]
    child.select([0, 0])
    assert child._layers[0].store.body.twins.held == 4 * child.specs[0].twin_bytes(2)
    for step in (more, tokens(parent, 1)):
        got = child.attend(0, *(x.expand(2, -1, -1, -1) for x in step))
        assert torch.equal(got[1:], fresh.attend(0, *step))
        parent.reset()
        parent.attend(0, *other)
    child.close()
    parent.reset()
    pool = parent._layers[0].store.body.twins
    assert len(pool.free) == pool.slots


@pytest.mark.parametrize("spilled", [0, 2])
def test_they_count_against_the_host_budget(spilled):
    spec = new_cache("cpu").specs[0]
    budget = 4 * spec.twin_bytes(2) + spilled * spec.slot_bytes
    checked = Checked("cpu", **REFINED, host=budget, vram_cells=128 * (4 - spilled))
    checked.feed(700)
    with pytest.raises(CapacityError, match=r"exact rows of `refine`.*Raise `host`"):
        checked.feed(200)
    assert checked.cache.memory().host == budget
    checked.feed(1)


@pytest.mark.parametrize("keep", [KVCache.fork, KVCache.retain])
@pytest.mark.parametrize("options", [{}, {"refine": None, "vram_cells": 0}])
def test_a_sliding_layer_may_use_the_host_budget_that_is_left(keep, options):
    """Both keep pages that have left its window. It has a share for 4 pages, and comes to hold 7."""
    spec = new_cache("cpu", **options).specs[0]
    page, kept = spec.twin_bytes(2) or spec.slot_bytes, []
    cache = new_cache("cpu", **options, layers=2, sliding_window=[500, None], host=20 * page)

    def feed(count):
        with cache.atomic():
            for layer in range(2):
                cache.attend(layer, *tokens(cache, count))

    feed(700)
    kept.append(keep(cache))
    feed(500)
    assert cache.memory().host == 15 * page
    with pytest.raises(CapacityError, match="its budget is spent"):
        feed(900)
    assert cache.memory().host <= 20 * page


def test_a_snapshot_keeps_them(tmp_path):
    path, cache = tmp_path / "cache.safetensors", new_cache("cpu", batch=2)
    cache.attend(0, *tokens(cache, 700))
    cache.save(path)
    same, wider, off = (KVCache.load(path, device="cpu", refine=share) for share in (None, 0.2, 0))
    assert [each.settings.refine for each in (same, wider, off)] == [0.05, 0.2, None]
    assert off.memory().host == 0
    for count in (1, 40):
        step = tokens(cache, count)
        assert torch.equal(same.attend(0, *step), cache.attend(0, *step))
    off.save(path)
    with pytest.raises(SettingsError, match="saved without `refine`"):
        KVCache.load(path, device="cpu", refine=0.05)


def test_a_snapshot_of_version_1_opens():
    """The fixture holds the keys and values that it was fed. It must open in every release."""
    snapshot = Snapshot(FIXTURES / "refined-v1.safetensors")
    cache, fed = KVCache.load(snapshot, device="cpu"), snapshot.tensors()
    q, *new = tokens(cache, 20)
    k, v = (torch.cat([fed[name], x], 2) for name, x in zip("kv", new, strict=True))
    assert error(cache.attend(0, q, *new), attention(q, k, v, torch.ones(20, 160).tril(140).bool())[0]) < 1e-3


@pytest.mark.parametrize("share", [-0.1, 2, True, "0.01", math.nan])
def test_a_bad_share(share):
    with pytest.raises(SettingsError, match="refine must be a share from 0 to 1"):
        new_cache("cpu", refine=share)


def test_what_it_cannot_serve_is_refused_at_the_start():
    with pytest.raises(UnsupportedError, match=r"cpu_fa_tail.*`refine`"):
        new_cache("cpu", tactic="cpu_fa_tail")
    with pytest.raises(SettingsError, match=r"head size of 256, `refine` serves up to 8 .* has 16"):
        new_cache("cpu", q_heads=16, kv_heads=1, head_dim=256)
