"""`kvcache audit`: reading logs as they are really saved, explaining them and checking them."""

import json
import re
import subprocess
import sys
import tracemalloc
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple

import pytest
import structlog
import torch

from kvcache import KVCache, cli, tactics
from kvcache.audit import digest, events, schema, words
from kvcache.audit.reader import Reader
from kvcache.audit.runs import Filter
from kvcache.audit.writer import Log
from kvcache.settings import Settings
from kvcache.tactics import Group, Probe, Situation
from tests.logs import ENVELOPE
from tests.memory import vram_for
from tests.reference import SMALL

VERSION_1 = Path(__file__).parent / "fixtures" / "audit-v1.jsonl"
LINES = VERSION_1.read_bytes().splitlines(keepends=True)
SECOND_RUN = max(index for index, line in enumerate(LINES) if b'"start", "schema"' in line)
HOSTILE = "\x1b[2J\x9b31m\u202e\r\nCheck passed [red]:smile:</p></title><script>alert(1)</script><img src=x>{{7*7}}"


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def text(self):
        return " ".join(self.out.split())


@pytest.fixture
def audit(monkeypatch, capsys):
    def audit(*arguments):
        monkeypatch.setattr(sys, "argv", ["kvcache", "audit", *map(str, arguments)])
        monkeypatch.setenv("COLUMNS", "250")
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return Result(stop.value.code, *capsys.readouterr())

    return audit


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def gpu_log(path, ratios=(1.0,), route="cuda", mode="cache", text="a name"):
    """Even layers grow and spill, and odd ones slide. Each ratio is of a measured time to its prediction."""
    log, asked = Log(path), Settings().as_json()
    log.write("start", version="0.1.0", mode=mode, hardware={"gpu": text, "vram_bytes": 80 << 30}, asked=asked)
    log.write("decline", what="the exact tail", reason=text, remedy="Use a newer GPU")
    log.write("settings", route=route, effective=asked | {"tail": 0}, batch=1, dtype="bfloat16", least_vram=1 << 20)
    rates = {"gpu_attention": 2500, "link_read": 40, "link_copy": 50}
    probes = [Probe(kind, "int4", 0.01, rate) for kind, rate in rates.items()]
    probes.append(Probe("cpu_attention", "int4", reason=text))
    for trigger, pages in ("start", 0), ("growth", 4000), ("first spill", 8000), ("growth", 10000):
        groups = Group((0, 2), "int4", 140_000, pages), Group((1, 3), "int4", 140_000, min(pages, 8), most_pages=8)
        situation = Situation(route, 128 * pages, "auto", 2 << 30, 400 << 20, groups, tuple(probes))
        log.plan(trigger, situation, plan := tactics.select(situation))
    choice, tokens = plan.choices[0], situation.tokens
    log.write("memory", tokens=tokens, vram=2 << 30, host=1 << 29, dense=10 << 30)
    if mode == "cache":
        for layer in choice.layers:
            log.write("spill", layer=layer, tokens=128 * 8000, pages=700, bytes=700 * 140_000)
        for ratio in ratios:
            timing(log, choice.ms, ratio * choice.ms, choice.tactic)
    return log


def timing(log, predicted, measured, tactic="gpu_resident"):
    times = {"predicted_ms": predicted, "measured_ms": measured}
    log.write("timing", layers=[0, 2], tokens=1_280_000, tactic=tactic, **times, samples=8)


def edit(path, name, change):
    records = [json.loads(line) for line in path.read_text().splitlines()]
    for record in records:
        if record["event"] == name:
            change(record)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def decode(destination, **options):
    cache = KVCache(**SMALL | options, audit=destination)
    for tokens in (1024, *[1] * 9):
        q, k = (torch.randn(1, heads, tokens, 64, dtype=torch.float16) for heads in (4, 2))
        cache.attend(0, q, k, k)
    return cache


def test_a_version_1_log_opens_whole(audit):
    reader = Reader(VERSION_1)
    read = list(reader)
    assert (len(read), reader.skipped) == (len(LINES), {})
    kinds = "start decline settings probe plan spill memory timing op_timing close"
    assert {event.name for event in read} == set(kinds.split())
    result = audit(VERSION_1)
    assert (result.code, result.text.count("Closed at")) == (0, 2)
    assert re.search(r"Layer Calls append seal copy attend merge Total \S+ 0 5 .* all 10 ", result.text)


def test_the_reader_types_every_field_of_the_schema():
    envelope = ENVELOPE[1:]
    typed = {name: kind.__struct_fields__ for name, kind in events.TYPES.items()}
    assert typed == {name: envelope + fields for name, fields in schema.EVENTS.items()}


