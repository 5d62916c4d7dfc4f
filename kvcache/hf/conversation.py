"""A chat about one document, on one cache, for the command line."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
import torch

from kvcache.errors import InputError, UnsupportedError
from kvcache.hf import generation, prefix, snapshots, streaming
from kvcache.hf.cache import AttachedCache
from kvcache.hf.loading import Checkpoint
from kvcache.snapshot import Snapshot

Progress = Callable[[int], AbstractContextManager[Callable[[int], None]]]  # takes the total, and yields a reporter


class History(msgspec.Struct):
    document: str = ""
    turns: list[tuple[str, str]] = []  # a question and its answer

    @classmethod
    def of(cls, snapshot: Snapshot) -> Self:
        try:
            return msgspec.convert(snapshots.user_metadata(snapshot).get("chat"), cls)
        except msgspec.ValidationError:
            raise InputError(f"{snapshot.path} holds no chat. Give a file that `kvcache chat` saved.") from None

    def messages(self, question: str) -> list[dict[str, str]]:
        """The document opens the first question, as not every template has a system role."""
        texts = [*(text for turn in self.turns for text in turn), question]
        if self.document:
            texts[0] = f"{self.document}\n\n{texts[0]}"
        return [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(texts)]


class Conversation:
    def __init__(
        self, checkpoint: Checkpoint, model: Any, cache: AttachedCache, history: History, progress: Progress
    ) -> None:
        self._checkpoint, self._model, self._progress = checkpoint, model, progress
        self.cache, self.history = cache, history
        self._after_document: AttachedCache | None = None  # kept for a cache that cannot be cut back that far
        if not cache.length:
            self._return_to_document()

    def prompt(self, question: str) -> list[int]:
        return self._checkpoint.encode_chat(self.history.messages(question))

    def rewind(self, prompt: list[int]) -> int:
        """Cuts the cache back to a prefix of the prompt, and gives its length."""
        try:
            self.cache.truncate(prefix.shared(self.cache.transcript[0], np.array(prompt[:-1])))
        except (InputError, UnsupportedError):
            self._return_to_document()
        return self.cache.length

    def answer(self, question: str, prompt: list[int], most: int, on_text: Callable[[str], None]) -> streaming.Speeds:
        """An answer that is cut short stays in the history, as far as it was shown."""
        pieces: list[str] = []
        held, tokenizer = self.cache.length, self._checkpoint.tokenizer

        def show(text: str) -> None:
            pieces.append(text)
            on_text(text)

        try:
            with self._progress(len(prompt) - held) as report:
                return streaming.stream(
                    self._model, tokenizer, self.cache, prompt, most, lambda done: report(max(done - held, 0)), show
                )
        finally:
            if pieces:
                self.history.turns.append((question, "".join(pieces)))

    def forget(self) -> None:
        """Drops the questions and answers, from the cache too, so that they are not saved."""
        self.history.turns.clear()
        self.rewind(self.prompt(""))

    def save(self, path: Path) -> None:
        self.cache.save(path, metadata={"chat": msgspec.to_builtins(self.history)})

    def close(self) -> None:
        for cache in (self._after_document, self.cache):
            if cache is not None:
                cache.close()

    def _return_to_document(self) -> None:
        self.cache.reset()
        if self._after_document is not None:
            spent, self.cache = self.cache, self._after_document.fork()
            spent.close()
        elif self.history.document and (ids := self._document_ids()):
            with self._progress(len(ids)) as report, streaming.reporting(self.cache, len(ids), report):
                prompt = torch.tensor([ids], device=self._model.device)
                generation.prefill(self._model, self.cache, prompt, None, streaming.chunk(self._model))
            if self.cache.forgets:
                self._after_document = self.cache.fork()

    def _document_ids(self) -> list[int]:
        """What every prompt begins with. The last tokens are left out, as a question may merge with them."""
        one, other = (self._checkpoint.encode_chat(History(self.history.document).messages(text)) for text in "a1")
        return one[: max(prefix.shared(np.array(one), np.array(other)) - 2, 0)]
