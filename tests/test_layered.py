"""`k` and `v` with a format for each layer."""

import json
import sys

import pytest
import torch

import kvcache
from kvcache import KVCache, SettingsError, UnsupportedError, cli, layered, probes
from kvcache.tactics import Probe
from tests.models import assert_same, tiny, tokens
from tests.reference import SMALL
from tests.reference import tokens as random_qkv

THREE = SMALL | {"layers": 3, "device": "cpu"}
K, V = ["q8_0", "int4", "int4"], ["f16", "q4_0", "int4"]


@pytest.mark.parametrize("given", [K, tuple(K), "q8_0,int4,int4", " Q8_0 , INT4 x 2"])
def test_spellings(given):
    assert KVCache(**THREE, k=given).settings.k == ("q8_0", "int4", "int4")
    assert layered.spell(layered.parse(given)) == "q8_0,int4x2"


@pytest.mark.parametrize("spill", [{}, {"vram_cells": 128}, {"vram_cells": 128, "tactic": "position_window_staged"}])
def test_each_layer_gives_the_bits_of_a_cache_in_its_own_formats(spill):
    mixed = KVCache(**THREE, k=K, v=V, **spill)
    alone = [KVCache(**SMALL, device="cpu", k=k, v=v) for k, v in zip(K, V, strict=True)]
    for count in (639, 1, 1, 40):
        for layer, single in enumerate(alone):
            new = random_qkv(mixed, count, layer)
            assert torch.equal(mixed.attend(layer, *new), single.attend(0, *new))
    assert bool(mixed.memory().host) == bool(spill)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (K[:2], "k has 2 entries for 3 layers"),
        (["int4"], "k has 1 entries for 3 layers"),
        ([], "k has 0 entries"),
        ("int4x4", "k has 4 entries"),
        ("int4,innt4,int4", "Did you mean 'int4'"),
        ("int4,int4,", "Unknown format ''"),
        ([4, 4, 4], "Unknown format '4'"),
    ],
)
def test_mistakes_are_named(given, cause):
    with pytest.raises(SettingsError, match=cause):
        KVCache(**THREE, k=given)


def test_one_layer_s_format_is_enough_for_a_refusal():
    with pytest.raises(UnsupportedError, match="q6_0 on the CPU"):
        KVCache(**THREE, v="int4x2,q6_0")
    assert not probes.cpu_attention_capable("int4", ["int4", "q6_0"])
    assert probes.cpu_attention_capable(K, V)


def test_the_probe_gives_the_mean_over_layers(monkeypatch):
    times = {"q8_0": 4.0, "int4": 1.0, "q6_0": 0.0}
    monkeypatch.setattr("kvcache.probes.running.run", lambda kind, of: Probe(kind, of.name, times[of.name[:4]]))
    shape = {"device": "cpu", "q_heads": 4, "kv_heads": 2, "head_dim": 64, "tokens": 1000}
    assert probes.attention_ms(k=K, **shape) == 2.0
    assert probes.attention_ms(k=["int4", "q6_0"], **shape) == 0.0


def test_attach_gives_each_layer_its_own():
    model, ids = tiny(), tokens(301)

    def layer_outputs(**formats):
        cache = kvcache.attach(model, **formats)
        model(ids[:, :300], past_key_values=cache)
        return model(ids[:, 300:], past_key_values=cache, output_hidden_states=True).hidden_states[1:]

    exact, mixed = layer_outputs(k="f32", v="f32"), layer_outputs(k="f32,int2", v="f32")
    assert_same(mixed[0], exact[0])
    assert (mixed[1] - exact[1]).abs().max() > 0.02


@pytest.mark.usefixtures("h100_probes")
def test_the_plan_and_its_log_name_them(tmp_path, monkeypatch, capsys):
    log, shape = tmp_path / "run.jsonl", {"layers": 3, "q_heads": 4, "kv_heads": 2, "head_dim": 64}
    report = kvcache.plan(shape, 4096, device="cpu", k=K, v="int4", audit=log)
    assert "K q8_0,int4x2, V int4" in str(report)
    assert json.loads(json.dumps(report.as_json()))["settings"]["k"] == K
    monkeypatch.setattr(sys, "argv", ["kvcache", "audit", str(log), "--check"])
    with pytest.raises(SystemExit, match="0"):
        cli.main()
    assert "k=q8_0,int4x2" in capsys.readouterr().out
