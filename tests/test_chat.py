"""`kvcache chat`, on tiny models with a tokenizer of one token a character."""

import io
import re
import sys

import pytest
import torch

from kvcache import cli
from kvcache.cli import terminal
from kvcache.hf import generation, loading
from tests.models import generate, tiny
from tests.passes import characters

DOCUMENT = " ".join(f"Fact {number} is {number * 37 % 101}." for number in range(25))
TEMPLATE = "{% for each in messages %}{{ each.role }}: {{ each.content }}|{% endfor %}assistant: "
# As Qwen's does, it gives an earlier answer a form other than the one that it was written in.
REWRITING = TEMPLATE + "think "


class Chat:
    def __init__(self, folder, monkeypatch, capsys):
        self.folder, self._monkeypatch, self._capsys = folder, monkeypatch, capsys
        self.document = folder / "document.txt"
        self.document.write_text(DOCUMENT)
        self.use("llama")

    def use(self, family, template=TEMPLATE):
        window = {"sliding_window": 16} if family == "mistral" else {}
        self.model, self.tokenizer = tiny(family, **window), characters(chat_template=template)
        for each in (self.model, self.tokenizer):
            each.save_pretrained(self.folder / "model")

    def __call__(self, typed, *flags):
        line = ["kvcache", "chat", self.folder / "model", "--device", "cpu", "--max-new-tokens", 6, *flags]
        self._monkeypatch.setattr(sys, "argv", [*map(str, line), "--k", "f32", "--v", "f32"])
        data = typed if isinstance(typed, bytes) else typed.encode()
        self._monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        self._capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *self._capsys.readouterr()

    def stock(self, *questions, document=DOCUMENT):
        """What the stock cache answers, a line each."""
        messages = []
        for question in questions:
            messages.append({"role": "user", "content": f"{document}\n\n" * bool(document and not messages) + question})
            text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            ids, _ = generate(self.model, torch.tensor([self.tokenizer.encode(text)]))
            messages.append({"role": "assistant", "content": self.tokenizer.decode(ids[0, -6:])})
        return "".join(f"{message['content']}\n" for message in messages[1::2])


@pytest.fixture
def chat(tmp_path, monkeypatch, capsys):
    return Chat(tmp_path, monkeypatch, capsys)


def _read(err):
    return [int(count) for count in re.findall(r"(\d+) read", err)]


@pytest.mark.parametrize(
    ("family", "template"),
    [("llama", TEMPLATE), ("mistral", TEMPLATE), ("qwen3_next", REWRITING)],
    ids=lambda each: each[:10],
)
def test_questions_get_the_stock_answers_and_the_document_is_read_once(chat, family, template, monkeypatch):
    chat.use(family, template)
    reads, prefill = [], generation.prefill
    monkeypatch.setattr(generation, "prefill", lambda *args: (reads.append(1), prefill(*args)))
    long = "Why so? " * 30 + "Why?"
    code, out, err = chat(f"One?\n\n{long}\n/new\nThree?\n/quit\nFour?\n", "--document", chat.document, "--tail", 0)
    assert (code, out) == (0, chat.stock("One?", long) + chat.stock("Three?"))
    assert [count < len(DOCUMENT) for count in _read(err)] == [True] * 3
    assert reads == [1]


def test_lines_read_the_same_however_they_were_saved_and_a_bad_one_is_passed_over(chat):
    code, out, err = chat(b"\xef\xbb\xbf/etc is what?\r\ncaf\xe9\r\nT\0w\0o\0\nThree?")
    assert (code, out) == (0, chat.stock("/etc is what?", "Three?", document=""))
    assert err.count("not UTF-8") == 2


def test_progress_counts_only_what_is_read(chat):
    err = chat(f"{'long ' * 120}\n", "--document", chat.document)[2]
    assert f"512 of {_read(err)[0]} tokens" in err


