"""`kvcache quality`, and the measure behind it."""

import json
import re
import sys
from dataclasses import make_dataclass
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

import kvcache
from kvcache import KVCache, UnsupportedError, cli, quality
from kvcache.hf import loading
from kvcache.hf.reading import ModelReader
from kvcache.quality import plot, scores, steps
from kvcache.settings import Settings
from tests import reference
from tests.memory import PeakMeter
from tests.models import EXACT, VOCABULARY, tiny, tokens

RULES = [{}, {"tail": 0}, {"tail": 37, "sinks": 0}, {"tail": 200}, {"window": 300}, {"tail": 5, "window": 100}]


@pytest.mark.parametrize("rule", [*RULES, {"sliding_window": 280}], ids=str)
def test_steps_read_what_decoding_reads(rule):
    """And a step that runs one token past a page's sealing does not."""
    shape = reference.SMALL | {"dtype": torch.float32, "device": "cpu", "k": "int2", "v": "int2"}
    new = reference.tokens(cache := KVCache(**shape, **rule), 700)

    def outputs(calls):
        cache.reset()
        return torch.cat([cache.attend(0, *(x[:, :, call] for x in new)) for call in calls], 2)

    decoded = outputs(slice(at, at + 1) for at in range(700))
    calls = list(steps.steps(700, [cache.settings]))
    assert len(calls) <= 7
    assert reference.error(outputs(calls), decoded) < 2e-3
    late = [slice(call.start + bool(call.start), call.stop + 1) for call in calls]
    assert reference.error(outputs(late), decoded) > 0.02


def test_steps_serve_several_tails_at_once():
    settings = [Settings.parse(**rule) for rule in RULES]
    calls = list(steps.steps(1000, settings))
    assert [at for call in calls for at in range(call.start, call.stop)] == list(range(1000))
    for rule in RULES:
        (spec,) = KVCache(**reference.SMALL, device="cpu", **rule).specs
        assert all(spec.body_pages(call.start) == spec.body_pages(call.stop - 1) for call in calls)


def test_a_setting_that_steps_do_not_know_goes_token_by_token():
    later = make_dataclass("Later", [("novel", float, 0)], bases=(Settings,), frozen=True)
    assert [steps.longest_call(each) for each in (later(k="int2", tail=0), later(novel=0.5))] == [128, 1]


@torch.no_grad()
def test_a_reader_splits_a_step_into_calls():
    model, ids, calls = tiny(), tokens(7)[0], []
    whole = ModelReader(model)(ids, 4)
    model.register_forward_pre_hook(lambda _, __, given: calls.append(given["input_ids"].numel()), with_kwargs=True)
    torch.testing.assert_close(ModelReader(model, longest=3)(ids, 4), whole, atol=1e-4, rtol=1e-4)
    assert calls == [3, 3, 1]


@pytest.mark.parametrize("more", [{}, {"refine": 0.02}], ids=str)
@torch.no_grad()
def test_the_figures_are_those_of_decoding_token_by_token(more):
    model, ids, settings = tiny(), tokens(331), {"k": "int3", "v": "int3", "tail": 20} | more
    report = quality.measure(model, ids[0].tolist(), {"coarse": settings, "plain": EXACT | {"tail": 0}})

    cache = kvcache.attach(model, **settings)
    decoded = torch.cat([model(ids[:, at : at + 1], past_key_values=cache).logits[0] for at in range(330)])
    exact, own = (torch.distributions.Categorical(logits=x[164:330].double()) for x in (model(ids).logits[0], decoded))
    kl, targets = torch.distributions.kl_divergence(exact, own), ids[0, 165:]
    expected = (
        kl.mean(),
        kl.quantile(0.99),
        (exact.mode == own.mode).double().mean(),
        (-own.log_prob(targets).mean()).exp(),
    )

    coarse, plain = report.rows
    assert coarse.scores == pytest.approx([float(figure) for figure in expected], rel=0.01)
    assert (report.scored, coarse.vram_bytes, coarse.host_bytes) == (166, *cache.memory()[:2])
    assert report.exact_perplexity == pytest.approx(float((-exact.log_prob(targets).mean()).exp()), rel=1e-4)
    assert plain.scores.mean_kl < 1e-5 < 1e-3 < coarse.scores.mean_kl


def test_logits_take_no_more_memory_for_a_longer_text():
    def peak(length):
        readers = dict.fromkeys("abc", lambda ids, keep: torch.rand(keep, 4000))
        with PeakMeter("cpu") as meter:
            scores.compare(readers, torch.zeros(length, dtype=torch.long), steps.steps(length - 1, [Settings()]))
        return meter.peak

    assert peak(4096) < 1.05 * peak(1024) < 7 * 128 * 4000 * 4


