import json
import os
from collections import Counter

import pytest
import structlog
import torch

from kvcache import CapacityError, KVCache, KVCacheWarning, SettingsError
from kvcache.audit import schema
from kvcache.clock import Interval
from kvcache.stopwatch import OPERATIONS
from tests.logs import ENVELOPE, Events
from tests.memory import vram_for
from tests.reference import SMALL, tokens

TWO = SMALL | {"layers": 2, "device": "cpu"}


def decode(cache, prompt=700, steps=100):
    step = tokens(cache, 1)
    for new in (tokens(cache, prompt), *[step] * steps) if prompt else [step] * steps:
        outs = [cache.attend(layer, *new) for layer in range(len(cache.specs))]
    return outs[-1]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_run_in_json_lines(tmp_path):
    budget = vram_for(4, **TWO)
    with KVCache(**TWO, vram=budget, audit=tmp_path / "run.jsonl") as cache:
        decode(cache)
        memory = cache.memory()
    events = lines(tmp_path / "run.jsonl")
    assert all(tuple(event) == (*ENVELOPE, *schema.EVENTS[event["event"]]) for event in events)
    assert len({(event["run"], event["schema"]) for event in events}) == 1
    bodies = [{name: value for name, value in event.items() if name not in ENVELOPE[1:]} for event in events]
    assert [body["event"] for body in bodies[:4]] == ["start", "settings", "probe", "plan"]
    assert bodies[0]["asked"]["vram"] == bodies[1]["effective"]["vram"] == budget
    assert [body for body in bodies if body["event"] == "spill"] == [
        {"event": "spill", "layer": layer, "tokens": 769, "pages": 1, "bytes": 18176} for layer in range(2)
    ]
    assert bodies[-2:] == [{"event": "memory", "tokens": 800, **memory._asdict()}, {"event": "close", "tokens": 800}]
    timings = [body for body in bodies if body["event"] == "timing"]
    assert [(body["tokens"], body["layers"], body["samples"]) for body in timings] == [
        (length, [0, 1], 8) for length in (704, 716, 764)
    ]
    assert all(body["predicted_ms"] > 0 < body["measured_ms"] for body in timings)
    assert not structlog.is_configured()


def test_the_log_depends_on_no_tensor_value_and_changes_no_output():
    def run(seed, logged):
        torch.manual_seed(seed)
        log = Events()
        out = decode(KVCache(**TWO, vram_cells=256, audit=log.logger if logged else None))
        varying = ("run", "time", "measured_ms")
        return out, [{name: value for name, value in event.items() if name not in varying} for event in log.all]

    assert run(0, True)[1] == run(1, True)[1] != []
    assert torch.equal(run(0, True)[0], run(0, False)[0])


@pytest.mark.parametrize("options", [{"vram_cells": 256}, {"window": 400}, {"window": 400, "vram_cells": 384}])
def test_steady_decoding_writes_few_events(options):
    log = Events()
    cache = KVCache(**SMALL, **options, device="cpu", audit=log.logger)
    decode(cache, prompt=8000, steps=500)
    before = len(log.all)
    decode(cache, prompt=0, steps=3000)
    assert max(Counter(event["event"] for event in log.all[before:]).values()) <= 4


def test_speculation_writes_few_events():
    log = Events()
    cache = KVCache(**SMALL, device="cpu", vram_cells=128, audit=log.logger)
    decode(cache, prompt=510, steps=0)
    drafts = tokens(cache, 4)
    for _ in range(200):
        cache.attend(0, *drafts)
        cache.truncate(510)
    assert len(log.all) < 12


def test_a_sample_is_not_read_until_the_device_has_finished_it(monkeypatch):
    log = Events()
    cache = KVCache(**TWO, audit=log.logger)
    with monkeypatch.context() as busy:
        busy.setattr(Interval, "ready", lambda self: False)
        busy.setattr(Interval, "ms", lambda self: pytest.fail("it waited"))
        decode(cache, steps=12)
    assert not log.named("timing")
    decode(cache, prompt=0, steps=1)
    assert len(log.named("timing")) == 1


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_does_not_stop_decoding():
    """Failure case 34 too."""
    with pytest.warns(KVCacheWarning, match="missing events .*No space left") as told:  # noqa: PT031
        cache = KVCache(**TWO, vram_cells=128, audit="/dev/full")
        decode(cache)
    assert (len(told), cache.length) == (1, 800)


def test_a_second_run_starts_on_a_line_of_its_own_after_a_torn_one(tmp_path):
    path = tmp_path / "run.jsonl"
    path.write_text('{"event": "mem')
    KVCache(**TWO, audit=str(path)).close()
    torn, first, *_ = path.read_text().splitlines()
    assert (torn, json.loads(first)["event"]) == ('{"event": "mem', "start")


def test_a_log_that_cannot_be_opened_fails_at_the_start(tmp_path):
    for path in (tmp_path, tmp_path / "missing" / "run.jsonl"):
        with pytest.raises(SettingsError, match="audit log cannot be written"):
            KVCache(**TWO, audit=path)


def test_a_file_that_is_no_log_is_left_alone(tmp_path):
    (path := tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(SettingsError, match="is not a log"):
        KVCache(**TWO, audit=path)
    assert path.read_text() == '{"model_type": "llama"}'


def test_a_log_of_any_name_takes_more_runs(tmp_path):
    for _ in range(2):
        KVCache(**TWO, audit=tmp_path / "run.txt").close()
    assert len({event["run"] for event in lines(tmp_path / "run.txt")}) == 2


def test_op_timing_breaks_each_layer_down(monkeypatch):
    monkeypatch.setenv("KVCACHE_OP_TIMING", "1")
    log = Events()
    with KVCache(**TWO, vram_cells=256, audit=log.logger) as cache:
        decode(cache, steps=0)
        decode(cache, prompt=100, steps=3)
    last = log.named("op_timing")[-2:]
    assert [(event["layer"], event["calls"], tuple(event["ms"])) for event in last] == [
        (n, 5, OPERATIONS) for n in range(2)
    ]
    assert all(time > 0 for event in last for time in event["ms"].values())


def test_op_timing_with_no_log_goes_to_standard_error(monkeypatch, capsys):
    monkeypatch.setenv("KVCACHE_OP_TIMING", "1")
    KVCache(**TWO).close()
    assert '{"event": "op_timing"' in capsys.readouterr().err


def test_a_failing_logger_does_not_stop_decoding_where_warnings_are_errors(capsys):
    cache = KVCache(**TWO, audit=structlog.wrap_logger(None, [lambda *event: 1 / 0]))
    decode(cache)
    assert (cache.length, capsys.readouterr().err.count("missing events (division by zero)")) == (800, 1)


def test_a_cache_that_is_dropped_ends_its_log():
    log = Events()
    decode(KVCache(**TWO, audit=log.logger), steps=7)
    assert [event["event"] for event in log.all[-3:]] == ["timing", "memory", "close"]


def test_a_full_cache_is_logged_once():
    log = Events()
    cache = KVCache(**TWO, vram_cells=0, host=0, audit=log.logger)
    for _ in range(3):
        with pytest.raises(CapacityError):
            decode(cache)
    (decline,) = log.named("decline")
    assert (decline["reason"][:17], decline["remedy"][:22]) == ("the cache is full", "Raise `vram` or `host`")
