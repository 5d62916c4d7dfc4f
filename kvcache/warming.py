"""Compiles a cache's kernels ahead of time, by running them: so they are the very ones that a later run asks for."""

from typing import Any

import torch

from kvcache import probes
from kvcache.cache import KVCache
from kvcache.errors import UnsupportedError
from kvcache.geometry import Geometry
from kvcache.kernels.route import Route
from kvcache.placement.planner import kinds_for
from kvcache.spec import DECODE_TOKENS


def warm(geometry: Geometry, dtype: torch.dtype, device: torch.device, **settings: Any) -> str:
    """Returns the name of the route."""
    with KVCache(**geometry._asdict(), dtype=dtype, device=device, **settings) as cache:
        if cache.route == Route.name:
            raise UnsupportedError(
                "There is nothing to compile, as this cache runs on the generic route. "
                "`kvcache formats` lists the formats of each native route."
            )
        for spec in dict.fromkeys(cache.specs):
            layer, (k, v) = cache.specs.index(spec), (spec.layout.k, spec.layout.v)
            shapes = (spec.q_heads, k.dim), (spec.kv_heads, k.dim), (spec.kv_heads, v.dim)
            for tokens in (spec.reach(0), *range(1, DECODE_TOKENS + 1)):  # a prompt first, so that a page is sealed
                cache.attend(layer, *(torch.ones(1, n, tokens, dim, dtype=dtype, device=device) for n, dim in shapes))
            for kind in kinds_for(cache.route):  # with an audit log, a run on a GPU times the CPU's kernel too
                probes.run(kind, probes.Subject(spec, 1, dtype, device))
        return cache.route
