"""Runs real caches beside the exact model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

import torch

import kvcache
from kvcache.errors import InputError
from kvcache.formats.layout import PAGE
from kvcache.hf.reading import ModelReader
from kvcache.quality import scores, steps
from kvcache.quality.report import Report, Row
from kvcache.settings import Settings
from kvcache.spec import LayerSpec, dtype_name


def check_length(tokens: int, candidates: Iterable[Mapping[str, Any]]) -> None:
    """Where a scored query reads no page, any format would look better than it is."""
    least = 2 * (max(steps.first_coded(Settings.parse(**each)) for each in candidates) + 1)
    if tokens < least:
        raise InputError(
            f"{tokens:,} tokens are too few: the second half is scored, and would be read from the exact tail. "
            f"It takes {least:,}, and more give steadier figures. Use a longer text or context, or a shorter tail."
        )


def measure(
    model: Any,
    ids: Sequence[int],
    candidates: Mapping[str, Mapping[str, Any]],
    on_step: Callable[[int], None] | None = None,
) -> Report:
    """`candidates` has the settings to try, each under a label. `on_step` is told how many tokens are done."""
    check_length(len(ids), candidates.values())
    with ExitStack() as stack:
        caches = {
            name: stack.enter_context(closing(kvcache.attach(model, **each))) for name, each in candidates.items()
        }
        readers = {scores.EXACT: ModelReader(model)} | {name: reader(model, cache) for name, cache in caches.items()}
        calls = steps.steps(len(ids) - 1, [cache.kv.settings for cache in caches.values()])
        tallies = scores.compare(readers, torch.as_tensor(ids), calls, on_step)
        rows = tuple(_row(name, cache.kv, tallies[name]) for name, cache in caches.items())
        exact, dense = tallies[scores.EXACT], max(cache.memory().dense for cache in caches.values())
    perplexity = exact.scores().perplexity
    return Report(model.name_or_path, dtype_name(model.dtype), len(ids), len(exact.kl), perplexity, dense, rows)


def reader(model: Any, cache: Any) -> ModelReader:
    """For a cache from `attach`."""
    return ModelReader(model, cache, steps.longest_call(cache.kv.settings))


def page_bits(specs: Sequence[LayerSpec]) -> float:
    """Bits a value in sealed pages, with all that they hold."""
    values = sum(PAGE * spec.kv_heads * (spec.layout.k.dim + spec.layout.v.dim) for spec in specs)
    return 8 * sum(spec.slot_bytes for spec in specs) / values


def _row(label: str, cache: "kvcache.KVCache", tally: scores.Tally) -> Row:
    memory = cache.memory()
    return Row(label, cache.settings, cache.route, page_bits(cache.specs), memory.vram, memory.host, tally.scores())
