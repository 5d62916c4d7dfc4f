"""`kvcache chat`."""

import functools
import re
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvcache import files
from kvcache.cli import flags, terminal, text
from kvcache.cli.generate import explaining_memory, warn_if_too_long
from kvcache.cli.saves import Saves
from kvcache.errors import InputError, KVCacheError

if TYPE_CHECKING:
    from kvcache.hf.conversation import Conversation

_HELP = "/new forgets the questions so far, /save FILE saves the chat, /quit or Ctrl-D ends it. Ctrl-C ends an answer."


@flags.with_settings
def chat(
    model: flags.Model,
    document: Annotated[Path | None, typer.Option(metavar="FILE", help="A UTF-8 text to ask about.")] = None,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the chat and its cache as it ends.")] = None,
    resume: Annotated[Path | None, typer.Option(metavar="FILE", help="Carry on from a saved chat.")] = None,
    max_new_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="The longest answer, in tokens.")] = 512,
    device: flags.Device = None,
    dtype: flags.ModelDtype = flags.Dtype.auto,
    *,
    settings: dict[str, Any],
) -> None:
    """Ask many questions, a line each, about a document that is read only once."""
    if document and resume:
        raise InputError("A saved chat has its document already. Give --document or --resume, not both.")
    files.check_apart("--audit", settings.get("audit"), document, save, resume)
    save, resume = (path and files.expanded(path) for path in (save, resume))
    saves = Saves(resume)
    if save:
        saves.check(save)
    content = text.read(document) if document else ""
    with terminal.console.status("Starting"):
        from kvcache.hf import attach, loading, streaming
        from kvcache.hf.conversation import Conversation, History
        from kvcache.snapshot import Snapshot

        snapshot = Snapshot(resume) if resume else None
        history = History.of(snapshot) if snapshot else History(content)

    loading.quieten(show_downloads=terminal.console.is_interactive)
    checkpoint = loading.Checkpoint(model)
    warn_if_too_long(len(checkpoint.encode_chat(history.messages("?"))), 0, checkpoint.trained_length)
    with explaining_memory():
        network = checkpoint.load(device, dtype.value)
        with terminal.console.status("Preparing the cache"):
            cache = attach(network, snapshot=snapshot, **settings)
            if not snapshot:
                streaming.warm_up(network, cache)
        progress = functools.partial(terminal.progress, "Reading")
        with closing(Conversation(checkpoint, network, cache, history, progress)) as conversation:
            try:
                _talk(conversation, saves, max_new_tokens)
            finally:
                if save:
                    _save(conversation, saves, saves.or_beside(save))


def _talk(conversation: "Conversation", saves: Saves, most: int) -> None:
    for line in _lines():
        match line.split(maxsplit=1):
            case ["/quit" | "/exit"]:
                return
            case ["/new"]:
                conversation.forget()
            case ["/save", name]:
                try:
                    _save(conversation, saves, files.expanded(name.strip("\"'")))
                except (KVCacheError, OSError) as error:
                    terminal.say("Error", str(error), "red")
            case ["/quit" | "/exit" | "/new" | "/help", _]:
                terminal.remark(_HELP)
            case [word] if re.fullmatch(r"/[A-Za-z]*\??", word):
                terminal.remark(_HELP)
            case [_, *_]:
                _answer(conversation, line, most)


def _lines() -> Iterator[str]:
    if sys.stdin is None:
        raise InputError("Standard input is closed, and the questions come from it. Type them, or pipe them in.")
    if typing := sys.stdin.isatty():
        terminal.remark(_HELP)
    while True:
        if typing:
            terminal.console.print("> ", style="bold", end="")
        if not (line := sys.stdin.buffer.readline()):
            terminal.console.print(end="\n" * typing)
            return
        try:
            yield text.line(line)
        except InputError as error:
            terminal.say("Error", str(error), "red")


def _answer(conversation: "Conversation", question: str, most: int) -> None:
    try:
        prompt, limit = conversation.prompt(question), conversation.cache.trained_length
        if conversation.cache.length <= limit < len(prompt):
            warn_if_too_long(len(prompt), 0, limit)
        held = conversation.rewind(prompt)
        decode = conversation.answer(question, prompt, most, terminal.write).decode
    except KeyboardInterrupt:
        report = "stopped"
    else:
        report = f"{held:,} tokens cached, {len(prompt) - held:,} read, {decode.tokens + 1:,} written"
        report += f" at {decode.tokens / decode.seconds:,.1f} a second" if decode.tokens else ""
        report += ", the most that --max-new-tokens allows" * (decode.tokens + 1 == most)
    terminal.write("\n")
    terminal.remark(f"[{report}]")


def _save(conversation: "Conversation", saves: Saves, path: Path) -> None:
    saves.check(path)
    conversation.save(path)
    saves.claim(path)
    terminal.remark(f"Saved to {path}.")
