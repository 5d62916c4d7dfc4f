"""The launch shape of the decode kernel. It follows the geometry and the GPU, and never a length or a tier."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import Self

from kvcache.formats.layout import PAGE, STRIP, PageLayout, Side
from kvcache.kernels import refine
from kvcache.kernels.call import most_quads
from kvcache.sizes import ceil_div, round_up
from kvcache.spec import DECODE_TOKENS, LayerSpec

_BLOCKS_PER_SM = 2
# Warps a block, by the registers that each thread may then have. More warps hide more latency.
_WARPS = {128: 8, 168: 6, 255: 4}
_BASE_REGISTERS = 44  # addresses, ranges and temporaries, as fitted to ptxas's reports
_TRELLIS_REGISTERS = 6
_REFINE_REGISTERS = 32  # rows on their way from the host, and one that is being rotated
_MOST_SPLITS = 64  # one block merges them all
_FEW_SPLITS = 16
_WAVES = 4
_TEAM = PAGE // STRIP  # the warps of an invariant block: one for each strip of a page
_EXACT_COST = 4  # as in job.cuh
_BALANCED_AT = 65_536  # tokens: an invariant split cannot follow the length, so it is fair to the ring at this one


def _strip_registers(side: Side) -> int:
    """A packed strip is loaded whole. Plain rows are loaded as they are used, about half a strip at once."""
    fmt, tiles = side.format, side.width // STRIP
    if not fmt.quantized:
        return tiles * fmt.bits // 2
    fields = side.scales_per_row * (1 + side.token_offsets) + tiles * (fmt.columns and not side.is_key)
    return tiles * fmt.bits + 2 * fields + _TRELLIS_REGISTERS * bool(fmt.start_bits)


def _token_queries(spec: LayerSpec) -> int:
    return round_up(spec.group, 4) if spec.refine else spec.group


@dataclass(frozen=True)
class Variant:
    """What a kernel is compiled for."""

    layout: PageLayout
    quads: int  # of queries, in one block
    warps: int
    ahead: bool  # whether a packed strip waits in registers
    blocks_per_sm: int = _BLOCKS_PER_SM
    invariant: bool = False
    token_quads: int = 0  # with `refine`, those that each new token has to itself
    stage: int = refine.WHOLE

    @classmethod
    def of(cls, layout: PageLayout, queries: int, token_quads: int = 0) -> Self:
        width = max(layout.k.width, layout.v.width)
        unit = max(token_quads, 1)
        needed = ceil_div(queries, 4 * unit)
        quads = unit * ceil_div(needed, ceil_div(needed, most_quads(layout) // unit))
        working = _BASE_REGISTERS + ceil_div(quads, 2) * layout.v.width // 4 + 16 * quads
        working += _REFINE_REGISTERS * bool(token_quads)
        held = _strip_registers(layout.k) + _strip_registers(layout.v)
        ahead = working + held <= max(_WARPS)
        registers = min((limit for limit in _WARPS if working + held <= limit), default=max(_WARPS))
        return cls(
            layout, quads, min(_WARPS[registers], 8 if quads * width <= 256 else 4), ahead, token_quads=token_quads
        )

    @classmethod
    def serving(cls, spec: LayerSpec, tokens: int) -> Self:
        """An invariant one has as many warps on an SM as the usual one, in blocks of one size for any `tokens`.

        `refine` takes it too: picked rows come in runs, which it spreads over many warps.
        """
        usual = cls.of(spec.layout, _token_queries(spec) * tokens, _token_queries(spec) // 4 if spec.refine else 0)
        if not (spec.invariant or spec.refine):
            return usual
        return replace(usual, warps=_TEAM, blocks_per_sm=usual.warps * usual.blocks_per_sm // _TEAM, invariant=True)

    @property
    def partial_bytes(self) -> int:
        """`sizeof(Partial)`."""
        return 16 * self.quads * (self.layout.v.width + 2)


def _blocks(spec: LayerSpec, variant: Variant, tokens: int) -> int:
    return spec.kv_heads * ceil_div(_token_queries(spec) * tokens, 4 * variant.quads)


def dealt_splits(spec: LayerSpec, sms: int) -> tuple[int, int]:
    """An invariant kernel's splits of the exact tokens and of the body. For one token of one row they make one wave."""
    variant = Variant.serving(spec, 1)
    splits = min(max(sms * variant.blocks_per_sm // _blocks(spec, variant, 1), _FEW_SPLITS), 2 * _MOST_SPLITS)
    exact = spec.sink_slots + min(spec.tail + PAGE, spec.window)
    packed = max(min(spec.window - spec.tail, _BALANCED_AT), 0)
    fair = round((splits - 1) * _EXACT_COST * exact / (_EXACT_COST * exact + packed))
    exact_splits = max(min(fair, ceil_div(exact, PAGE)), 1)
    return exact_splits, min(splits - exact_splits, max(spec.window_pages, 1))


def grid(spec: LayerSpec, variant: Variant, rows: int, tokens: int, sms: int) -> tuple[int, int, int]:
    """(splits, KV heads x query blocks, rows)."""
    blocks, wave = _blocks(spec, variant, tokens), sms * variant.blocks_per_sm
    if variant.invariant:
        # The merge allows a block for each split, or _TEAM that take them in turn. Few blocks start and store less,
        # so they are chosen unless they would leave much of their last wave idle.
        few, splits = _TEAM * blocks * rows, sum(dealt_splits(spec, sms))
        full = few >= min(0.9 * round_up(few, wave), (_WAVES - 1) * wave)
        return min(splits, _TEAM) if full else splits, blocks, rows
    splits = wave // (blocks * rows)
    if splits < _FEW_SPLITS:  # one wave of so few would leave SMs idle, so make several, and a split for the ring
        splits = ceil_div(_WAVES * wave, blocks * rows) + 1
    return min(splits, _MOST_SPLITS), blocks, rows


def scratch_parts(specs: Sequence[LayerSpec], batch: int, sms: int) -> tuple[int, int]:
    """The most bytes that any launch needs for partial results, and for counters. It serves the batch or one row."""
    partials = counters = 0
    for spec, tokens, rows in product(set(specs), range(1, DECODE_TOKENS + 1), {1, batch}):
        variant = Variant.serving(spec, tokens)
        shape = grid(spec, variant, rows, tokens, sms)
        partials, counters = (
            max(partials, prod(shape) * variant.partial_bytes),
            max(counters, 4 * (shape[1] + 1) * rows),
        )
    return partials, counters


def scratch_bytes(specs: Sequence[LayerSpec], batch: int, sms: int) -> int:
    return sum(scratch_parts(specs, batch, sms))
