"""A timed, greedy run of `generate` that reports as it goes, for the command line."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import TextStreamer

from kvcache.hf.cache import AttachedCache
from kvcache.hf.chunks import CHUNK
from kvcache.spec import DECODE_TOKENS


class Rate(NamedTuple):
    tokens: int
    seconds: float


class Speeds(NamedTuple):
    prefill: Rate
    decode: Rate  # the first new token comes from the prefill, and is not counted


def warm_up(model: Any, cache: AttachedCache) -> None:
    """Runs a prefill and a decode step on an empty cache, so that compiling their kernels is not timed later."""
    _generate(model, cache, [0] * (DECODE_TOKENS + 1), min_new_tokens=2, max_new_tokens=2)
    cache.reset()


def stream(
    model: Any,
    tokenizer: Any,
    cache: AttachedCache,
    prompt: Sequence[int],
    most: int,
    on_prefill: Callable[[int], None],
    on_text: Callable[[str], None],
) -> Speeds:
    """`on_prefill` gets the number of prompt tokens read so far, and `on_text` each new piece of text."""
    streamer = _TimedStreamer(tokenizer, on_text)
    with reporting(cache, len(prompt), on_prefill):
        _generate(model, cache, prompt, max_new_tokens=most, prefill_chunk_size=chunk(model), streamer=streamer)
    start, *arrivals = streamer.times
    return Speeds(Rate(len(prompt), arrivals[0] - start), Rate(len(arrivals) - 1, arrivals[-1] - arrivals[0]))


def chunk(model: Any) -> int:
    """It paces the progress bar."""
    return 512 if model.device.type == "cpu" else CHUNK


@contextmanager
def reporting(cache: AttachedCache, total: int, on_prefill: Callable[[int], None]) -> Iterator[None]:
    """A context in which `on_prefill` gets the cache's length after each chunk of a prompt of `total` tokens."""

    def report() -> None:
        if cache.length <= total:
            on_prefill(cache.length)

    cache.after_run = report  # a forward hook would keep the steps out of CUDA graphs
    try:
        yield
    finally:
        cache.after_run = None


def _generate(model: Any, cache: AttachedCache, prompt: Sequence[int], **options: Any) -> None:
    ids = torch.tensor([prompt], device=model.device)
    # A checkpoint's generation config may ask for otherwise.
    plain = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
    model.generate(ids, attention_mask=torch.ones_like(ids), cache=cache, **plain, **options)


class _TimedStreamer(TextStreamer):
    """`generate` puts the prompt and then each token, on the host, so the times include the device's work."""

    def __init__(self, tokenizer: Any, on_text: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []
        self._on_text = on_text

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if text:
            self._on_text(text)
