"""`kvcache generate`, on a tiny model with a tokenizer of one token a character."""

import dataclasses
import io
import os
import re
import shutil
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
from rich.console import Console
from transformers import AutoTokenizer

from kvcache import cli, hf
from kvcache.cli import terminal, text
from kvcache.hf import streaming
from kvcache.settings import Settings
from tests.models import generate, tiny
from tests.passes import characters


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return tiny(max_position_embeddings=3000)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    characters(chat_template="User: {{ messages[0].content }}\nBot:").save_pretrained(path)
    model.save_pretrained(path)
    return path


@pytest.fixture
def run(folder, monkeypatch, capsys):
    def run(*arguments, model=folder):
        line = ["kvcache", "generate", model, "--device", "cpu", "--max-new-tokens", 8, *arguments]
        monkeypatch.setattr(sys, "argv", list(map(str, line)))
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return Result(stop.value.code, *capsys.readouterr())

    return run


@pytest.mark.parametrize(("flags", "prompt"), [([], "User: Hello\nBot:"), (["--raw"], "Hello")])
def test_stdout_is_the_text_and_stderr_the_report(run, model, folder, flags, prompt):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([tokenizer.encode(prompt)])
    code, out, err = run("--prompt", "Hello", *flags)
    assert (code, out) == (0, tokenizer.decode(generate(model, ids, new=8)[0][0, -8:]) + "\n")
    report = (
        rf"\nprefill .* tokens/s \({len(prompt)} in .*\ndecode .* tokens/s \(7 in .*\n"
        r"cache .*B vram \+ 0 B host\n16-bit .*\nroute +cpu \(K nl4, V int4, tail of 128 in float32\)\n"
    )
    assert re.fullmatch(report, err)


def test_a_long_prompt_shows_progress_and_says_that_it_is_past_the_trained_length(run):
    code, _, err = run("--prompt", "abc" * 1100, "--raw", "--max-new-tokens", 1, "--dtype", "float16")
    assert code == 0
    assert "Warning: The prompt has 3,300 tokens, past the 3,000" in err
    assert "Prefill: 2,048 of 3,300 tokens" in err
    assert "no steps to time" in err
    assert "x smaller" in err


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-ctk q8_0 -ctv q4_0 --kv-tail-tokens 64", Settings(k="q8_0", v="q4_0", tail=64)),
        ("--window 1k --max-tokens 2,000", Settings(window=1024, max_tokens=2000)),
        ("--cache-type-k f16 --cache-type-v int8", Settings(k="f16", v="int8")),
        (
            "--k int5 --v int3 --tail 0 --sinks 1 --rollback 2 --window 300 --vram 1GiB --host 2MB --max-tokens 99",
            Settings("int5", "int3", 0, 1, 2, 300, vram=1 << 30, host=2_000_000, max_tokens=99),
        ),
    ],
)
def test_flags_reach_the_cache(run, monkeypatch, flags, expected):
    caches = []
    monkeypatch.setattr(streaming, "warm_up", lambda model, cache: caches.append(cache))
    assert run("--prompt", "Hi", "--dtype", "bfloat16", *flags.split()).code == 0
    assert (caches[0].kv.settings, caches[0].kv.dtype) == (expected, torch.bfloat16)


def test_help_has_every_setting():
    command = [sys.executable, "-m", "kvcache", "generate", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"COLUMNS": "200"}, check=True)
    for field in dataclasses.fields(Settings):
        assert re.search(rf"--{field.name.replace('_', '-')}\b", done.stdout)


