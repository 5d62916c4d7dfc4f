"""A model's `forward` and `generate`, when they are given an attached cache. All arguments come by name."""

from collections.abc import Callable
from typing import Any

import torch

from kvcache import sizes
from kvcache.errors import InputError, UnsupportedError
from kvcache.hf import arguments, chunks, generation
from kvcache.hf.cache import AttachedCache, Run
from kvcache.hf.drafts import drafting
from kvcache.hf.passes import Feeder

# What a generation config may hold that is about transformers' own cache, and the value that switches it off.
_SUPERSEDED = {"cache_implementation": None, "use_cache": True, "prefill_chunk_size": None}


@torch.compiler.disable
def forward(model: Any, cache: AttachedCache, call: Callable[..., Any], given: dict[str, Any]) -> Any:
    feeder = Feeder(model, cache, call)
    if cache.run is not None:
        return generation.forward(feeder, cache.run, given)
    arguments.check(model.config, given)
    given, new = arguments.following(cache, given)
    return feeder.feed(given, new, arguments.reach(cache, given), chunks.CHUNK)


def generate(model: Any, cache: AttachedCache, call: Callable[..., Any], given: dict[str, Any]) -> Any:
    if given.get("cache_implementation") is not None:
        raise UnsupportedError("cache_implementation asks for one of transformers' caches. Pass it or ours, not both.")
    prompt, mask = arguments.tokens(given), given.get("attention_mask")
    # A mask that is wider than the tokens is transformers' way of saying that only the new ones are given.
    whole = prompt is None or mask is None or mask.shape[-1] <= prompt.shape[1]
    chunk = _option(model, given, "prefill_chunk_size") or chunks.CHUNK
    chunk = sizes.whole("prefill_chunk_size", chunk, least=1, error=InputError)
    given.pop("prefill_chunk_size", None)
    for name, off in _SUPERSEDED.items():
        if given.get(name) is None and _option(model, given, name) not in (None, off):
            given[name] = off
    if (draft_cache := given.pop("assistant_cache", None)) is not None:
        given["assistant_model"] = drafting(given.get("assistant_model"), draft_cache, cache)
    with cache.running(Run(whole, chunk, drafting=bool(_option(model, given, "is_assistant")))):
        return call(**given)


def _option(model: Any, given: dict[str, Any], name: str) -> Any:
    configs = given.get("generation_config"), model.generation_config
    values = given.get(name), *(getattr(config, name, None) for config in configs)
    return next((value for value in values if value is not None), None)