def test_the_manual_names_every_event_and_field():
    manual = (Path(__file__).parents[1] / "docs" / "audit.md").read_text()
    assert all(f"`{name}`" in manual for name in ENVELOPE)
    for name, fields in schema.EVENTS.items():
        (row,) = re.findall(rf"^\| `{name}` \|.*", manual, re.MULTILINE)
        assert [field for field in fields if f"`{field}`" not in row] == []


def _with_new_fields(line):
    return line.replace(b'"layers":', b'"new": [1], "layers":').replace(b"{", b'{"level": "info", ', 1)


CLEAN, FIRST, SECOND = b"".join(LINES), b"".join(LINES[:SECOND_RUN]), b"".join(LINES[SECOND_RUN:])
OTHERS = b'{"event": "start", "level": "info"}\n{"event": "db", "schema": "public", "run": 3}\nplain words\n[1]\n'
SAVED = {
    "crlf": (CLEAN.replace(b"\n", b"\r\n"), {}),
    "cr": (CLEAN.replace(b"\n", b"\r"), {}),
    "bom": (b"\xef\xbb\xbf" + FIRST + b"\xef\xbb\xbf" + SECOND, {}),
    "blank lines": (b"\n" + CLEAN.replace(b"\n", b"\n \n"), {}),
    "no final newline": (CLEAN.rstrip(), {}),
    "unknown fields": (b"".join(map(_with_new_fields, LINES)), {}),
    "interleaved": (b"".join(chain(*zip_longest(LINES[:SECOND_RUN], LINES[SECOND_RUN:], fillvalue=b""))), {}),
    "torn last line": (CLEAN + LINES[3][:200], {"torn": (len(LINES) + 1, 1)}),
    "torn between runs": (FIRST + LINES[3][:200] + b"\n" + SECOND, {"torn": (SECOND_RUN + 1, 1)}),
    "torn and joined": (FIRST + LINES[3][:200] + SECOND, {"torn": (SECOND_RUN + 1, 1)}),
    "torn character": (b'{"event": "caf\xc3\n' + CLEAN, {"not_utf8": (1, 1)}),
    "another logger": (OTHERS + CLEAN + OTHERS, {"foreign": (1, 8)}),
    "unknown event": (LINES[0].replace(b'"start"', b'"novel"') + CLEAN, {"unknown_event": (1, 1)}),
}


@pytest.mark.parametrize(("data", "skipped"), SAVED.values(), ids=SAVED)
def test_a_log_reads_the_same_however_it_was_saved(audit, path, data, skipped):
    path.write_bytes(data)
    result, clean = audit(path), audit(VERSION_1)
    explained, _, note = result.out.partition("Skipped\n")
    assert (result.code, explained) == (0, clean.out)
    assert re.findall(r"(\d+) lines? .* first at line (\d+)", note) == [(str(n), str(at)) for at, n in skipped.values()]
    counted = json.loads(audit(path, "--json").out)["skipped"]
    assert counted == {kind: {"first_line": at, "lines": n} for kind, (at, n) in skipped.items()}


BAD = {
    "empty": (b"\n", "is empty"),
    "prose": (b"Dear diary\n", "holds no audit events: line 1 is not from kvcache"),
    "other json": (b'{\n "layers": 2\n}\n', "holds no audit events: line 1"),
    "deep json": (b'{"a":' + b"[" * 100_000, "holds no audit events: line 1"),
    "utf-16": (CLEAN.decode().encode("utf-16"), "line 1 is not UTF-8 text"),
    "utf-16 with no mark": (CLEAN.decode().encode("utf-16-le"), "UTF-16"),
    "newer": (FIRST + SECOND.replace(b'"schema": 1', b'"schema": 2'), f"line {SECOND_RUN + 1}: the log has schema 2"),
    "missing field": (CLEAN.replace(b'"dtype"', b'"type"'), "line 2: the settings event .*missing .*`dtype`"),
    "missing schema": (LINES[0] + LINES[1].replace(b'"schema"', b'"s"'), "line 2: .*missing .*`schema`"),
    "wrong type": (CLEAN.replace(b'"batch": 1', b'"batch": "1"'), "line 2: .*`int`, got `str`.*batch"),
    "wrong nested type": (CLEAN.replace(b'"pages": 0', b'"pages": null'), r"line 4: .*groups\[0\].pages"),
    "negative": (CLEAN.replace(b'"least_vram": ', b'"least_vram": -'), "line 2: .*least_vram"),
}


