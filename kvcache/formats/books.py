"""Uneven levels, as whole numbers that fit a signed byte. `scripts/codebooks.py` derives all but ggml's.

They are part of the stored format, so never to change.
"""

import struct
from dataclasses import dataclass
from functools import cached_property

CURVE_UNIT = 2.0**-24  # the least fp16 number


def _half(x: float) -> float:
    return struct.unpack("e", struct.pack("e", x))[0]


@dataclass(frozen=True)
class Table:
    """16 levels in order, the first 8 of them negative."""

    levels: tuple[int, ...]
    deviation: float = 0  # of the Gaussian that they fit best
    bits = 4


@dataclass(frozen=True)
class Curve:
    """Levels on the cubic `t * (t * t + linear)`, where `t = slope * point - middle`.

    A GPU computes two in three fp16 instructions. The last gives a subnormal, and so rounds to whole CURVE_UNITs.
    """

    bits: int  # of an index: a code, or the window of a trellis
    slope: float
    linear: float
    deviation: float = 0
    multiplier: int = 1  # an index times this, modulo 2^bits, is its point

    @cached_property
    def middle(self) -> float:
        return _half(self.slope * (2**self.bits - 1) / 2)

    @cached_property
    def levels(self) -> tuple[int, ...]:
        points = (index * self.multiplier % 2**self.bits for index in range(2**self.bits))
        centred = (_half(self.slope * point - self.middle) for point in points)
        return tuple(round(t * _half(t * t + self.linear) / CURVE_UNIT) for t in centred)


Book = Table | Curve

IQ4_NL = Table((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))  # from ggml
LLOYD_MAX_4 = Table((-104, -79, -62, -48, -36, -25, -15, -5, 5, 15, 25, 36, 48, 62, 79, 104), deviation=38.1)
CURVES = {
    2: Curve(2, 63 / 2**14, 201 / 2**19, deviation=26.5),
    3: Curve(3, 3 / 2**10, 165 / 2**19, deviation=33.4),
    4: Curve(4, 5 / 2**12, 49 / 2**18, deviation=15.6),
    5: Curve(5, 15 / 2**14, 79 / 2**18, deviation=38.4),
}
TRELLISES = {
    2: Curve(8, 7 / 2**16, 73 / 2**18, deviation=48.2, multiplier=67),
    3: Curve(9, 1 / 2**14, 255 / 2**20, deviation=48.8, multiplier=61),
}
