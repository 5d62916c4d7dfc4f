"""The dry run against real caches, and its verdicts on made-up machines."""

import json
import re
from bisect import bisect_left

import pytest
import torch

import kvcache
from kvcache import CapacityError, KVCache, SettingsError, UnsupportedError
from kvcache.formats.layout import PAGE
from kvcache.geometry import Geometry
from kvcache.probes import KINDS
from kvcache.settings import Settings
from kvcache.sizes import parse_budget, parse_tokens
from kvcache.store import tiers
from kvcache.tactics import TACTICS, Plan, Probe, Situation, select

GIB = 1 << 30
SMALL = {"layers": 3, "q_heads": 4, "kv_heads": 2, "head_dim": 32}
LARGE = {"layers": 32, "q_heads": 32, "kv_heads": 8, "head_dim": 128, "weight_bytes": 436_224_000}
RATES = {"gpu_attention": 2000, "link_read": 50, "link_copy": 50, "cpu_attention": 25, "round_trip": 0}


@pytest.fixture(autouse=True)
def _made_up_times(monkeypatch):
    """Probes have tests of their own."""
    monkeypatch.setattr(kvcache.probes, "run", lambda kind, subject, _: Probe(kind, subject.name, 0.01, RATES[kind]))


def gpu_file(path, vram=24 * GIB, ram=64 * GIB, geometry=LARGE):
    """Made-up probes of a GPU, for the default formats in bfloat16."""
    sizes = {name: value for name, value in geometry.items() if name != "weight_bytes"}
    subject = Geometry(**sizes).specs(Settings())[0].subject(1, "bfloat16")
    probes = [
        {"kind": kind, "subject": subject, "fixed_ms": 0.01, "gb_per_s": RATES[kind], "reason": "", "points": []}
        for kind in KINDS
    ]
    hardware = {"device": "cuda:0", "gpu": "Made-up GPU", "vram_bytes": vram, "ram_bytes": ram, "sms": 100}
    path.write_text(json.dumps({"format": "kvcache-probes", "version": 1, "hardware": hardware, "probes": probes}))
    return path


@pytest.fixture
def gpu(tmp_path):
    return gpu_file(tmp_path / "gpu.json")


def feed(cache, tokens, decode=False):
    """One call for each layer, or one step for each token."""
    for count in [1] * tokens if decode else [tokens]:
        for layer, spec in enumerate(cache.specs):
            heads = spec.q_heads, spec.kv_heads, spec.kv_heads
            q, k, v = (
                torch.randn(cache.batch, n, count, spec.layout.k.dim).to(cache.device, cache.dtype) for n in heads
            )
            cache.attend(layer, q, k, v) if decode else cache.append(layer, k, v)
    return cache


def with_budget(geometry, device, spare, **settings):
    """The settings, with a budget of `spare` bytes more than an empty cache needs."""
    if spare is None:
        return settings | {"device": device}
    return settings | {"device": device, "vram": KVCache(**geometry, device=device, **settings).least_vram + spare}


CASES = {
    "resident": (SMALL, None, {}),
    "spilled": (SMALL, 100_000, {}),
    "all on the host": (SMALL, 0, {}),
    "batch": (SMALL, 300_000, {"batch": 3}),
    "mixed formats": (SMALL, 100_000, {"k": "q8_0", "v": "q4_0", "tail": 300, "dtype": torch.float16}),
    "a format for each layer": (SMALL, 100_000, {"k": ["q8_0", "int4", "int4"], "v": "q4_0,int4x2"}),
    "mixed layers": (SMALL | {"kv_heads": [1, 2, 4]}, 200_000, {}),
    "staging lanes": (SMALL | {"weight_bytes": 1 << 20}, 200_000, {}),
    "window": (SMALL, None, {"window": 600}),
    "spilled window": (SMALL, 60_000, {"window": 600}),
    "sliding layers": (SMALL | {"sliding_window": [480, None, 480]}, 200_000, {}),
    "cells": (SMALL, None, {"vram_cells": 512, "batch": 2}),
    "reserved": (SMALL, None, {"max_tokens": 5000}),
    **{tactic: (SMALL, 10**6 if tactic == "gpu_resident" else 100_000, {"tactic": tactic}) for tactic in TACTICS},
}


