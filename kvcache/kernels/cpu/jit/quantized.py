"""Attention over the quantized sides of a page.

Codes are never turned into values. Whatever multiplies them is rounded to 16 bits once a page, the
products are summed as integers, and the scales and the zero point are applied to the sums.
"""

import math

from kvcache.formats.layout import PAGE, STRIP
from kvcache.kernels.cpu.jit.compiler import compiled, inlined
from kvcache.kernels.cpu.jit.elements import load_bfloat16, load_float16
from kvcache.kernels.cpu.jit.memory import LINE, Bytes, Floats, Record, as_floats, as_shorts, invoke, prefetch
from kvcache.kernels.cpu.jit.rotation import hadamard
from kvcache.kernels.cpu.jit.softmax import ROUNDER
from kvcache.kernels.cpu.jit.vectors import (
    LANES,
    Vector,
    bits_of,
    fma,
    largest,
    load,
    magnitude,
    maximum,
    splat,
    store,
    store_pairs,
    to_float,
    total,
)
from kvcache.kernels.cpu.jit.workspace import Workspace

_STRIPS = PAGE // STRIP
_LEAST_PEAK = 1e-30  # keeps the reciprocal finite
_LARGEST_SCALE = 2.0**14  # as stored: see formats/pages.py
_ROUNDING_ERROR = 12**-0.5  # the deviation of rounding to whole numbers
_SCORE_ERROR = 2e-3  # in nats, on a page's longest key


@compiled
def _round_factors(side: Record, work: Workspace, factors: Floats, pitch: int, count: int, gain: float) -> None:
    """Rounds `count` factors of each query to `work.rounded`, and works out how to undo that."""
    for query in range(work.queries):  # apart from the next loop, so that the queries' latencies overlap
        row, peaks = factors + query * pitch, splat(_LEAST_PEAK)
        for at in range(0, count, LANES):
            peaks = maximum(peaks, magnitude(load(row + at)))
        work.stretches[query] = side.limit / largest(peaks)
    for query in range(work.queries):
        row, stretch, sums = factors + query * pitch, work.stretches[query], splat(0.0)
        for at in range(0, count, LANES):
            whole = fma(load(row + at), stretch, ROUNDER)
            store_pairs(as_shorts(work.rounded) + query * count + at, bits_of(whole))
            sums += whole - ROUNDER
        work.slopes[query] = gain / stretch
        work.shifts[query] = total(sums) * work.slopes[query]
        work.intercepts[query] = -side.zero * total(sums) * work.slopes[query]


@inlined
def _multiply(side: Record, work: Workspace, data: Bytes, start: int, step: int, tiles: int, ahead: int) -> None:
    invoke(side.page_reader, (data, side.width, start, step, tiles, ahead, work.queries, work.rounded, work.products))


@inlined
def _product(work: Workspace, query: int, m: int) -> Vector:
    return fma(to_float(load(work.products + query * STRIP + m)), work.slopes[query], work.intercepts[query])


@inlined
def middles(side: Record, data: Bytes, at: int) -> Vector:
    """With offsets, the value of the code `side.zero`. Products are taken about it, so that rounding has no bias."""
    scales, offsets = as_shorts(data + side.scales_at), as_shorts(data + side.offsets_at)
    return fma(load_float16(scales + at), side.zero, load_float16(offsets + at))


@inlined
def _prefetch_scales(side: Record, data: Bytes) -> None:
    """With the statistics and the line after them, which for V is the trailer."""
    for at in range(side.scales_at, side.nbytes + LINE, LINE):
        prefetch(data + at)


@inlined
def _condition_queries(side: Record, work: Workspace, data: Bytes) -> None:
    """Starts the scores at `q . mean`, and makes the factors `rotate(q * balance)`."""
    width, mean, signs = side.width, as_shorts(data + side.statistics_at), as_floats(side.signs)
    for query in range(work.queries):
        shift = splat(0.0)
        for channel in range(0, width, LANES):
            q, balance = load(work.q + query * width + channel), load_bfloat16(mean + width + channel)
            shift = fma(q, load_bfloat16(mean + channel), shift)
            store(work.factors + query * width + channel, q * balance * load(signs + channel))
        for token in range(0, PAGE, LANES):
            store(work.scores + query * PAGE + token, total(shift))
    hadamard(work.factors, work.queries * width, side.rotation_block)


