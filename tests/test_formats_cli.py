"""`kvcache formats` and `kvcache warm`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kvcache import KVCache, cli, probes
from kvcache.formats import FORMATS
from tests.harness import HarnessDriver
from tests.models import tiny
from tests.reference import tokens

SHAPE = {"layers": 1, "q_heads": 8, "kv_heads": 2, "head_dim": 64}
SIZES = "--q-heads", "8", "--kv-heads", "2", "--head-dim", "64"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["kvcache", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run


def python(code, *arguments, **environment):
    line, root = [sys.executable, "-c", code, *arguments], Path(__file__).parents[1]
    return subprocess.run(
        line, cwd=root, env=os.environ | environment, capture_output=True, text=True, check=True
    ).stdout


@pytest.mark.parametrize("head_dim", [80, 128])
def test_bits_are_what_a_real_cache_grows_by(run, head_dim):
    listed = {each["name"]: each for each in json.loads(run("formats", "--json", "--head-dim", head_dim)[1])["formats"]}
    assert listed.keys() == FORMATS.keys()
    for k, v in (("int4", "int4"), ("q8_0", "q4_0"), ("f16", "int3")):
        empty, full = (
            KVCache(**SHAPE | {"head_dim": head_dim}, device="cpu", k=k, v=v, max_tokens=128 * (pages + 1) + 1).memory()
            for pages in (0, 8)
        )
        bits = 8 * (full.vram - empty.vram) / (8 * 128 * 2 * 2 * head_dim)
        assert bits == pytest.approx((listed[k]["k_bits"] + listed[v]["v_bits"]) / 2)
    assert all(("cpu" in each["routes"]) == probes.cpu_attention_capable(name, name) for name, each in listed.items())


def test_the_list_needs_no_torch():
    out = python("import sys; sys.modules['torch'] = None; from kvcache.cli import main; main()", "formats")
    assert re.search(r"\nint4 +4.41 +4.16 +4.28 +cuda, cpu, generic\n", out)
    assert re.search(r"\nq6_0 .* cuda, generic\n", out)


@pytest.mark.parametrize("device", ["harness"], indirect=True)
@pytest.mark.usefixtures("h100_probes")
def test_warm_compiles_every_gpu_variant_that_a_run_needs(run, device, monkeypatch, tmp_path):
    """CuPy keeps a kernel on disk by its text."""
    texts = set()
    monkeypatch.setattr(HarnessDriver, "compile", lambda _, text: texts.add(text) or (lambda *_: None))
    tiny(head_dim=64, num_attention_heads=8).config.save_pretrained(tmp_path)
    code, out, _ = run(
        "warm", tmp_path, "--device", device, "--dtype", "float16", "-ctk", "q8_0,int4", "--also", "q4_0"
    )
    assert (code, out.count("is ready on the cuda route, in float16")) == (0, 2)
    warmed = texts.copy()
    texts.clear()
    for formats in ({"k": "q8_0"}, {"k": "int4"}, {"k": "q4_0", "v": "q4_0"}):
        cache = KVCache(**SHAPE, batch=3, dtype=torch.float16, device=device, **formats)
        for count in range(1, 18):
            cache.attend(0, *tokens(cache, count))
    assert texts == warmed
    assert len(texts) > 3


LATER = f"""
import sys, torch, kvcache
from tests.reference import tokens
cache = kvcache.KVCache(**{SHAPE}, device="cpu", k="int4", v="int3")
for count in (300, *range(1, 17)):
    cache.attend(0, *tokens(cache, count))
print(cache.route, "numba" in sys.modules)
"""


def test_after_warm_a_later_process_compiles_nothing(tmp_path):
    line = "warm", *SIZES, "--device", "cpu", "--dtype", "bfloat16", "--k", "int4", "--v", "int3"
    assert "int4/int3 is ready" in python("from kvcache.cli import main; main()", *line, XDG_CACHE_HOME=str(tmp_path))
    assert python(LATER, XDG_CACHE_HOME=str(tmp_path)) == "cpu False\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "Give either MODEL"),
        (("config.json", *SIZES), "Give either MODEL"),
        (SIZES[:4], "lacks head_dim"),
        ((*SIZES, "--k", "int4,int3"), "2 entries for 1 layers"),
        ((*SIZES, "--device", "cpu", "--k", "q6_0"), "q6_0 on the CPU"),
        ((*SIZES, "--device", "cpu", "--k", "q6_0", "--allow-generic"), "nothing to compile"),
        ((*SIZES, "--device", "cuda:99"), "cannot be used"),
    ],
)
def test_warm_names_mistakes(run, arguments, cause):
    code, out, err = run("warm", *arguments)
    assert (code, out, cause in err) == (1, "", True)
