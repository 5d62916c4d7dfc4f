"""`kvcache plan`, its probe files and its plot."""

import json
import os
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch

import kvcache
from kvcache import InputError, cli
from kvcache.dryrun import plot
from tests.test_dryrun import LARGE, SMALL, gpu_file
from tests.test_dryrun_models import LLAMA

VERSION_1 = Path(__file__).parent / "fixtures" / "probes-v1.json"
DOCS = Path(__file__).parents[1] / "docs" / "planning.md"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs in a folder that holds config.json and gpu.json, and gives the exit code, stdout and stderr."""

    def no_hub(*_):
        raise OSError("no such repository")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["kvcache", "plan", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", no_hub)
    Path("config.json").write_text(json.dumps(LLAMA))
    gpu_file(Path("gpu.json"))
    return run


def test_it_prints_what_python_gives(run):
    arguments = "config.json", "--context", "128k", "--probes", "gpu.json", "--vram", "4GiB", "-ctk", "nl4"
    report = kvcache.plan("config.json", "128k", probes="gpu.json", vram="4GiB")
    assert run(*arguments) == (0, f"{report}\n", "")
    code, out, err = run(*arguments, "--json", "--audit", "log", "--plot", "plot.png")
    assert (code, json.loads(out), err) == (0, report.as_json(), "")
    assert json.loads(out)["tactics"] == ["position_window_staged"] * 32
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")
    assert '"dry run"' in Path("log").read_text()


def test_every_json_field_is_documented():
    fields = kvcache.plan(LARGE, "8k", probes=VERSION_1).as_json()
    assert [name for name in fields if f"`{name}`" not in DOCS.read_text()] == []


def test_not_fitting_is_no_error(run):
    code, out, err = run(".", "--probes", "gpu.json", "--vram", "1MiB")
    assert (code, err) == (0, "")
    assert "It does not fit." in out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.json"], "Cannot read missing.json: No such file"),
        (["nobody/nothing"], "not a file or a folder, and the hub"),
        ([""], "name is empty"),
        (["gpu.json"], "lacks model_type"),
        ([".", "--context", "lots"], "such as 131072, 128k or 1M"),
        ([".", "--batch", 10**30], "batch must be at most"),
        ([".", "--weights", "heavy"], "weights must be"),
        ([".", "--device", "gpu"], "Device 'gpu' cannot be used"),
        ([".", "--k", "int9"], "Unknown format"),
        ([".", "--probes", "config.json"], 'lacks "format"'),
        ([".", "--probes", "."], "Is a directory"),
        ([".", "--probes", "gpu.json", "--device", "cpu"], "measured on cuda, not cpu"),
        ([".", "--probes", "gpu.json", "--save-probes", "new.json"], "Nothing was measured"),
        ([".", "--probes", "gpu.json", "--plot", "plot.docx"], ".png, .svg or .pdf"),
        ([".", "--probes", "gpu.json", "--plot", "no/plot.png"], "Cannot write no/plot.png"),
        ([".", "--plot", "both.png", "--save-probes", "both.png"], "--plot names both.png"),
        ([".", "--plot", "~typo/plot.png"], "Cannot write ~typo/plot.png"),
        ([".", "--probes", "~gpu.json"], "Cannot read ~gpu.json"),
        ([".", "--audit", "~typo/log"], "audit log cannot be written"),
        ([".", "--probes", "gpu.json", "--audit", "no/log"], "audit log cannot be written"),
    ],
)
def test_a_mistake_gets_a_message(run, arguments, cause):
    code, out, err = run(*arguments, "--json")
    assert (code, out) == (1, "")
    assert err.startswith("Error: ")
    assert cause in err


def test_a_missing_matplotlib_is_named(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    code, _, err = run(".", "--plot", "plot.png")
    assert code == 1
    assert "matplotlib" in err
    assert "`plot` extra" in err


def test_a_name_stays_text(run):
    name = "[red]$\\bad{$\x1b[2J.json"
    Path("config.json").rename(name)
    code, out, _ = run(name, "--probes", "gpu.json", "--plot", "plot.svg")
    assert code == 0
    assert out.startswith("[red]$\\bad{$\\x1b[2J.json: ")
    assert "[red]$\\bad{$\\x1b[2J.json on Made-up GPU" in Path("plot.svg").read_text()


def test_the_plot_has_each_format_s_size_and_the_times_that_are_modelled(tmp_path):
    report = kvcache.plan(LARGE, "128k", probes=gpu_file(tmp_path / "gpu.json"), vram="4GiB")
    sizes, times = (
        [dict(line.get_xydata())[131072] for line in axes.lines if len(line.get_xdata()) > 2]
        for axes in plot.draw(report).axes
    )
    assert sizes == [(row.vram + row.host) / 2**30 for row in report.formats]
    assert times == [report.ms]


def test_saved_probes_give_the_plan_that_they_were_saved_from(tmp_path):
    here = kvcache.plan(SMALL, "32k", device="cpu", save_probes=tmp_path / "probes.json")
    there = kvcache.plan(SMALL, "32k", probes=tmp_path / "probes.json")
    assert here.ms > 0
    assert there.as_json() == here.as_json() | {"machine": here.as_json()["machine"] | {"source": "saved"}}


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    path = gpu_file(tmp_path / "probes.json")
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space left"):
        kvcache.plan(SMALL, "8k", device="cpu", save_probes=path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


def test_saving_does_not_overwrite_another_kind_of_file(tmp_path):
    (path := tmp_path / "config.json").write_text("{}")
    with pytest.raises(InputError, match="does not hold saved probes"):
        kvcache.plan(SMALL, "8k", device="cpu", save_probes=path)
    assert path.read_text() == "{}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_file_opens(tmp_path, encoding):
    """The fixture was measured once and is never written again: every later release must open it."""
    (path := tmp_path / "probes.json").write_bytes(VERSION_1.read_text().replace("\n", "\r\n").encode(encoding))
    report = kvcache.plan(LARGE, "128k", dtype=torch.bfloat16, probes=path, k="int4")
    line, (group,) = json.loads(VERSION_1.read_text())["probes"][0], report.outcome.situation.groups
    layer = line["fixed_ms"] + group.pages * group.slot_bytes / line["gb_per_s"] / 1e6
    assert report.ms == pytest.approx(32 * layer)


def test_fields_of_a_later_release_are_ignored(tmp_path):
    (path := tmp_path / "probes.json").write_text(VERSION_1.read_text().replace("{", '{"new": 1,'))
    later, first = (kvcache.plan(LARGE, "8k", probes=each, k="int4").ms for each in (path, VERSION_1))
    assert later == first > 0


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "version 2.*Upgrade"),
        ('"hardware"', '"machine"', "`hardware` is missing"),
        ('"vram_bytes"', '"vram"', "`vram_bytes` is missing"),
        ('"cuda:0"', '"tpu"', "must be cpu or cuda"),
        ('"gb_per_s": 2000', '"gb_per_s": "2000"', "`gb_per_s` cannot be '2000'"),
        ('"gb_per_s": 2000', '"gb_per_s": NaN', "`gb_per_s` must be a finite number"),
        ('"fixed_ms": 0.01', '"fixed_ms": -1', "`fixed_ms` must be a finite number"),
        ('"points": []', '"points": [1]', "`points` must hold"),
        ("}]}", "", "not valid JSON"),
    ],
)
def test_a_broken_probe_file_names_the_cause(tmp_path, old, new, cause):
    path = gpu_file(tmp_path / "gpu.json")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=cause):
        kvcache.plan(LARGE, "8k", probes=path)
