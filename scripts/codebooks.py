"""Derives the levels of kvcache/formats/books.py from the Gaussian, and prints them as that file has them."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np
import torch
from torch import Tensor

from kvcache.formats import Format
from kvcache.formats.books import CURVE_UNIT, Curve, Table

LARGEST = 127
WINDOWS = {2: 8, 3: 9}  # of the trellises, by the bits of a code


def _cells(levels: Tensor) -> tuple[Tensor, Tensor]:
    """The mass and the first moment of a unit Gaussian, over the values that lie nearest to each level."""
    far = torch.full_like(levels[..., :1], 20)
    edges = torch.cat([-far, (levels[..., 1:] + levels[..., :-1]) / 2, far], -1)
    return torch.special.ndtr(edges).diff(), -(-edges.square() / 2).exp().diff() / math.sqrt(2 * math.pi)


def squared_error(levels: Tensor) -> Tensor:
    mass, moment = _cells(levels)
    return 1 + (levels.square() * mass - 2 * levels * moment).sum(-1)


def lloyd_max(bits: int) -> Tensor:
    levels = torch.linspace(-2, 2, 2**bits, dtype=torch.float64)
    for _ in range(2 * 4**bits + 100):
        mass, moment = _cells(levels)
        levels = moment / mass
    return levels


def _fit(books: list[tuple[int, ...]], bits: int) -> tuple[int, float]:
    """Which of the books has the least error on a Gaussian, and on one of what deviation."""
    levels, ideal = torch.tensor(books, dtype=torch.float64), lloyd_max(bits)
    scale = (levels @ ideal / levels.square().sum(1))[:, None]
    for _ in range(100):
        mass, moment = _cells(levels * scale)
        scale = (levels * moment).sum(1, keepdim=True) / (levels.square() * mass).sum(1, keepdim=True)
    best = int(squared_error(levels * scale).round(decimals=9).argmin())
    return best, round(1 / scale[best].item(), 1)


def table() -> Table:
    """Lloyd-Max's 16 levels, at the size at which rounding costs least."""
    ideal = lloyd_max(4)
    books = [tuple((ideal * top / ideal[-1]).round().int().tolist()) for top in range(LARGEST, 63, -1)]
    best, deviation = _fit(books, 4)
    return Table(books[best], deviation)


def _short(x: float, digits: int) -> float:
    """`x` with this many significant bits."""
    mantissa, exponent = math.frexp(x)
    return math.ldexp(round(mantissa * 2**digits), exponent - digits)


def _curve(bits: int, top: float, bend: float) -> Curve:
    """The last level is about `top`, and the share `bend` of that comes from the cube."""
    middle = (2**bits - 1) / 2
    slope = _short((top * bend * CURVE_UNIT) ** (1 / 3) / middle, 11 - max(bits, 5))  # so fp16 holds each t
    return Curve(bits, slope, _short((slope * middle) ** 2 * (1 / bend - 1), 8))


def _curves(bits: int) -> Iterator[Curve]:
    for top, bend in product(range(LARGEST, 15, -3), range(5, 60)):
        found = _curve(bits, top, bend / 100)
        if found.levels[-1] <= LARGEST and found.slope / CURVE_UNIT < 2**16:  # a kernel holds that in fp16
            yield found


def curve(bits: int) -> Curve:
    candidates = list({found.levels: found for found in _curves(bits)}.values())
    best, deviation = _fit([found.levels for found in candidates], bits)
    return replace(candidates[best], deviation=deviation)


def trellis(bits: int) -> Curve:
    """Tries every multiplier that keeps a window within 16 bits on a few rows, then shapes for the best on more."""
    rows = torch.from_numpy(np.random.default_rng(0).standard_normal((128, 128), np.float32))

    def book(multiplier: int, bend: float = 0.4, reach: float = 2.4) -> Curve:
        shape = _curve(WINDOWS[bits], 100, bend)
        return replace(shape, multiplier=multiplier, deviation=round(max(shape.levels) / reach, 1))

    def error(candidate: Curve, count: int) -> float:
        coded = Format("candidate", bits, "viterbi", book=candidate).round_trip(rows[:count])
        return (coded - rows[:count]).square().mean().item()

    multipliers = sorted(range(1, 128, 2), key=lambda multiplier: error(book(multiplier), 16))[:8]
    multiplier = min(multipliers, key=lambda multiplier: error(book(multiplier), 128))
    shapes = product((0.3, 0.4, 0.5), (2.2, 2.4, 2.6, 2.8))
    return min((book(multiplier, *shape) for shape in shapes), key=lambda candidate: error(candidate, 128))


def _source(found: Curve) -> str:
    slope, linear = (
        f"{n} / 2**{d.bit_length() - 1}" for n, d in map(float.as_integer_ratio, (found.slope, found.linear))
    )
    multiplier = f", multiplier={found.multiplier}" * (found.multiplier > 1)
    return f"Curve({found.bits}, {slope}, {linear}, deviation={found.deviation}{multiplier})"


def source() -> str:
    lloyd = table()
    lines = [f"LLOYD_MAX_4 = Table({lloyd.levels}, deviation={lloyd.deviation})"]
    for name, derive, sizes in ("CURVES", curve, (2, 3, 4, 5)), ("TRELLISES", trellis, WINDOWS):
        lines += [f"{name} = {{", *(f"    {bits}: {_source(derive(bits))}," for bits in sizes), "}"]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(source(), end="")
