"""`kvcache bench`: every comparison runs, at a tiny size, and times what it says. No figure is checked."""

import json
import os
import signal
import sys
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from kvcache import CapacityError, UnsupportedError, cli
from kvcache.bench import catalogue, ceilings, commands, generation, jobs, peers, rig, text, timing, upkeep, worker
from kvcache.bench.case import LLAMA, Case, Model
from kvcache.bench.results import BYTES, FAILED, LINK, NOT_RUN, WARNING, Remark, Report, Result
from kvcache.formats import FORMATS
from kvcache.hf import rivals, stand_ins
from kvcache.kernels import routes
from kvcache.kernels.route import Route, UnavailableError
from kvcache.store import sealing
from tests.harness.graphs import Graphs

TINY = Model(4, 2, 64, layers=2, hidden=64, mlp=32, vocabulary=64)
EVERY = [case for gpu in (False, True) for cases in catalogue.groups(gpu).values() for case in cases]
H100 = {"device": "cuda:0", "cpu": "x86_64", "cpu_capability": "AVX2", "threads": 16, "gpu": "H100"}
H100 |= {"torch": "2.11", "kvcache": "1.0"}
CPU = torch.device("cpu")


def tiny(case):
    return replace(case, model=TINY, tokens=min(case.tokens, 640), new=min(case.new, 32), batch=min(case.batch, 2))


def kinds(*modules):
    """One case for each path through these modules' measures."""
    found = {(c.measure, c.peers, c.ragged, c.spilled in (None, 0), c.tokens == 1, c.new > 1): c for c in EVERY}
    return [tiny(case) for case in found.values() if case.measure.startswith(modules)]


def measure(case, device="cpu"):
    return list(jobs.measure(device, case))


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(timing, "_PATIENCE", 0)
    monkeypatch.setattr(timing, "_LEAST_ROUNDS", 1)
    monkeypatch.setattr(rivals, "WARM_UP", 3)
    monkeypatch.setattr(jobs.gc, "collect", lambda: None)
    for module, name in ((generation, "STEPS"), (generation, "PEER_STEPS"), (upkeep, "STEPS")):
        monkeypatch.setattr(module, name, 2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("case", kinds("attention", "tactics", "refine", "upkeep", "generation"), ids=str)
def test_each_measure(case, device):
    if "offloaded" in case.peers and device == "cpu":
        case = replace(case, peers=("dynamic",))  # transformers offloads only from a GPU
    results = measure(case, device)
    assert {type(result) for result in results} == {Result}
    assert all(result.ours > 0 < result.peer for result in results if result.detail not in ("attention", "peak memory"))


@pytest.mark.parametrize("device", ["harness"], indirect=True)
@pytest.mark.parametrize(
    "case",
    [
        Case("attention.host_read", 384, spilled=1),
        Case("tactics.step", 384, spilled=0.5),
        Case("upkeep.slowest_step", 381, spilled=0),
        Case("generation.generate", 381, peers=("ideal",)),
    ],
    ids=str,
)
def test_on_the_cuda_route_with_graphs(case, device, graphs, h100_probes):
    """No warning comes, so every step that should be captured can be."""
    before = Graphs.replays
    assert {type(found) for found in measure(replace(case, model=TINY._replace(q_heads=1, kv_heads=1)))} == {Result}
    assert (Graphs.replays > before) == case.measure.startswith(("upkeep", "generation"))


def test_the_catalogue_has_the_whole_sweep():
    on_gpu = [case for cases in catalogue.groups(True).values() for case in cases]
    assert {case.settings.get("k") for case in on_gpu if case.tokens == 128 << 10} >= set(FORMATS)
    assert {case.measure for case in EVERY} >= {f"commands.{name}" for name in ("start", "first_token", "audit_log")}
    for gpu in (False, True):
        assert tuple(catalogue.groups(gpu)) == catalogue.NAMES
        for cases in catalogue.groups(gpu).values():
            assert len(set(map(str, cases))) == len(cases)
        quick = catalogue.chosen((), gpu)["quick"]
        assert not [case for case in quick if case.measure.startswith("generation") and case.model == LLAMA]


def test_a_case_names_what_is_unusual():
    assert str(Case("attention.decode", 32768, settings={"k": "q8_0", "v": "q8_0"})) == "decode 32k, q8_0"
    case = Case("a.prefill_onto", 1000, 16, Model(8, 1, 64), 4, True, "float16", 0.05, {"tail": 0})
    assert str(case) == "prefill onto 1,000, 16 new, 8/1 heads of 64, batch 4, ragged, in float16, 5% spilled, tail=0"
    assert (case.lengths, case.keywords) == ([1000, 750, 500, 250], {"vram_cells": 950, "tail": 0})


def test_a_filled_cache_has_the_cases_rows(monkeypatch):
    monkeypatch.setattr(rig, "_BLOCK", 100)
    made = rig.Rig(Case("a.b", 640, model=TINY, batch=2, ragged=True, spilled=1), CPU)
    cache = made.cache(1, 640)
    assert cache.positions.tolist() == [640, 320]
    assert made.page_bytes(cache) == cache.memory().host == 4 * cache.specs[0].slot_bytes
    assert made.read_bytes(cache) == made.page_bytes(cache) + (256 + 192) * 2 * 64 * 2 * 2


def test_no_timed_decode_step_seals(monkeypatch):
    made, seals, encode = rig.Rig(Case("a.b", 384, 16, TINY), CPU), [], sealing.fill
    monkeypatch.setattr(sealing, "fill", lambda *given: seals.append(1) or encode(*given))

    def clock(calls):
        before = len(seals)
        made.device_time(calls)
        return len(seals) - before

    cache = made.cache(2, 376)
    assert timing.race({"ours": rig.stepping(cache, made.noise(16))}, clock) == {"ours": 0}
    assert cache.length == 376


@pytest.mark.filterwarnings("ignore:Flash attention")
def test_the_peers_forms_are_the_same_attention():
    q, k, v = rig.Rig(Case("a.b", model=TINY, dtype="float32"), CPU).noise(50)
    forms = peers.contenders(q[:, :, :1].contiguous(), [[k, v]], 1, lambda calls: 1)
    assert list(forms) == ["torch flash", "torch flash, folded"]
    torch.testing.assert_close(*(form.calls[0]().flatten() for form in forms.values()))
    with pytest.raises(UnsupportedError, match="None of torch's fused kernels"):
        peers.contenders(q, [[k, v[..., :8]]], 1, lambda calls: 1)


def test_no_rival_computes_its_prompt(monkeypatch):
    """The filled caches are really used: only single tokens reach the weights."""
    model, fed = stand_ins.model(TINY, torch.bfloat16, CPU), []
    assert sum(x.nbytes for x in model.parameters() if x.ndim == 2) == TINY.weight_bytes
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, out: fed.append(out.shape[1]))
    monkeypatch.setattr(stand_ins, "model", lambda *_: model)
    names = tuple(rivals.PEERS.keys() - {"offloaded"})
    assert len(measure(Case("generation.generate", 1300, model=TINY, batch=2, ragged=True, peers=names))) == 4
    assert fed == [1] * 5 * (3 + 2 + 1)


