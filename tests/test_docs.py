"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest
import typer

from kvcache.bench import catalogue
from kvcache.cli.app import app
from kvcache.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {page.name: code for page in PAGES if (code := re.findall(r"```python\n(.*?)```", page.read_text(), re.S))}
LLAMA_CPP = (ROOT / "docs" / "llama-cpp.md").read_text()
FLAGS = {
    name: {flag for parameter in command.params for flag in parameter.opts}
    for name, command in typer.main.get_command(app).commands.items()
}


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text))


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(EXAMPLES[page]), {})


def test_the_command_for_llama_cpp_users_runs(capsys):
    (line,) = re.findall(r"^kvcache (generate .*)", LLAMA_CPP, re.M)
    app(shlex.split(line), standalone_mode=False)
    assert "(K q8_0, V q4_0" in capsys.readouterr().err


def test_the_flags_for_llama_cpp_users_exist():
    tables = re.findall(r"\| `kvcache (\w+)` \| Difference \|\n((?:\|.*\n)+)", LLAMA_CPP)
    named = {(name, flag) for name, rows in tables for row in rows.splitlines() for flag in flags_in(row.split("|")[2])}
    assert {("generate", "-ctk"), ("chat", "--resume")} <= named
    assert [(name, flag) for name, flag in named if flag not in FLAGS[name]] == []


def test_commands_are_shown_with_flags_that_they_have():
    lines = [
        found for page in PAGES for found in re.findall(r"(?:^|`|/)kvcache (\w+) ([^`#\n]*)", page.read_text(), re.M)
    ]
    shown = {(name, flag) for name, rest in lines if name in FLAGS for flag in flags_in(rest)}
    assert ("bench", "--all") in shown
    assert [(name, flag) for name, flag in shown if flag not in FLAGS[name]] == []


def test_every_group_of_benchmarks_is_described():
    text = (ROOT / "docs" / "performance.md").read_text()
    assert [name for name in catalogue.NAMES if f"`{name}`" not in text] == []


def test_links_lead_to_files():
    links = [page.parent / target for page in PAGES for target in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text())]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_links_lead_to_headings():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\(([\w./-]*)#([\w-]+)\)", page.read_text())]
    assert links
    assert [(page, name) for page, file, name in links if name not in anchors(page.parent / (file or page.name))] == []


def test_every_setting_is_described():
    text = (ROOT / "docs" / "settings.md").read_text()
    assert [field.name for field in fields(Settings) if f"`{field.name}`" not in text] == []