@inlined
def _keep_remainders(side: Record, work: Workspace, factors: Floats, count: int, scale: float) -> bool:
    """Whether rounding was too coarse for any query. If so, such queries' factors become what it lost; the rest, 0."""
    longest_key = _LARGEST_SCALE * (1 if side.token_offsets else side.zero / 2) * math.sqrt(side.width)
    coarsest = _SCORE_ERROR / (abs(scale) * longest_key * _ROUNDING_ERROR)
    is_needed = False
    for query in range(work.queries):
        is_needed |= work.slopes[query] > coarsest
    for query in range(work.queries if is_needed else 0):
        row, stretch = factors + query * side.width, work.stretches[query]
        for at in range(0, count, LANES):
            lost = load(row + at) - (fma(load(row + at), stretch, ROUNDER) - ROUNDER) / stretch
            store(row + at, lost if work.slopes[query] > coarsest else splat(0.0))
    return is_needed


@inlined
def _add_scores(side: Record, work: Workspace, data: Bytes, block: int, tiles: int, ahead: int) -> None:
    """Adds the products of the `tiles` across that share the scales of `block`."""
    scales = as_shorts(data + side.scales_at) + block * PAGE
    for strip in range(_STRIPS):
        _multiply(side, work, data, strip * (side.width // STRIP) + block * tiles, 1, tiles, ahead)
        for query in range(work.queries):
            for m in range(0, STRIP, LANES):
                token = strip * STRIP + m
                scores = work.scores + query * PAGE + token
                store(scores, fma(_product(work, query, m), load_float16(scales + token), load(scores)))
    for token in range(0, PAGE if side.token_offsets else 0, LANES):
        middle = middles(side, data, block * PAGE + token)
        for query in range(work.queries):
            scores = work.scores + query * PAGE + token
            store(scores, fma(middle, work.shifts[query], load(scores)))


@compiled
def score_keys(side: Record, work: Workspace, data: Bytes, gain: float, ahead: int, scale: float) -> None:
    """Sets `work.scores`, which are yet to be multiplied by `scale`.

    `gain` is 2 to the side's exponent, and the next page lies `ahead` bytes on. Scores in the
    hundreds need more than 16 bits of the query, and take a second pass.
    """
    _prefetch_scales(side, data + ahead)
    _condition_queries(side, work, data)
    tiles = side.width // STRIP // side.scales_per_row
    for block in range(side.scales_per_row):
        factors, is_second = work.factors + block * tiles * STRIP, False
        while True:
            _round_factors(side, work, factors, side.width, tiles * STRIP, gain)
            _add_scores(side, work, data, block, tiles, ahead)
            if is_second or not _keep_remainders(side, work, factors, tiles * STRIP, scale):
                break
            is_second = True


@compiled
def add_values(side: Record, work: Workspace, data: Bytes, gain: float, ahead: int, out: Floats, pitch: int) -> None:
    """Adds the weighted values to `out`, still rotated."""
    _prefetch_scales(side, data + ahead)
    across = side.width // STRIP
    tiles = across // side.scales_per_row
    for block in range(side.scales_per_row):
        scales = as_shorts(data + side.scales_at) + block * PAGE
        for row in range(0, work.queries * PAGE, PAGE):
            for token in range(0, PAGE, LANES):
                store(work.factors + row + token, load(work.scores + row + token) * load_float16(scales + token))
        _round_factors(side, work, work.factors, PAGE, PAGE, gain)
        for query in range(work.queries if side.token_offsets else 0):
            shift = splat(0.0)
            for token in range(0, PAGE, LANES):
                shift = fma(load(work.scores + query * PAGE + token), middles(side, data, block * PAGE + token), shift)
            work.intercepts[query] += total(shift) * gain
        for tile in range(block * tiles, (block + 1) * tiles):
            _multiply(side, work, data, tile, across, _STRIPS, ahead)
            for query in range(work.queries):
                for m in range(0, STRIP, LANES):
                    sums = out + query * pitch + tile * STRIP + m
                    store(sums, load(sums) + _product(work, query, m))


@inlined
def unrotate(side: Record, values: Floats) -> None:
    hadamard(values, side.width, side.rotation_block)
    for channel in range(0, side.width, LANES):
        store(values + channel, load(values + channel) * load(as_floats(side.signs) + channel))
