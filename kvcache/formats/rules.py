"""How codes and scales are chosen. One function a rule; each takes float32 [..., values that share a scale]."""

import functools
from bisect import bisect_right
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from kvcache.formats import gains, trellis
from kvcache.formats.books import Book
from kvcache.formats.table import Format

LEAST_NORM = torch.finfo(torch.float32).tiny ** 0.5
_REACH = 256  # in halves of a level's unit: no midpoint between levels lies further from 0


class Coded(NamedTuple):
    """The fields that `Format` names. Those that a format lacks are None."""

    codes: Tensor
    scales: Tensor
    offsets: Tensor | None = None
    starts: Tensor | None = None  # see trellis.py
    columns: Tensor | None = None


class _Tables(NamedTuple):
    levels: Tensor
    nearest_code: Tensor  # by cell: see `_cells`
    nearest_level: Tensor


@functools.cache
@torch.inference_mode(False)
def _tables(book: Book, device: torch.device) -> _Tables:
    levels = book.levels
    midpoints = [low + high for low, high in pairwise(levels)]
    codes = [bisect_right(midpoints, cell) for cell in range(-_REACH, _REACH)]
    columns = levels, codes, [levels[code] for code in codes]
    return _Tables(*(torch.tensor(column, dtype=torch.float32, device=device) for column in columns))


def _cells(x: Tensor) -> Tensor:
    """Levels are whole, so all of a cell half a unit wide has the same nearest level. A lookup beats a search."""
    return (x * 2).floor_().nan_to_num_().clamp_(-_REACH, _REACH - 1).int().add_(_REACH)


def _look_up(table: Tensor, index: Tensor) -> Tensor:
    return table.index_select(0, index.flatten().int()).view(index.shape)


def levels_of(fmt: Format, codes: Tensor, starts: Tensor | None = None) -> Tensor:
    """float32."""
    if fmt.book is None:
        return codes.float().sub_(fmt.zero)
    if starts is not None:
        codes = trellis.windows(codes, starts, fmt.bits, fmt.start_bits)
    return _look_up(_tables(fmt.book, codes.device).levels, codes)


def _reciprocal(scale: Tensor) -> Tensor:
    return scale.reciprocal().nan_to_num_(posinf=0, neginf=0)


def _norm(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_min_(LEAST_NORM)


def _unbiased(x: Tensor, levels: Tensor, norm: Tensor) -> Tensor:
    """|x|^2 / <x, levels> leaves scores unbiased, where the least-squares scale would shrink them all."""
    return norm * _reciprocal(levels.mul_(x).sum(-1, keepdim=True) / norm)


def _largest(x: Tensor) -> Tensor:
    return x.gather(-1, x.abs().argmax(-1, keepdim=True))


def _signed_peak(x: Tensor, fmt: Format) -> Coded:
    scale = _largest(x) / -fmt.zero
    return Coded((x * _reciprocal(scale)).add_(fmt.zero + 0.5).clamp_(0, 2 * fmt.zero - 1), scale)


def _peak(x: Tensor, fmt: Format) -> Coded:
    size = x.abs()
    scale = size.amax(-1, keepdim=True) / (fmt.zero - 1)
    doubled = size.mul_(2 * _reciprocal(scale)).floor_()  # adding 0.5 instead would round 0.49999997 up
    return Coded(doubled.mul_(0.5).ceil_().copysign_(x).add_(fmt.zero), scale)


def _range(x: Tensor, fmt: Format) -> Coded:
    (low, high), top = x.aminmax(dim=-1, keepdim=True), 2**fmt.bits - 1
    scale = (high - low) / top
    return Coded((x - low).mul_(_reciprocal(scale)).add_(0.5).clamp_max_(top), scale, low)


def _refitted(x: Tensor, fmt: Format) -> Coded:
    assert fmt.book
    tables, scale = _tables(fmt.book, x.device), _largest(x) / fmt.book.levels[0]
    x = x * _reciprocal(scale)
    cells = _cells(x)
    products = _look_up(tables.nearest_level, cells).mul_(x)
    fit = x.square_().mul_(products).sum(-1, keepdim=True) * _reciprocal(products.square_().sum(-1, keepdim=True))
    return Coded(_look_up(tables.nearest_code, cells), scale * fit)


def _row_peak(x: Tensor, fmt: Format) -> Coded:
    codes = (x * (fmt.zero * _reciprocal(x.abs().amax(-1, keepdim=True)))).floor_().add_(fmt.zero + 0.5)
    return Coded(codes.clamp_(0, 2 * fmt.zero), _unbiased(x, codes - fmt.zero, _norm(x)))


def _gaussian(x: Tensor, fmt: Format) -> Coded:
    tables, norm = gains.tables(fmt, x.device), _norm(x)
    places = gains.search(fmt, x, norm)
    scales = _unbiased(x, _look_up(tables.levels.view(-1), places).float(), norm)
    return Coded(_look_up(tables.codes.view(-1), places), scales)


def _viterbi(x: Tensor, fmt: Format) -> Coded:
    assert fmt.book
    norm = _norm(x)
    targets = (x * (x.shape[-1] ** 0.5 * fmt.book.deviation / norm)).round_().flatten(0, -2)
    codes, starts = trellis.search(targets, _tables(fmt.book, x.device).levels, fmt.bits)
    del targets
    codes, starts = codes.view(x.shape), starts.view(*x.shape[:-1], 1)
    return Coded(codes, _unbiased(x, levels_of(fmt, codes, starts), norm), starts=starts)


RULES: dict[str, Callable[[Tensor, Format], Coded]] = {
    "signed_peak": _signed_peak,
    "peak": _peak,
    "range": _range,
    "refitted": _refitted,
    "row_peak": _row_peak,
    "gaussian": _gaussian,
    "viterbi": _viterbi,
}