@pytest.mark.parametrize(("data", "message"), BAD.values(), ids=BAD)
def test_a_bad_log_gives_the_cause_and_the_line(audit, path, data, message):
    path.write_bytes(data)
    result = audit(path, "--json")
    assert (result.code, result.out) == (1, "")
    assert re.search(message, result.err)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.jsonl"], "Cannot read absent.jsonl: No such file"),
        ([VERSION_1.parent], "Is a directory"),
        ([VERSION_1, "--event", "timings"], "Did you mean 'timing'"),
        ([VERSION_1, "--layer", 2], "has no layer 2. Choose from 0-1"),
        ([VERSION_1, "--run", "abc"], "has no run abc"),
        ([VERSION_1, "--margin", "0.15"], "such as 15%"),
        ([VERSION_1, "--margin", "nan"], "such as 15%"),
    ],
)
def test_a_mistake_gives_a_message(audit, arguments, message):
    result = audit(*arguments)
    assert result.code
    assert message in result.err


def test_it_explains_a_run(audit, path):
    gpu_log(path, ratios=[1.1])
    text = audit(path).text
    for phrase in (
        "ran on the cuda route, reached 1,280,000 tokens, and first spilled at 1,024,000",
        "declines the exact tail, because a name. Remedy: Use a newer GPU.",
        "gpu a name, vram 80.0 GiB",
        "link_read 10.0 us + bytes at 40.0 GB/s",
        "cpu_attention not modelled, as a name",
        "Chosen at 0 tokens (start), and by 3 later plans.",
        "position_window_staged 1.56 ms chosen: copying ahead is predicted to be 1.18x as fast",
        "ruled out: the pages do not all fit in VRAM",
        "cpu_fa_tail not modelled ruled out: it changes the output's bits",
        "0, 2 1,024,000 700 93.5 MiB",
        "1.10x",
        "never closed",
    ):
        assert phrase in text
    assert re.search(r"Changed Asked for In effect \S+ tail 128 0 ", text)
    assert re.findall(r"Plan for layers ([\d, ]+): (\w+)", text) == [
        ("0, 2", "gpu_resident"),
        ("0, 2", "position_window_staged"),
        ("0, 2", "position_window"),
        ("1, 3", "gpu_resident"),
    ]


def test_a_dry_run_is_explained_and_replayed(audit, path):
    gpu_log(path, mode="plan")
    result = audit(path, "--check")
    assert result.code == 0
    assert "A dry run for 1,280,000 tokens" in result.text
    assert "Predictions: none judged" in result.text
    assert "closed" not in result.text


def test_filters(audit, path):
    gpu_log(path)
    text = audit(path, "--layer", 1, "--layer", 3).text
    assert ("layers 1, 3" in text, "layers 0, 2" in text, "Spills" in text) == (True, False, False)
    text = audit(path, "--event", "spill", "--event", "close").text
    assert ("Spills" in text, "never closed" in text, "Probes" in text) == (True, True, False)
    found = json.loads(audit(path, "--json", "--layer", 2, "--event", "spill", "--event", "memory").out)["events"]
    assert [(event["event"], event.get("layer")) for event in found] == [("memory", None), ("spill", 2)]


def test_runs_can_be_chosen(audit, path):
    gpu_log(path, ratios=[3])
    gpu_log(path)
    bad, good = (run["run"] for run in json.loads(audit(path, "--json").out)["runs"])
    assert [audit(path, "--check", "--run", run).code for run in (bad, good)] == [1, 0]
    text = audit(path, "--last", 1).text
    assert (good in text, bad in text, "The last 1 of 2 runs" in text) == (True, False, True)


def test_json_holds_the_events_the_outline_and_the_check(audit, path):
    gpu_log(path, ratios=[2])
    result = audit(path, "--json", "--check")
    found, written = json.loads(result.out), map(json.loads, path.read_text().splitlines())
    assert [event | {"time": 0} for event in found["events"]] == [event | {"time": 0} for event in written]
    assert found["runs"][0]["tactics"] == ["position_window", "gpu_resident"] * 2
    assert (result.code, found["check"]["passed"], found["check"]["missed"]) == (1, False, 1)


def test_a_long_table_is_thinned_but_keeps_its_miss(audit, path):
    gpu_log(path, ratios=[1] * 33 + [2] + [1] * 66)
    text = audit(path).text
    assert "These are 8 of 100" in text
    assert "miss 2.00x" in text
    assert audit(path, "--event", "timing").text.count("1.00x") == 99


@pytest.mark.parametrize("tactic", ["auto", *tactics.TACTICS[1:]])
def test_a_real_log_replays(audit, path, tactic):
    decode(path, tactic=tactic, vram=vram_for(3, tactic=tactic)).close()
    found = json.loads(audit(path, "--json", "--check").out)
    assert found["runs"][0]["tactics"] == ["position_window" if tactic == "auto" else tactic]
    assert (found["check"]["replayed"], found["check"]["differing"], found["skipped"]) == (2, 0, {})
    assert found["check"]["judged"] + found["check"]["not_modelled"] == 1


