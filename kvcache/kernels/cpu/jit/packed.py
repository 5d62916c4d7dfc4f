"""The inner loop over packed codes. A tile is [m, k] for K and V alike: see formats/planes.py."""

from collections.abc import Callable

from kvcache.formats.layout import PAGE, STRIP
from kvcache.kernels.cpu.jit.blocking import AT_ONCE, in_blocks
from kvcache.kernels.cpu.jit.compiler import inlined
from kvcache.kernels.cpu.jit.lookup import table_reader
from kvcache.kernels.cpu.jit.memory import Bytes, Ints, as_ints, prefetch
from kvcache.kernels.cpu.jit.vectors import LANES, Vector, dot_pairs, load, load_words, registers, store

_PAIRS = STRIP // 2  # along k, in one tile
_HALF_TILE = LANES * STRIP // 8  # bytes for each bit of a plane


@inlined
def _lowest_pair(words: Vector, bits: int) -> Vector:
    return words & ((1 << bits) - 1) * 0x10001


def tile_reader(planes: tuple[int, ...], table: bytes) -> Callable[..., None]:
    """If there is a `table`, a code stands for its entry."""
    assert len(planes) <= 2
    low_bits, high_bits, has_high = planes[0], planes[-1], len(planes) == 2
    look_up = table_reader(table)

    @in_blocks
    def multiply(
        first: int, count: int, low: Bytes, high: Bytes, step: int, tiles: int, ahead: int, factors: Ints, out: Ints
    ) -> None:
        sums = as_ints(registers(AT_ONCE))
        for half in range(2):
            for i in range(count):
                store(sums + i * LANES, 0)
            for eighth in range(4 * tiles):
                tile, c = eighth >> 2, eighth & 3
                at = (2 * tile * step + half) * _HALF_TILE
                prefetch(low + ahead + (at + c * _HALF_TILE // 4) * low_bits)
                low_words = high_words = load_words(low + (at + 4 * c) * low_bits, low_bits)
                if has_high:
                    prefetch(high + ahead + (at + c * _HALF_TILE // 4) * high_bits)
                    high_words = load_words(high + (at + 4 * c) * high_bits, high_bits)
                for k in range(4):
                    codes = _lowest_pair(low_words >> k * low_bits, low_bits)
                    if has_high:
                        codes |= _lowest_pair(high_words >> k * high_bits, high_bits) << low_bits
                    codes = look_up(codes)
                    for i in range(count):
                        pair = factors[(first + i) * tiles * _PAIRS + 4 * eighth + k]
                        store(sums + i * LANES, dot_pairs(codes, pair, load(sums + i * LANES)))
            for i in range(count):
                store(out + (first + i) * STRIP + half * LANES, load(sums + i * LANES))

    def multiply_tiles(
        codes: Bytes, width: int, start: int, step: int, tiles: int, ahead: int, queries: int, factors: Ints, out: Ints
    ) -> None:
        """`out[query, m]` is the sum of `code[m, k] * factors[query, k]`, over `tiles` that lie `step` apart.

        It prefetches the same tiles of the page that lies `ahead` bytes on.
        """
        low = codes + 2 * start * _HALF_TILE * low_bits
        high = codes + PAGE * width // 8 * low_bits + 2 * start * _HALF_TILE * high_bits
        multiply(queries, (low, high, step, tiles, ahead, factors, out))

    return multiply_tiles
