"""Quantized sides to float32 rows, for a prefill: formats/pages.py's `decode`.

A side's reader multiplies a tile by rows of factors. Given the identity, it gives the tile itself.
"""

from collections.abc import Callable

import numpy as np

from kvcache.formats.layout import PAGE, STRIP
from kvcache.kernels.cpu.jit import quantized
from kvcache.kernels.cpu.jit.compiler import inlined
from kvcache.kernels.cpu.jit.elements import load_bfloat16, load_float16
from kvcache.kernels.cpu.jit.memory import (
    Bytes,
    Floats,
    Ints,
    Record,
    as_bytes,
    as_floats,
    as_ints,
    as_longs,
    as_shorts,
    fetch_add,
    invoke,
    record_view,
)
from kvcache.kernels.cpu.jit.vectors import (
    LANES,
    fma,
    gather,
    lane_numbers,
    load,
    registers,
    splat,
    store,
    store_pairs,
    to_float,
    where,
)
from kvcache.kernels.cpu.plan import UNPACKING

_TILE = STRIP * STRIP // LANES  # vectors
_as_unpacking = record_view(UNPACKING)


@inlined
def _read_strip(side: Record, data: Bytes, strip: int, is_key: bool, gain: float, identity: Ints, rows: Floats) -> None:
    """The strip's values, still rotated."""
    codes, scales, middles = as_ints(registers(_TILE)), registers(2), registers(2)
    across = side.width // STRIP
    for tile in range(across):
        invoke(side.page_reader, (data, side.width, strip * across + tile, 1, 1, 0, STRIP, identity, codes))
        for token in range(0, STRIP, LANES):
            at = tile * side.scales_per_row // across * PAGE + strip * STRIP + token
            store(scales + token, load_float16(as_shorts(data + side.scales_at) + at) * gain)
            store(middles + token, quantized.middles(side, data, at) * gain if side.token_offsets else splat(0.0))
        for token in range(STRIP):
            row = rows + token * side.width + tile * STRIP
            for channel in range(0, STRIP, LANES):
                if is_key:
                    found = gather(codes + channel * STRIP + token, STRIP)
                else:
                    found = load(codes + token * STRIP + channel)
                store(row + channel, fma(to_float(found) - side.zero, scales[token], middles[token]))


@inlined
def _restore(side: Record, data: Bytes, row: Floats) -> None:
    mean = as_shorts(data + side.statistics_at)
    for at in range(0, side.width, LANES):
        store(row + at, fma(load(row + at), load_bfloat16(mean + side.width + at), load_bfloat16(mean + at)))


def unpacker() -> Callable[..., None]:
    def unpack_sides(record: int) -> None:
        """Each thread that calls it claims sides until none is left."""
        job, identity = _as_unpacking(record), as_ints(registers(_TILE))
        for at in range(0, STRIP * STRIP, LANES):
            column = lane_numbers() + at % STRIP - at // STRIP
            store_pairs(as_shorts(identity) + at, where(column < 0, 0, where(column < 1, splat(1), 0)))
        while True:
            number, which = divmod(fetch_add(as_longs(record), 1), 2)
            if number >= job.count:
                return
            page, side = as_bytes(job.pages + number * job.page_bytes), job.v if which else job.k
            data, gain = page + which * job.k.nbytes, np.exp2(as_floats(page + job.k.nbytes + job.v.nbytes)[which])
            for strip in range(PAGE // STRIP):
                rows = as_floats(job.v_rows if which else job.k_rows) + (number * PAGE + strip * STRIP) * side.width
                _read_strip(side, data, strip, which == 0, gain, identity, rows)
                for token in range(STRIP):
                    quantized.unrotate(side, rows + token * side.width)
                    if which == 0:
                        _restore(side, data, rows + token * side.width)

    return unpack_sides