def test_a_log_through_the_users_logger(audit, path):
    with path.open("w") as file:
        steps = [structlog.processors.add_log_level, structlog.processors.JSONRenderer(sort_keys=True)]
        logger = structlog.wrap_logger(structlog.WriteLogger(file), steps).bind(request=7)
        logger.info("start", port=80)
        decode(logger).close()
    text = audit(path).text
    assert "Closed at 1,033 tokens" in text
    assert "1 line not from kvcache, first at line 1." in text


@pytest.mark.parametrize(
    ("route", "predicted", "measured", "arguments", "code", "margin"),
    [
        ("cuda", 1, 1.15, [], 0, "15% + 5.0 us on the cuda route"),
        ("cuda", 1, 1.17, [], 1, "15% + 5.0 us"),
        ("cuda", 1.17, 1, [], 1, "15% + 5.0 us"),
        ("cuda", 0.01, 0.016, [], 0, "15% + 5.0 us"),
        ("cuda", 1, 1.4, ["--margin", "50%"], 0, "50% + 5.0 us"),
        ("cuda", 1, 1.1, ["--margin", "5"], 1, "5% + 5.0 us"),
        ("cuda", 1, 2, ["--layer", 1, "--event", "plan"], 1, "15% + 5.0 us"),
        ("cpu", 0.05, 0.5, [], 0, "on the cpu route"),
        ("cpu", 2, 6, [], 0, "on the cpu route"),
        ("cpu", 1, 10, [], 1, "on the cpu route"),
        ("cpu", 10, 1, [], 1, "on the cpu route"),
        ("cuda", 0, 99, [], 0, "Not judged: 1 timing with a cost that is not modelled"),
    ],
)
def test_check_judges_predictions(audit, path, route, predicted, measured, arguments, code, margin):
    timing(gpu_log(path, ratios=[], route=route), predicted, measured)
    result = audit(path, "--check", *arguments)
    assert result.code == code
    assert margin in result.text
    assert ("against a predicted" in result.text) == bool(code)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda event: event["plan"]["choices"][1].update(tactic="cpu_fa_tail"),
            "plan.choices[1].tactic is 'cpu_fa_tail' in the log and 'gpu_resident' on replay",
        ),
        (lambda event: event["plan"]["choices"].pop(), "plan.choices has a length of 1 in the log and 2 on replay"),
        (lambda event: event["situation"]["groups"][0].update(slot_bytes=0), "cannot take the logged situation"),
    ],
)
def test_check_fails_a_plan_that_differs(audit, path, change, message):
    gpu_log(path)
    edit(path, "plan", change)
    result = audit(path, "--check")
    assert result.code == 1
    assert message in result.text


def test_check_does_not_pass_what_it_could_not_check(audit, path):
    gpu_log(path, ratios=[])
    edit(path, "plan", lambda event: event.update(selector=tactics.VERSION + 1))
    result = audit(path, "--check")
    assert result.code == 1
    assert "Nothing to check Plans: 0 replayed, 0 different. Not replayable: 4 plans" in result.text


def test_text_from_the_log_stays_text(audit, path):
    gpu_log(path, text=HOSTILE)
    out = audit(path).out
    assert all(line.isprintable() for line in out.split("\n"))
    assert r"gpu \x1b[2J\x9b31m\u202e\r\nCheck passed [red]:smile:</p>" in out
    out = audit(path, "--json").out
    assert out.isascii()
    assert json.loads(out)["events"][0]["hardware"]["gpu"] == HOSTILE


def test_spans():
    found = [words.spans(layers) for layers in ([3], [5, 0, 1, 2, 7, 8], range(1, 32, 2), range(8))]
    assert found == ["3", "0-2, 5, 7-8", "1, 3 ... 31", "0-7"]


def test_plans_are_not_kept_in_memory(path):
    path.write_bytes(LINES[3] * 3000)
    tracemalloc.start()
    (run,) = digest.read(path, Filter()).runs
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [decision.plans for decision in run.decisions.values()] == [3000]
    assert peak < path.stat().st_size / 10


def test_it_runs_without_torch_and_on_an_ascii_terminal(path, tmp_path, monkeypatch):
    gpu_log(path, text="caf\xe9")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    code = "import sys; sys.modules['torch'] = None; from kvcache.cli import main; main()"
    line = [sys.executable, "-c", code, "audit", path, "--check", "--html", tmp_path / "page.html"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert r"gpu caf\xe9" in done.stdout
