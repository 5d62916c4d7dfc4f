"""`refine` against the default formats, on keys with concentrated attention."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvcache.bench.results import Result
from kvcache.bench.rig import Rig, stepping
from kvcache.bench.timing import race
from kvcache.cache import KVCache
from kvcache.formats.layout import PAGE
from kvcache.settings import Settings

_LAYERS, _BLOCK = 4, 8192
_PASSAGE = 8  # adjacent tokens that matter together
_LIFT = 8.0  # nats that their scores have over the others'
_DEFAULT: dict[str, Any] = {"k": Settings.k, "v": Settings.v, "refine": None}


def _filled(rig: Rig, q: Tensor, **settings: Any) -> KVCache:
    """The case's share of the tokens holds nearly all of the weight that `q` gives: half in passages, half newest."""
    cache, past, share = rig.cache(_LAYERS, 0, **settings), rig.case.tokens - 1, rig.case.settings["refine"]
    asked = q[:, :: rig.model.q_heads // rig.model.kv_heads].float()
    lift = (asked * _LIFT * rig.model.head_dim**0.5 / asked.square().sum(-1, keepdim=True)).to(q.dtype)
    body = cache.specs[0].body_pages(past) * PAGE
    for start in range(0, past, _BLOCK):
        k, v = rig.noise(min(_BLOCK, past - start), "kv")
        at = torch.arange(start, start + k.shape[2], device=rig.device)
        heavy = (at // _PASSAGE % round(2 / share) == 1) | (at >= body * (1 - share / 2))
        k += heavy.unsqueeze(1) * lift
        for layer in range(_LAYERS):
            cache.append(layer, k, v)
        rig.check(cache)
    return cache


def step(rig: Rig) -> Iterator[Result]:
    """The cache that spills has as many bytes of pages on the device as the one that refines."""
    model, tokens = rig.model, rig.noise(1)
    tokens[0] = tokens[0][:, : model.kv_heads].repeat_interleave(model.q_heads // model.kv_heads, 1)
    fill = partial(_filled, rig, tokens[0])
    caches = {"ours": fill(), "resident": fill(**_DEFAULT)}
    cells = rig.page_bytes(caches["ours"]) // caches["resident"].specs[0].slot_bytes * PAGE
    caches["spilling"] = fill(**_DEFAULT, vram_cells=cells)
    alone = race({name: stepping(cache, tokens) for name, cache in caches.items()}, rig.device_time)
    read = f"{caches['ours'].refined().share_read:.2%} read"
    yield Result(alone["ours"], alone["spilling"], "the default, spilling", f"attention, {read}")
    yield Result(alone["ours"], alone["resident"], "the default, resident", f"attention, {read}")

    rivals = {name: rig.with_weights(stepping(caches[name], tokens)) for name in ("ours", "resident")}
    whole = race(rivals, rig.device_time)
    yield Result(whole["ours"], whole["resident"], "the default, resident", f"with the weights, {read}")