@pytest.mark.parametrize("case", CASES)
def test_planned_bytes_are_the_real_cache_s(device, case, request):
    geometry, spare, settings = CASES[case]
    if request.node.callspec.params["device"] == "generic":
        if case in ("position_window_staged", "cpu_fa_tail"):
            pytest.skip("it needs a native route")
        settings = settings | {"allow_generic": True}
    settings = with_budget(geometry, device, spare, **settings)
    cache = feed(KVCache(**geometry, **settings), 2047)
    assert kvcache.plan(geometry, 2047, **settings).memory == cache.memory()
    report = kvcache.plan(geometry, 2049, **settings)
    assert report.memory == feed(cache, 2, decode=True).memory()  # which seals a page
    assert (report.fits, report.tactics) == (True, cache.plan.tactics)


@pytest.mark.parametrize("case", ["resident", "spilled", "batch", "spilled window", "sliding layers"])
def test_planned_bytes_hold_for_a_cache_grown_by_decoding(case):
    geometry, spare, settings = CASES[case]
    settings = with_budget(geometry, "cpu", spare, **settings)
    cache = KVCache(**geometry, **settings)
    for tokens in range(250, 1251, 250):
        real = feed(cache, 250, decode=True).memory()
        assert kvcache.plan(geometry, tokens, **settings).memory == pytest.approx(real, rel=0.01)


