"""The inner loop over packed codes. A tile is [m, k] for K and V alike: see formats/planes.py."""

from collections.abc import Callable
from typing import Any

from kvcache.formats.layout import PAGE, STRIP
from kvcache.kernels.cpu import native
from kvcache.kernels.cpu.jit.blocking import AT_ONCE, in_blocks
from kvcache.kernels.cpu.jit.compiler import inlined
from kvcache.kernels.cpu.jit.lookup import table_reader
from kvcache.kernels.cpu.jit.memory import Bytes, Ints, as_ints, prefetch
from kvcache.kernels.cpu.jit.vectors import LANES, Vector, dot_pairs, load, load_words, registers, store

_PAIRS = STRIP // 2  # along k, in one tile
_HALF_TILE = LANES * STRIP // 8  # bytes for each bit of a plane
_MOST_KEPT = 4  # tiles whose codes the first queries leave unpacked for the rest
_KEPT = _MOST_KEPT * _PAIRS * 2  # their vectors
# The halves of a tile that are multiplied at once. It takes 8 registers of sums to hide the latency of a product.
_HALVES = 2 if "+avx512bw" in native.host()[1] else 1
_SUMS = AT_ONCE * _HALVES


@inlined
def _lowest_pair(words: Vector, bits: int) -> Vector:
    return words & ((1 << bits) - 1) * 0x10001


def _products(fetch: Callable[..., Any], unpack: Callable[..., Vector]) -> Callable[[int, tuple], None]:
    """`fetch(source, eighth, half)` covers 8 adjacent k for 16 values of m, and `unpack(fetched, n)` gives pair n."""

    @in_blocks
    def multiply(first: int, count: int, source: Any, tiles: int, factors: Ints, out: Ints) -> None:
        sums = as_ints(registers(_SUMS))
        for start in range(0, 2, _HALVES):
            for i in range(count * _HALVES):
                store(sums + i * LANES, 0)
            for eighth in range(4 * tiles):
                for half in range(_HALVES):
                    fetched = fetch(source, eighth, start + half)
                    for n in range(4):
                        codes = unpack(fetched, n)
                        for i in range(count):
                            pair = factors[(first + i) * tiles * _PAIRS + 4 * eighth + n]
                            at = sums + (i * _HALVES + half) * LANES
                            store(at, dot_pairs(codes, pair, load(at)))
            for i in range(count * _HALVES):
                store(out + (first + i // _HALVES) * STRIP + (start + i % _HALVES) * LANES, load(sums + i * LANES))

    return multiply


@inlined
def _place(kept: Ints, eighth: int, half: int) -> Ints:
    return kept + (8 * eighth + 4 * half) * LANES


@inlined
def _kept(place: Ints, n: int) -> Vector:
    return load(place + n * LANES)


def tile_reader(planes: tuple[int, ...], table: bytes) -> Callable[..., None]:
    """If there is a `table`, a code stands for its entry."""
    assert len(planes) <= 2
    low_bits, high_bits, has_high = planes[0], planes[-1], len(planes) == 2
    look_up = table_reader(table)

    @inlined
    def fetch(source: tuple[Bytes, Bytes, int, int, Ints], eighth: int, half: int) -> tuple[Vector, Vector, Ints]:
        low, high, step, ahead, kept = source
        at, c = (2 * (eighth >> 2) * step + half) * _HALF_TILE, eighth & 3
        prefetch(low + ahead + (at + c * _HALF_TILE // 4) * low_bits)
        low_words = high_words = load_words(low + (at + 4 * c) * low_bits, low_bits)
        if has_high:
            prefetch(high + ahead + (at + c * _HALF_TILE // 4) * high_bits)
            high_words = load_words(high + (at + 4 * c) * high_bits, high_bits)
        return low_words, high_words, _place(kept, eighth, half)

    @inlined
    def unpack(fetched: tuple[Vector, Vector, Ints], n: int) -> Vector:
        codes = _lowest_pair(fetched[0] >> n * low_bits, low_bits)
        if has_high:
            codes |= _lowest_pair(fetched[1] >> n * high_bits, high_bits) << low_bits
        return look_up(codes)

    @inlined
    def unpack_and_keep(fetched: tuple[Vector, Vector, Ints], n: int) -> Vector:
        codes = unpack(fetched, n)
        store(fetched[2] + n * LANES, codes)
        return codes

    alone, keeping, from_kept = _products(fetch, unpack), _products(fetch, unpack_and_keep), _products(_place, _kept)

    def multiply_tiles(
        codes: Bytes, width: int, start: int, step: int, tiles: int, ahead: int, queries: int, factors: Ints, out: Ints
    ) -> None:
        """`out[query, m]` is the sum of `code[m, k] * factors[query, k]`, over `tiles` that lie `step` apart.

        It prefetches the same tiles of the page that lies `ahead` bytes on.
        """
        low = codes + 2 * start * _HALF_TILE * low_bits
        high = codes + PAGE * width // 8 * low_bits + 2 * start * _HALF_TILE * high_bits
        kept = as_ints(registers(_KEPT))
        if queries <= AT_ONCE or tiles > _MOST_KEPT:
            alone(queries, ((low, high, step, ahead, kept), tiles, factors, out))
        else:
            keeping(AT_ONCE, ((low, high, step, ahead, kept), tiles, factors, out))
            from_kept(queries - AT_ONCE, (kept, tiles, factors + AT_ONCE * tiles * _PAIRS, out + AT_ONCE * STRIP))

    return multiply_tiles