def test_the_slowest_step_leaves_out_pauses_that_do_not_repeat():
    runs = iter([[1, 90, 1, 3, 1], [70, 1, 1, 4, 1]])
    assert upkeep.slowest(lambda: next(runs))[:2] == (3, 1)


def test_what_does_not_fit_or_is_declined_is_not_timed(monkeypatch):
    with pytest.raises(CapacityError, match="It does not fit"):
        measure(Case("attention.decode", 1 << 29))
    with monkeypatch.context() as patch:
        patch.setattr("kvcache.store.tiers.Tier.room", lambda tier, held: next(room))
        room = iter([0, *[1 << 30] * 9])
        with pytest.raises(CapacityError, match="spilled for want of free memory"):
            rig.Rig(Case("a.b", 384, model=TINY), CPU).cache(1, 384)

    class Missing(Route):
        def __init__(self, *_):
            raise UnavailableError("CuPy cannot be imported", "Install it")

    monkeypatch.setattr(routes, "native", lambda device: Missing)
    warning, reason = worker._attempt("kvcache.bench.jobs:measure", ("cpu", tiny(Case("attention.decode", 9))))
    assert (warning.kind, "CuPy cannot be imported" in warning.text, reason.kind) == (WARNING, True, NOT_RUN)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_ceilings(device, monkeypatch):
    monkeypatch.setattr(ceilings, "_MEMORY_BYTES", 1 << 20)
    monkeypatch.setattr(ceilings, "_LINK_BYTES", 1 << 20)
    assert all(rate > 0 for name in ("VRAM", LINK) for rate in jobs.ceiling(device, name))


def test_a_long_audit_log(monkeypatch):
    monkeypatch.setattr(commands, "LOG_BYTES", 200_000)
    *_, memory = results = measure(Case("commands.audit_log"))
    assert (len(results), memory.unit, memory.ours > 10 << 20) == (3, BYTES, True)


def test_first_use_is_timed_with_empty_compile_caches_and_then_with_the_same(monkeypatch):
    seen = []

    def python(flag, code, **environment):
        printed = []
        exec(code, {"print": printed.append})
        seen.append(environment)
        return commands.Finished(1, 1, str(*printed))

    monkeypatch.setattr(commands, "python", python)
    assert [result.ours > 0 for result in measure(Case("commands.first_token", model=TINY))] == [True, True]
    assert seen[0] == seen[1]
    assert {"XDG_CACHE_HOME", "CUPY_CACHE_DIR"} <= seen[0].keys()


def test_a_missing_model_is_not_downloaded(monkeypatch):
    monkeypatch.setattr(commands, "MODEL", "nobody/nothing")
    with pytest.raises(UnsupportedError, match="not on this machine"):
        measure(Case("commands.generate_command"))