@pytest.mark.parametrize("saved", [b"a\n\xc3\xa9", b"a\n\xc3\xa9\n ", b"\xef\xbb\xbfa\r\n\xc3\xa9\r\n", b"a\r\xc3\xa9"])
def test_a_prompt_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    (path := tmp_path / "prompt.txt").write_bytes(saved)
    assert text.prompt(None, path) == "a\né"


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        *(("café".encode(encoding), "save it as UTF-8") for encoding in ("utf-16", "cp1252")),
        ("cafe".encode("utf-16-le"), "UTF-16"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf\r\n", "is empty"),
    ],
)
def test_an_unreadable_prompt_file_is_explained(run, tmp_path, saved, cause):
    (path := tmp_path / "prompt.txt").write_bytes(saved)
    code, out, err = run("--prompt-file", path)
    assert (code, out) == (1, "")
    assert str(path) in err
    assert cause in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "either --prompt"),
        (["--prompt", "a", "--prompt-file", "b"], "either --prompt"),
        (["--prompt", " "], "is empty"),
        (["--prompt", "caf\udce9"], "not UTF-8"),
        (["--prompt", "é", "--raw"], "no tokens"),
        (["--prompt-file", "[red]:smile:\x1b[2J"], r"[red]:smile:\x1b[2J: No such file"),
        (["--prompt-file", "."], "Is a directory"),
        (["--prompt", "a", "-ctk", "q40"], "Did you mean 'q4_0'"),
        (["--prompt", "a", "--tail", "-1"], "tail must be a whole number"),
        (["--prompt", "a", "--tail", 10**30], "tail must be at most"),
        (["--prompt", "a", "--sinks", 10**30], "sinks must be at most"),
        (["--prompt", "a", "--tail", "many"], "--tail"),
        (["--prompt", "a", "--vram", "lots"], "such as '6GiB'"),
        (["--prompt", "a", "--vram", "1KiB"], "too small"),
        (["--prompt", "a", "--max-tokens", "1000000", "--vram", "8MiB", "--host", "1MiB"], "host"),
        (["--prompt", "a", "--device", "gpu"], "Device 'gpu' cannot be used"),
        (["--prompt", "a", "--dtype", "int4"], "--dtype"),
        (["--prompt", "a", "--max-new-tokens", "0"], "--max-new-tokens"),
    ],
)
def test_a_mistake_is_explained(run, arguments, cause):
    code, out, err = run(*arguments)
    assert code in (1, 2)
    assert not out
    assert cause in err


@pytest.mark.parametrize(
    ("file", "edit", "cause"),
    [
        ("config.json", None, "not a folder with a config.json"),
        ("config.json", lambda data: data[:50], "Cannot load the model"),
        ("config.json", lambda data: b"\xef\xbb\xbf" + data, "UTF-8 BOM"),
        ("config.json", lambda data: data.replace(b'size": 96', b'size": "96"'), "expected int"),
        ("config.json", lambda data: data.replace(b'"llama"', b'"cohere2"'), "'cohere2' are not supported"),
        ("config.json", lambda data: data.replace(b'layers": 2', b'layers": 3'), "lacks 9 weights"),
        ("model.safetensors", lambda data: data[:1000], "Cannot load the weights"),
        ("chat_template.jinja", None, "Add --raw"),
    ],
)
def test_a_broken_model_is_explained(run, folder, tmp_path, file, edit, cause):
    path = shutil.copytree(folder, tmp_path / "model") / file
    if edit:
        path.write_bytes(edit(path.read_bytes()))
    else:
        path.unlink()
    code, _, err = run("--prompt", "a", model=path.parent)
    assert code == 1
    assert cause in err


def test_an_unknown_model_is_explained(run, tmp_path):
    code, _, err = run("--prompt", "a", model=tmp_path / "absent")
    assert code == 1
    assert "absent is not a folder" in err
    assert "hub name" in err


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [(KeyboardInterrupt, 130, ""), (torch.OutOfMemoryError, 1, "Error: The device has no memory left")],
)
def test_a_run_that_is_cut_short_ends_cleanly(run, monkeypatch, error, code, message):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(hf, "attach", fail)
    result = run("--prompt", "a")
    assert result.code == code
    assert result.err.startswith(message)


def test_a_closed_stdout_is_explained(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", None)
        code, _, err = run("--prompt", "a")
    assert code == 1
    assert "Standard output is closed" in err


def test_a_closed_pipe_ends_quietly(folder):
    command = [sys.executable, "-m", "kvcache", "generate", folder, "--prompt", "a", "--device", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_text_is_never_markup_or_control(monkeypatch):
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    terminal.write("[bold]é\x1b]0;title\x07\x9b\r\n\tx")
    assert out.buffer.getvalue() == b"[bold]?\\x1b]0;title\\x07\\x9b\n\tx"


def test_a_terminal_gets_a_bar_that_is_gone_before_the_text(monkeypatch):
    console = Console(file=io.StringIO(), force_terminal=True, force_interactive=True, _environ={})
    monkeypatch.setattr(terminal, "console", console)
    with terminal.progress("Prefill", 2000) as advance:
        advance(1024)
        advance(2000)
        drawn = console.file.getvalue()
    assert "1,024 of 2,000 tokens" in drawn
    assert drawn.endswith("\x1b[2K")
    assert console.file.getvalue() == drawn
