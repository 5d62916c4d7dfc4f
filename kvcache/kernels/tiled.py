"""Attention in bounded tiles: every route's prefill, and the generic route's decode."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from kvcache.errors import announce
from kvcache.kernels import dense
from kvcache.kernels.call import Scoring
from kvcache.kernels.dense import Partial
from kvcache.spec import DECODE_TOKENS, LayerSpec
from kvcache.store.tokens import Span, narrow
from kvcache.workspace import gathered_tiles

_UNFUSED = (
    "kvcache prefills by plain matrix products, which is many times slower, because torch has no fused kernel for "
    "this call. It has none for a softcap, for bfloat16 before sm_80 (use float16), or for a head size that is not a "
    "multiple of 8. Decoding is not affected."
)


class Tiling(NamedTuple):
    spec: LayerSpec
    tokens: int
    dtype: torch.dtype  # of what torch's kernels get


def attend(
    tiling: Tiling,
    q: Tensor,
    own: Span,
    past: Callable[[], Iterable[Span]],
    scoring: Scoring,
    out: Tensor,
    lse: Tensor | None,
) -> None:
    """Causal attention of one row's queries over the spans that `past` yields, and over their `own` tokens."""
    spec, tile, dtype = tiling
    for at in range(0, q.shape[2], tile):
        chunk = slice(at, at + tile)
        queries, first = _ready(q[:, :, chunk], dtype), own.start + at
        total = Partial(
            torch.zeros_like(out[:, :, chunk], dtype=torch.float32, memory_format=torch.contiguous_format),
            queries.new_full(queries.shape[:3], -torch.inf, dtype=torch.float32),
        )
        earlier = chain(past(), _tiles(own, at, tile))
        if not _attend_gathered(tiling, queries, first, earlier, scoring, total):
            for span in earlier:
                if span.start < spec.sinks or span.start + span.k.shape[2] > spec.window_start(first):
                    dense.merge(total, _attend_span(spec, queries, first, span, scoring))
        dense.merge(
            total, _attend_span(spec, queries, first, Span(first, own.k[:, :, chunk], own.v[:, :, chunk]), scoring)
        )
        add_sink_logits(total, scoring)
        out[:, :, chunk] = narrow(total.out, out.dtype)
        if lse is not None:
            lse[:, :, chunk] = total.lse


def add_sink_logits(total: Partial, scoring: Scoring) -> None:
    if scoring.sink_logits is not None:
        dense.merge(total, Partial(total.out.new_zeros(()), scoring.sink_logits.unsqueeze(-1)))


def _tiles(span: Span, stop: int, tile: int) -> Iterator[Span]:
    for at in range(0, stop, tile):
        yield Span(span.start + at, span.k[:, :, at : at + tile], span.v[:, :, at : at + tile])


def _ready(x: Tensor, dtype: torch.dtype) -> Tensor:
    """On a GPU, tiles have the same strides whatever they were cut from, or cuDNN would plan for each anew."""
    x = narrow(x, dtype)
    return x if dense.aligned(x) and (x.is_cpu or x.is_contiguous()) else x.clone(memory_format=torch.contiguous_format)


def _attend_gathered(
    tiling: Tiling, q: Tensor, first: int, spans: Iterable[Span], scoring: Scoring, total: Partial
) -> bool:
    """Copies spans that need no mask end to end, and attends several tiles at once. False if it cannot.

    That saves most merges, each of which passes over `total` twice. And the sinks, the tail and the pages next to
    them then make whole tiles, as cuDNN wants.
    """
    spec, tile, dtype = tiling
    room = tile * gathered_tiles(spec, dtype)
    if not room or q.shape[2] <= DECODE_TOKENS or first + q.shape[2] > spec.window:
        return False
    k, v = (q.new_empty(1, spec.kv_heads, room, side.dim) for side in (spec.layout.k, spec.layout.v))
    if dense.fused_kernel(q, k, v, False, scoring) is None:
        return False
    for tokens in _gather(spans, k, v, tile):
        kernel = dense.fused_kernel(q, k[:, :, tokens], v[:, :, tokens], False, scoring)
        assert kernel is not None
        dense.merge(total, kernel(q, k[:, :, tokens], v[:, :, tokens], False, scoring.scale))
    return True


def _gather(spans: Iterable[Span], k: Tensor, v: Tensor, tile: int) -> Iterator[slice]:
    """Fills `k` and `v` again and again, and yields what they hold: whole tiles, and last of all what is left."""
    room, held = k.shape[2], 0
    for span in spans:
        at = 0
        while count := min(span.k.shape[2] - at, room - held):
            for target, source in ((k, span.k), (v, span.v)):
                part = source[:, :, at : at + count]
                target[:, :, held : held + count] = narrow(part, k.dtype) if k.dtype == torch.float16 else part
            at, held = at + count, (held + count) % room
            if not held:
                yield slice(0, room)
    whole = held - held % tile
    yield from (slice(start, stop) for start, stop in ((0, whole), (whole, held)) if start < stop)


def _attend_span(spec: LayerSpec, q: Tensor, first: int, span: Span, scoring: Scoring) -> Partial:
    """`first` is the first query's position. The span ends before it, or is the queries' own."""
    k, v = _ready(span.k, q.dtype), _ready(span.v, q.dtype)
    causal, stop = span.start == first, span.start + k.shape[2]
    clipped = max(span.start, spec.sinks) < min(stop, spec.window_start(first + q.shape[2] - 1))
    if not clipped and (kernel := dense.fused_kernel(q, k, v, causal, scoring)):
        return kernel(q, k, v, causal, scoring.scale)
    hidden = None
    if causal or clipped:
        keys = torch.arange(span.start, stop, device=q.device)
        queries = torch.arange(first, first + q.shape[2], device=q.device).unsqueeze(1)
        hidden = (keys <= queries - spec.window).logical_and_(keys >= spec.sinks).logical_or_(keys > queries)
        if clipped and (part := dense.by_fused_bias(q, k, v, scoring, hidden)):
            return part
    if q.is_cuda and q.shape[2] > DECODE_TOKENS:
        announce(_UNFUSED)
    return dense.by_matmul(q, k, v, scoring, hidden)