@pytest.mark.parametrize("window", [130, 512, 600, 4096])
@pytest.mark.parametrize("chunk", [16, 500, 5000])
@pytest.mark.parametrize("cells", [None, 256])
def test_planned_bytes_hold_however_a_window_was_filled(window, chunk, cells):
    geometry, settings = SMALL | {"layers": 1, "sliding_window": window}, {"device": "cpu", "vram_cells": cells}
    cache, x = KVCache(**geometry, **settings), torch.randn(1, 2, chunk, 32)
    for _ in range(10_000 // chunk):
        cache.append(0, x.to(cache.dtype), x.to(cache.dtype))
    assert cache.memory() == kvcache.plan(geometry, 10_000, **settings).memory


def test_planned_bytes_hold_once_pools_round_up_and_the_page_table_grows():
    geometry = {"layers": 1, "q_heads": 1, "kv_heads": 1, "head_dim": 16}
    settings = with_budget(geometry, "cpu", 1 << 20)
    assert kvcache.plan(geometry, 140_000, **settings).memory == feed(KVCache(**geometry, **settings), 140_000).memory()


@pytest.mark.parametrize("case", ["spilled", "all on the host", "batch", "spilled window", "sliding layers", "cells"])
def test_the_longest_resident_context_is_exact(case):
    geometry, spare, settings = CASES[case]
    settings = with_budget(geometry, "cpu", spare, **settings)
    longest = kvcache.plan(geometry, 1, **settings).longest_resident
    cache = feed(KVCache(**geometry, **settings), longest)
    assert cache.memory().host == 0
    assert feed(cache, 1, decode=True).memory().host > 0


def test_a_window_that_fits_is_resident_at_any_length(gpu):
    report = kvcache.plan(LARGE, "1M", probes=gpu, window=4096)
    assert (report.longest_resident, report.memory.host) == (None, 0)
    assert "any length stays resident" in str(report)


def test_auto_takes_the_device_less_the_weights_and_the_margin(gpu):
    report = kvcache.plan(LARGE, "1M", probes=gpu, weights="15GiB")
    peak = report.memory.vram + report.as_json()["workspace"]
    assert peak == pytest.approx(24 * GIB * 0.9 - 15 * GIB, rel=0.002)
    assert report.fits
    assert report.memory.host > 0


def test_times_add_up_over_the_layers(gpu):
    report = kvcache.plan(LARGE, "128k", probes=gpu)
    (group,) = report.outcome.situation.groups
    assert group.pages == 1022
    assert report.ms == pytest.approx(32 * (0.01 + group.pages * group.slot_bytes / 2000e6), rel=1e-4)
    assert report.tactics == ["gpu_resident"] * 32


def test_a_small_spill_is_staged_and_each_other_tactic_says_why_not(gpu):
    report = kvcache.plan(LARGE, "128k", probes=gpu, vram="4.4GiB")
    resident, in_place, staged, cpu_tail = report.candidates
    assert set(report.tactics) == {staged.tactic}
    assert resident.ms <= report.ms == staged.ms < in_place.ms
    assert "do not all fit" in resident.ruled_out
    assert "only when forced" in cpu_tail.ruled_out


def test_probes_of_another_geometry_are_not_applied(gpu):
    for report in (
        kvcache.plan(LARGE | {"kv_heads": 4}, "128k", probes=gpu),
        kvcache.plan(LARGE, "128k", probes=gpu, batch=2),
        kvcache.plan(LARGE, "128k", probes=gpu, v="q8_0"),
    ):
        assert [report.ms, *(each.ms for each in report.candidates)] == [None] * 5
        assert any("for another geometry" in note for note in report.notes)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_an_absent_gpu_gets_sizes_and_the_default_tactic(gpu):
    report = kvcache.plan(LARGE, "128k", device="cuda", vram="2GiB")
    assert (report.fits, report.ms, set(report.tactics)) == (None, None, {"position_window"})
    assert report.memory == pytest.approx(kvcache.plan(LARGE, "128k", probes=gpu, vram="2GiB").memory, rel=0.01)
    assert "GPU times are not modelled" in str(report)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"vram": "1MiB"}, "too small.*Raise `vram`"),
        ({"vram": "2GiB", "host": "1GiB"}, "host tier is full.*Raise `host`"),
        ({"vram": "2GiB", "tactic": "gpu_resident"}, "Leave `tactic` at 'auto'"),
        ({"weights": "30GiB"}, "The weights take 30.0 GiB.*smaller or quantized"),
        ({"weights": "20GiB", "vram": "8GiB"}, "Leave `vram` at 'auto'"),
        ({"batch": 32}, "would spill, and the host has"),
        ({"max_tokens": 4 << 20}, "would spill, and the host has"),
    ],
)
def test_not_fitting_is_an_answer_with_a_remedy(gpu, options, remedy):
    report = kvcache.plan(LARGE, "128k", probes=gpu, **options)
    assert report.fits is False
    assert re.search(remedy, report.verdict.reason)
    assert "It does not fit." in str(report)
    assert len(report.tactics) == 32


def test_the_budget_that_a_remedy_names_is_enough(gpu):
    reason = kvcache.plan(LARGE, "8k", probes=gpu, vram=1).verdict.reason
    budget = parse_budget("vram", re.search(r"Raise `vram` to (.*?iB)", reason)[1])
    assert kvcache.plan(LARGE, "8k", probes=gpu, vram=budget).fits


@pytest.mark.parametrize("limit", [{"host": 100_000}, {"tactic": "gpu_resident"}])
def test_it_stops_fitting_where_a_real_cache_is_full(limit):
    settings = with_budget(SMALL, "cpu", 100_000, **limit)
    last = bisect_left(range(1, 2000), True, key=lambda n: not kvcache.plan(SMALL, n, **settings).fits)
    assert 3 * PAGE < last < 1999
    cache = feed(KVCache(**SMALL, **settings), last)
    with pytest.raises(CapacityError):
        feed(cache, 1)


def test_the_page_tables_count_against_the_budget(gpu):
    least = kvcache.plan(LARGE, 1, probes=gpu).as_json()["least_vram"]
    assert kvcache.plan(LARGE, "128k", probes=gpu, vram=least).fits
    assert "page tables outgrow" in kvcache.plan(LARGE, "256k", probes=gpu, vram=least).verdict.reason