def test_the_table_and_the_json():
    report = Report(H100, {"VRAM": 3000, LINK: 50})
    report.add("decode", "decode 128k", Result(60e-6, 180e-6, "cuDNN", "", 144_000_000, 540_000_000))
    report.add("decode", "host", Result(3e-3, 3e-3, "a copy", "all", 135_000_000, 0, LINK))
    report.add("decode", "peak", Result(1 << 20, 2 << 20, "twice", unit=BYTES))
    report.add("decode", "tiny", Result(-1e-9, 1, "noise"))
    for case in ("a", "b"):
        report.add("decode", case, Remark(NOT_RUN, "It needs a GPU."))
    assert text.opening(report).startswith(
        "H100, torch 2.11, kvcache 1.0. Ceilings: VRAM 3,000.0 GB/s, link 50.0 GB/s."
    )
    assert text.group(report, "decode").splitlines()[3:] == [
        "| Case        |    Ours |    Peer | Ratio | Against | Of ceiling | Of peer's rate |",
        "| ----------- | ------: | ------: | ----: | ------- | ---------: | -------------: |",
        "| decode 128k | 60.0 us |  180 us | 3.00x | cuDNN   |   80% VRAM |            80% |",
        "| host: all   | 3.00 ms | 3.00 ms | 1.00x | a copy  |   90% link |                |",
        "| peak        | 1.0 MiB | 2.0 MiB | 2.00x | twice   |            |                |",
        "",
        "- Not run: tiny. It is too small to tell from noise.",
        "- Not run: a; b. It needs a GPU.",
    ]
    found = json.loads(json.dumps(report.as_json()))
    assert [found["results"][0][name] for name in ("ratio", "rate", "share")] == pytest.approx([3, 2400, 0.8])
    assert found["not_run"][-1] == {"group": "decode", "case": "b", "reason": "It needs a GPU."}


def test_the_worker_outlives_any_job(monkeypatch):
    def pid():
        return "".join(one.run("os:readlink", "/proc/self"))

    with closing(worker.Worker()) as one:
        first = pid()
        (refusal,) = one.run("kvcache.formats:get", "int7")
        assert (refusal.kind, pid()) == (NOT_RUN, first)
        (failure,) = one.run("operator:truediv", 1, 0)
        assert failure.kind == FAILED
        assert failure.text.startswith("ZeroDivisionError")
        assert pid() != first  # its CUDA context may have been broken
        assert list(one.run("os:_exit", 9)) == [Remark(FAILED, "Its process ended with status 9.")]
        last, folder = pid(), "".join(one.run("tempfile:mkdtemp"))
        monkeypatch.setattr(worker, "PATIENCE", 0.1)
        assert list(one.run("time:sleep", 60)) == [Remark(FAILED, "It gave no result in 0.1 seconds.")]
        assert (os.path.exists(f"/proc/{last}"), os.path.exists(folder)) == (False, False)


@pytest.fixture
def bench(monkeypatch, capsys):
    def bench(*arguments):
        monkeypatch.setattr(sys, "argv", ["kvcache", "bench", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    handler = signal.getsignal(signal.SIGTERM)
    yield bench
    signal.signal(signal.SIGTERM, handler)


def test_the_command(bench, monkeypatch, tmp_path):
    decode = tiny(Case("attention.decode", 640, quick=True))
    cases = [
        replace(decode, needs_gpu=True),
        replace(decode, tokens=1 << 39),
        decode,
        replace(decode, batch=2, quick=False),
        replace(decode, measure="attention.absent"),
    ]
    monkeypatch.setattr(catalogue, "groups", lambda gpu: {"decode": cases})
    code, out, err = bench("--device", "cpu", "--json", "--plot", tmp_path / "plot.svg")
    found = json.loads(out)
    (row,) = found["results"]
    assert (code, row["case"], row["ratio"], row["ceiling"]) == (1, str(decode), row["peer"] / row["ours"], "RAM")
    assert row["share"] == row["rate"] / found["ceilings"]["RAM"]
    assert [entry["reason"][:15] for entry in found["not_run"]] == ["It needs a GPU.", "It does not fit"]
    assert [entry["reason"][:14] for entry in found["failed"]] == ["AttributeError"]
    assert f"| {decode} |" in err
    assert str(decode) in (tmp_path / "plot.svg").read_text()


def test_an_interrupted_run_gives_what_it_has(bench, monkeypatch):
    def measure(worker, report, group, case):
        report.add(group, str(case), Result(1, 2, "them"))
        if len(report.rows) == 2:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("kvcache.bench.running.begin", lambda *_: Report(H100))
    monkeypatch.setattr("kvcache.bench.running.measure", measure)
    code, out, _ = bench("drafts", "heads", "--json")
    assert (code, [row["case"] for row in json.loads(out)["results"]]) == (
        130,
        ["verify 128k, 2 new", "verify 128k, 4 new"],
    )


@pytest.mark.parametrize(
    ("arguments", "message"), [(["decod"], "Did you mean 'decode'?"), (["--plot", "a.txt"], "End its name in .png")]
)
def test_a_mistake_is_told_at_once(bench, arguments, message):
    code, out, err = bench(*arguments)
    assert (code, out, message in err) == (1, "", True)
