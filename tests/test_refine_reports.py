"""What is told of `refine`: its cost, the plan's offer, the log, and the benchmarks."""

import json
import re

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

import kvcache
from benchmarks import refine as needles
from kvcache import KVCache, cli, probes
from kvcache.bench import jobs, timing
from kvcache.bench.case import Case, Model
from kvcache.tactics import Group, Probe, Situation, select
from tests.logs import Events
from tests.reference import H100, SMALL, tokens
from tests.test_graphs import Twins
from tests.test_refine import REFINED, flat_keys, new_cache

LLAMA = {"layers": 32, "q_heads": 32, "kv_heads": 8, "head_dim": 128}


@pytest.mark.parametrize(
    ("fetched", "resident", "ms"),
    [(0, None, 0.1), (2000, None, 0.1), (10_000, None, 0.05 + 0.2), (10_000, 900, 0.2 + 0.2)],
)
def test_the_fetch_overlaps_the_last_pass_but_shares_the_link_with_spilled_pages(fetched, resident, ms):
    rates = {"gpu_attention": 1000, "link_read": 50, "link_copy": 50}
    group = Group((0,), "layer", 100_000, 1000, most_resident=resident, fetched_bytes=fetched)
    known = tuple(Probe(kind, "layer", 0, rate) for kind, rate in rates.items())
    assert select(Situation("cuda", 128_000, "auto", None, 0, (group,), known)).choices[0].ms == pytest.approx(ms)


def test_the_probe_makes_the_passes(device):
    if (cache := new_cache(device)).route == "generic":
        pytest.skip("it has no probes")
    subject = probes.Subject(cache.specs[0], 2, cache.dtype, cache.device)
    route = type(cache._stack.engines[0].route)([subject.spec], 2, cache.dtype, cache.device)
    layer = probes.synthetic.SyntheticLayer(subject, route, route.allocate_host, 4)
    layer.steps(2)[-1]()
    read, offered, *_ = layer._ledger.tolist()
    assert (read, offered) == (0, 2 * 2 * (256 - 4))


@pytest.mark.parametrize("options", [{}, {"vram_cells": 256}, {"window": 500}, {"host": "1MiB", "batch": 2}])
def test_a_plan_has_the_bytes_of_a_real_cache(options, h100_probes):
    geometry = {name: size for name, size in SMALL.items() if name != "dtype"}
    report = kvcache.plan(geometry, 1000, device="cpu", dtype="float16", **REFINED | options)
    cache = new_cache("cpu", **options)
    cache.append(0, *tokens(cache, 1000)[1:])
    assert (report.fits, report.memory) == (True, cache.memory())
    assert ("spill" in report.verdict.reason) == ("vram_cells" in options)
    assert "exact rows of `refine`" in report.verdict.reason


def test_a_plan_offers_it_only_in_place_of_spilling(tmp_path):
    def plan(vram, ram=64 << 30, **more):
        names = {KVCache(**LLAMA | {"layers": 1}, **each).specs[0].subject(1, "bfloat16") for each in ({}, REFINED)}
        known = [vars(Probe(kind, name, *line)) for kind, line in H100.items() for name in names]
        hardware = {"device": "cuda:0", "vram_bytes": 80 << 30, "ram_bytes": ram, "sms": 132}
        path = tmp_path / "gpu.json"
        path.write_text(json.dumps({"format": "kvcache-probes", "version": 1, "hardware": hardware, "probes": known}))
        return kvcache.plan(LLAMA, "128k", vram=vram, probes=path, **more)

    spilling = plan("3GiB")
    taken = plan("3GiB", **spilling.offer.settings)
    assert spilling.offer[1:] == (*taken.memory[:2], taken.ms)
    assert spilling.as_json()["offer"]["settings"] == {"k": "int2", "v": "int2", "refine": 0.01}
    assert taken.ms < spilling.ms / 6
    assert "add: --k int2 --v int2 --refine 0.01" in str(spilling)
    assert (taken.tactics[0], taken.longest_resident > 131_072) == ("gpu_resident", True)
    assert [report.offer for report in (taken, plan("8GiB"), plan("1GiB"), plan("3GiB", ram=8 << 30))] == [None] * 4
    assert "with the exact rows of `refine`" in plan("3GiB", host="8GiB", **REFINED).verdict.reason


def test_the_log_has_the_share_read_and_the_exact_mass(tmp_path, h100_probes, capsys, monkeypatch):
    path = tmp_path / "run.jsonl"
    with new_cache("cpu", audit=path) as cache:
        qkv = flat_keys(cache, 800, list(range(100, 120)))
        for part in (slice(790), *(slice(at, at + 1) for at in range(790, 800))):
            cache.attend(0, *(x[:, :, part] for x in qkv))
        cache.truncate(400)
    events = [json.loads(line) for line in path.read_text().splitlines()]
    found = [event for event in events if event["event"] == "refine"]
    assert [(event["tokens"], event["queries"]) for event in found] == [
        (791, 4),
        (792, 4),
        (794, 8),
        (798, 16),
        (400, 8),
    ]
    assert {event["share_read"] for event in found} == {round(20 / 636, 6)}
    assert all(0.97 < event["exact_mass"] < 1 for event in found)
    assert not [event for event in events if event["event"] == "cut"]
    monkeypatch.setattr("sys.argv", ["kvcache", "audit", str(path), "--check", "--margin", "1e9"])
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main()
    assert re.search(r"798 +16 +3\.14% +9\d\.\d%", capsys.readouterr().out)


@pytest.mark.parametrize("device", ["harness", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_the_log_counts_the_replays_of_a_graph(device, graphs, h100_probes):
    events = Events()
    twins = Twins(device, 300, **REFINED, layers=1, audit=events.logger)
    twins.check(twins.cache.graphed(twins.step), 10)
    twins.cache.close()
    assert events.named("graph")
    assert sum(event["queries"] for event in events.named("refine")) == 10 * 4


def test_a_rehearsal_does_not_take_the_log_s_copy_for_part_of_the_step(h100_probes):
    """On a GPU that copy goes to the host, for which `graphed` would decline to capture."""

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen[-1].append(operation)
            return operation(*args, **kwargs or {})

    events, seen = Events(), []
    for audit in (None, events.logger):
        cache = new_cache("cpu", audit=audit)
        prompt, step = tokens(cache, 300), tokens(cache, 1)
        cache.attend(0, *prompt)
        seen.append([])
        with Listing():
            cache.attend(0, *step)
    assert events.named("refine")
    assert seen[0] == seen[1]


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_needles_are_found_as_often_as_in_an_exact_cache(where):
    exact, refined, coded = (
        int(needles.found(16_384, 64, -3, settings, where).sum())
        for settings in ({"k": "f32", "v": "f32"}, REFINED | {"refine": 0.01}, REFINED | {"refine": None})
    )
    assert coded < exact <= refined


def test_the_benchmark_reads_about_its_share(monkeypatch):
    monkeypatch.setattr(timing, "_PATIENCE", 0)
    case = Case("refine.step", 4096, model=Model(4, 1, 64, hidden=64, mlp=32), settings=REFINED)
    results = list(jobs.measure("cpu", case))
    assert len(results) == 3
    assert 4.5 < float(re.search(r"([\d.]+)% read", results[0].detail)[1]) < 5.5