def test_on_a_cpu_both_tiers_share_the_memory():
    report = kvcache.plan(LARGE, "1024M", device="cpu", vram="4GiB")
    assert report.fits is False
    assert "The weights and the cache take" in report.verdict.reason


def test_each_format_s_row_is_its_own_plan(gpu):
    options = {"probes": gpu, "vram": "4GiB"}
    rows = kvcache.plan(LARGE, "128k", **options).formats
    assert {"bf16", "q8_0", "q6_0", "int4", "int2"} < {row.k for row in rows}
    for row in rows:
        alone = kvcache.plan(LARGE, "128k", k=row.k, v=row.v, **options)
        assert row[2:] == (*alone.memory[:2], alone.fits, alone.longest_resident, alone.ms)


def test_other_formats_are_probed_only_when_asked():
    timed = [row.k for row in kvcache.plan(SMALL, "8k", device="cpu").formats if row.ms]
    assert timed == ["bf16", "nl4"]
    assert all(row.ms for row in kvcache.plan(SMALL, "8k", device="cpu", probe_all=True).formats)


def test_no_storage_is_allocated(gpu, monkeypatch):
    def refuse(*_):
        raise AssertionError("a cache's storage was made")

    monkeypatch.setattr(tiers.Pool, "__init__", refuse)
    monkeypatch.setattr(KVCache, "__init__", refuse)
    assert kvcache.plan(LARGE, "128k", probes=gpu).memory.vram > 4 * GIB
    assert kvcache.plan(LARGE, "128k", device="cpu").memory.vram > 4 * GIB


def test_the_log_replays(gpu, tmp_path):
    report = kvcache.plan(LARGE, "128k", probes=gpu, vram="4GiB", audit=tmp_path / "log")
    start, settings, *probes, planned, memory = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert (start["mode"], start["hardware"]["gpu"], settings["route"]) == ("plan", "Made-up GPU", "cuda")
    assert [probe["kind"] for probe in probes] == list(KINDS)
    assert planned["trigger"] == "dry run"
    assert select(Situation.from_json(planned["situation"])) == Plan.from_json(planned["plan"]) == report.outcome.plan
    assert [memory[name] for name in ("tokens", "vram", "host", "dense")] == [131072, *report.memory]


def test_what_a_cache_refuses_is_refused_and_logged(tmp_path):
    with pytest.raises(UnsupportedError, match="q6_0 on the CPU"):
        kvcache.plan(SMALL, "8k", device="cpu", k="q6_0", audit=tmp_path / "log")
    assert [json.loads(line)["event"] for line in (tmp_path / "log").read_text().splitlines()] == ["start", "decline"]
    report = kvcache.plan(SMALL, "8k", device="cpu", k="q6_0", allow_generic=True)
    assert (report.as_json()["route"], report.ms) == ("generic", None)


@pytest.mark.parametrize("text", [131072, "131072", "131,072", "128k", " 128 K ", "0.125M"])
def test_contexts_as_people_write_them(text):
    assert parse_tokens("context", text) == 131072


@pytest.mark.parametrize("text", [0, -5, True, 1.5, "", "k", "1,5k", "131.072", "128kb", "2000M"])
def test_other_contexts_are_refused(text):
    with pytest.raises(SettingsError, match="such as 131072, 128k or 1M"):
        parse_tokens("context", text)


@pytest.mark.parametrize(
    ("geometry", "options", "cause"),
    [
        (SMALL, {}, "Give a context"),
        ({"layers": 2}, {"context": 1}, "lacks q_heads, kv_heads, head_dim"),
        (SMALL | {"head_dims": 8}, {"context": 1}, "Did you mean 'head_dim'"),
        (SMALL, {"context": 1, "dtype": "int8"}, "dtype must be"),
        (SMALL, {"context": 1, "vrma": 1}, "Did you mean 'vram'"),
    ],
)
def test_mistakes_are_named(geometry, options, cause):
    with pytest.raises(SettingsError, match=cause):
        kvcache.plan(geometry, **options)