def test_logits_that_overflow_are_refused():
    readers = {"the exact model": lambda ids, keep: torch.full((keep, 9), torch.inf)}
    with pytest.raises(UnsupportedError, match="the exact model are not finite"):
        scores.compare(readers, torch.zeros(9, dtype=torch.long), [slice(0, 8)])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model whose tokenizer has one token a character."""
    path = tmp_path_factory.mktemp("model")
    characters = Tokenizer(BPE({chr(32 + index): index for index in range(VOCABULARY - 1)}, []))
    PreTrainedTokenizerFast(tokenizer_object=characters).save_pretrained(path)
    torch.manual_seed(0)
    tiny(max_position_embeddings=640, head_dim=32).save_pretrained(path)
    return path


@pytest.fixture
def run(folder, tmp_path, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["kvcache", "quality", str(folder), "--device", "cpu", *arguments])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    Path("text").write_text("".join(chr(33 + n) for n in torch.randint(90, (700,)).tolist()))
    return run


def test_by_default_common_formats_are_measured_up_to_the_trained_length(run):
    code, out, err = run("--text", "text", "-ctk", "int2", "-ctv", "int2")
    assert (code, "Warning" in err) == (0, False)
    assert "float32: 640 tokens, of which the last 320 are scored" in out
    kl = {cells[0]: float(cells[6]) for cells in map(str.split, out.splitlines()[4:9])}
    assert sorted(kl, key=kl.get) == ["f16", "q8_0", "q4_0", "int3", "int2"]


def test_json_and_a_plot_of_several_settings(run, monkeypatch):
    figures, draw = [], plot.draw
    monkeypatch.setattr(plot, "draw", lambda report: figures.append(draw(report)) or figures[0])
    also = "Q8_0/int4", "tail=0 batch-invariant=False", "int4,int3/int4 vram_cells=128", "int4"
    code, out, _ = run(
        *("--text", "text", "--k", "int4", "--v", "int4", "--context", "600", "--json", "--plot", "kl.svg"),
        *(word for each in also for word in ("--also", each)),
    )
    answer = json.loads(out)
    rows = {row["label"]: row for row in answer["rows"]}
    assert (code, answer["tokens"]) == (0, 600)
    assert list(rows) == ["int4", "q8_0/int4", "int4 tail=0", "int4,int3/int4 vram_cells=128"]
    assert [row["bits"] for row in rows.values()] == [4.75, 6.75, 4.75, 4.5]
    assert rows["q8_0/int4"]["mean_kl"] < rows["int4"]["mean_kl"] < rows["int4 tail=0"]["mean_kl"]
    assert [row["host_bytes"] > 0 for row in rows.values()] == [False, False, False, True]
    points = [tuple(line.get_xydata()[0]) for line in figures[0].axes[0].lines if "int4" in line.get_label()]
    assert points == [(row["vram_bytes"] / 2**20, row["mean_kl"]) for row in rows.values()]
    assert "<svg" in Path("kl.svg").read_text()
    manual = (Path(__file__).parents[1] / "docs" / "quality.md").read_text()
    assert [field for field in (*answer, *rows["int4"]) if f"`{field}`" not in manual] == []


@pytest.mark.parametrize(
    ("content", "arguments", "cause"),
    [
        (None, ["--text", "absent"], "Cannot read absent"),
        (None, ["--text", "."], "Cannot read ."),
        (b" \n", [], "is empty"),
        ("text".encode("utf-16"), [], "not UTF-8"),
        (b"x" * 513, [], "513 tokens are too few.*It takes 514"),
        (None, ["--also", "tail=300"], "640 tokens are too few.*It takes 858"),
        (None, ["--also", "innt4"], "Did you mean 'int4'"),
        (None, ["--also", "int4 q8_0"], "name=value"),
        (None, ["--also", "tial=0"], "Did you mean 'tail'"),
        (None, ["--also", "audit=text"], "but `audit`"),
        (None, ["--context", "much"], "context must be"),
        (None, ["--audit", "text"], "would spoil"),
        (None, ["--plot", "text"], "would spoil"),
        (None, ["--plot", "kl.doc"], "End its name in .png"),
        (None, ["--plot", "absent/kl.png"], "absent is not a folder"),
    ],
)
def test_mistakes_are_named_before_the_weights_load(run, monkeypatch, content, arguments, cause):
    monkeypatch.delattr(loading.Checkpoint, "load")
    if content:
        Path("text").write_bytes(content)
    code, out, err = run("--text", "text", *arguments)
    assert (code, out) == (1, "")
    assert re.search(cause, err)