def test_commands_and_paths_as_people_type_them(chat, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    code, out, err = chat(
        '/clear\n/?\n/save\n/new please\nOne?\n/save "~/my chat.kv"\n/exit\nTwo?\n', "--document=~/document.txt"
    )
    assert (code, out, err.count("/new forgets")) == (0, chat.stock("One?"), 4)
    assert "--max-new-tokens" in err
    assert (tmp_path / "my chat.kv").is_file()


def test_a_control_token_in_a_users_text_stays_text(tmp_path):
    tokenizer = characters(chat_template="{{ messages[0].content }}<end>", eos_token="<end>")
    for each in (tiny(), tokenizer):
        each.save_pretrained(tmp_path)
    checkpoint, end = loading.Checkpoint(str(tmp_path)), tokenizer.eos_token_id
    assert checkpoint.encode("a<end>b", raw=False) == [*(ord(each) - 32 for each in "a<end>b"), end]
    assert checkpoint.encode("<end>", raw=True) == [end]


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_a_saved_chat_carries_on(chat, family, tmp_path):
    chat.use(family)
    path = tmp_path / "chat.kv"
    runs = [
        chat("One?\n", "--document", chat.document, "--save", path),
        chat("Two?\n", "--resume", path, "--save", path),
        chat("Three?\n/new\nFour?\n", "--resume", path),
    ]
    assert "".join(out for _, out, _ in runs) == chat.stock("One?", "Two?", "Three?") + chat.stock("Four?")
    assert _read(runs[1][2])[0] < 30


def test_ctrl_c_ends_an_answer_and_not_the_chat(chat, monkeypatch):
    write, pieces = terminal.write, []

    def interrupted(text):
        pieces.append(text)
        write(text)
        if len(pieces) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(terminal, "write", interrupted)
    code, out, err = chat("One?\n/new\nTwo?\n", "--document", chat.document)
    assert (code, out) == (0, f"{pieces[0]}\n{chat.stock('Two?')}")
    assert "[stopped]" in err


def test_a_chat_that_fails_is_saved_first(chat, tmp_path):
    path = tmp_path / "chat.kv"
    code, _, err = chat(f"One?\n{'long ' * 400}\n", "--save", path, "--vram-cells", 128, "--host", "64KiB")
    assert code == 1
    assert "host" in err
    assert chat("Two?\n", "--resume", path)[1] == chat.stock("One?", "Two?", document="").removeprefix(
        chat.stock("One?", document="")
    )


def test_no_file_is_overwritten(chat, tmp_path):
    first, second = tmp_path / "first.kv", tmp_path / "second chat.kv"
    code, _, err = chat(f"/save {first}\n/save {second}\n/save {second}\n/save {chat.document}\nOne?\n")
    assert (code, err.count("Saved to"), err.count("exists"), len(_read(err))) == (0, 3, 1, 1)
    before = {path: path.read_bytes() for path in (first, second, chat.document)}
    for flags, cause in [
        (["--save", first], "exists"),
        (["--document", chat.document, "--save", chat.document], "exists"),
        (["--resume", first, "--save", second], "exists"),
        (["--resume", first, "--audit", first], "would spoil"),
        (["--resume", chat.document, "--save", chat.document], "document.txt"),
        (["--resume", first, "--document", chat.document], "not both"),
        (["--save", tmp_path / "absent" / "chat.kv"], "not a folder"),
    ]:
        code, out, err = chat("One?\n", *flags)
        assert (code, out, cause in err) == (1, "", True)
    assert {path: path.read_bytes() for path in before} == before


def test_a_file_that_appears_during_the_chat_is_kept_and_so_is_the_chat(chat, tmp_path, monkeypatch):
    path = tmp_path / "chat.kv"
    monkeypatch.setattr(terminal, "write", lambda _: path.write_text("mine"))
    assert "chat-2.kv" in chat("One?\n", "--save", path)[2]
    assert path.read_text() == "mine"
    assert chat("", "--resume", tmp_path / "chat-2.kv")[0] == 0


def test_a_chat_is_not_resumed_with_another_model(chat, tmp_path):
    chat("One?\n", "--save", path := tmp_path / "chat.kv")
    chat.use("llama")
    code, _, err = chat("Two?\n", "--resume", path)
    assert code == 1
    assert "another model: weights" in err
