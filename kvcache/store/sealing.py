"""Filling blank pages, from the ring and from tokens that are arriving."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvcache.formats.layout import PAGE
from kvcache.formats.pages import Codec
from kvcache.spec import LayerSpec
from kvcache.store.body import Body, Page


def fill(spec: LayerSpec, codec: Codec, body: Body, blank: Sequence[Page], parts: list[list[Tensor]]) -> None:
    """`parts` are the pages' tokens in order, as the ring's fields. It empties that list, to free them early."""
    k, v, *energy = (_paged(torch.cat(field, 2)) for field in zip(*parts, strict=True))
    parts.clear()
    real = torch.ones(len(blank), spec.kv_heads, PAGE, 1, dtype=torch.bool, device=body.device)
    for index, page in enumerate(blank):
        if page.number * PAGE < spec.sinks:
            real[index, :, : spec.sinks - page.number * PAGE] = False
    real = real.flatten(0, 1)
    if spec.refine:
        body.write([page.twin for page in blank], _twin_bytes(k, v, real).view(len(blank), -1))
    body.write(blank, codec.encode(spec.layout, k, v, energy[0] if energy else None, real).view(len(blank), -1))


def _twin_bytes(k: Tensor, v: Tensor, real: Tensor) -> Tensor:
    """The places of sinks were never written, and must not carry stray memory into a snapshot."""
    return torch.cat([k, v], 2).masked_fill_(~real, 0).view(torch.uint8)


def _paged(x: Tensor) -> Tensor:
    """[1, heads, tokens, width] to [pages x heads, PAGE, width]."""
    return x[0].unflatten(1, (-1, PAGE)).transpose(0, 1).flatten(0, 1)
