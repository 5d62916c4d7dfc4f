"""The search of the Gaussian row formats: a row is coded at several gains, and keeps the codes that point closest.

Values are first put in fine cells. A table then gives a cell's level at every gain, so the search is one sum of
table rows, and makes no copy of the values for each gain.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from kvcache.formats.table import Format
from kvcache.sizes import power_of_two

# By bits: the spacing of even levels that has the least squared error on a unit Gaussian.
GAUSSIAN_STEP = {2: 0.9957, 3: 0.5860, 4: 0.3352, 5: 0.1881, 6: 0.1041, 8: 0.0308}
# At 4 bits, three gains take 7% off the squared error of one, and six take 9% off.
_EVEN_GAINS = (0.875, 1.03125, 1.1875)
_UNEVEN_GAINS = (0.8125, 0.90625, 1.0, 1.09375, 1.1875, 1.28125)
_SPAN = 10  # deviations that the cells cover. At any gain, the outer levels lie within.
_CELLS_A_LEVEL, _MOST_CELLS = 64, 4096


class Grid(NamedTuple):
    """A value of x deviations lies in the cell `x * density + cells / 2`."""

    cells: int
    density: float
    gains: tuple[float, ...]

    @classmethod
    def of(cls, fmt: Format) -> "Grid":
        cells = min(_CELLS_A_LEVEL << fmt.bits, _MOST_CELLS)
        return cls(cells, cells / _SPAN, _UNEVEN_GAINS if fmt.book else _EVEN_GAINS)

    @property
    def pitch(self) -> int:
        """The columns of a table: one for each gain, and padding so that a GPU reads a row in one load."""
        return power_of_two(len(self.gains))


class Tables(NamedTuple):
    """Each has a row for each cell."""

    codes: Tensor  # uint8: of the nearest level at each gain
    levels: Tensor  # float16, which holds them exactly
    terms: Tensor  # float32: each of those levels squared, and then each times the cell's middle


@functools.cache
@torch.inference_mode(False)
def tables(fmt: Format, device: torch.device) -> Tables:
    grid, deviation = Grid.of(fmt), fmt.book.deviation if fmt.book else 1 / GAUSSIAN_STEP[fmt.bits]
    exact = functools.partial(torch.tensor, dtype=torch.float32, device="cpu")
    book = exact(fmt.book.levels if fmt.book else [code - fmt.zero for code in range(2**fmt.bits)])
    middles = (exact(range(grid.cells))[:, None] + (1 - grid.cells) / 2) / grid.density
    gains = exact([*grid.gains, *[0] * (grid.pitch - len(grid.gains))])
    codes = torch.bucketize(middles * gains * deviation, (book[1:] + book[:-1]) / 2, out_int32=True)
    levels = book[codes[:, : len(grid.gains)]]
    found = codes.to(torch.uint8), book.half()[codes], torch.cat([levels.square(), levels * middles], 1)
    return Tables(*(table.to(device) for table in found))


def search(fmt: Format, x: Tensor, norm: Tensor) -> Tensor:
    """For each value, its int32 place in the flattened `codes` and `levels`. `norm` is that of each row."""
    grid, width = Grid.of(fmt), x.shape[-1]
    cells = (x * (width**0.5 * grid.density / norm)).add_(grid.cells / 2).int().clamp_(0, grid.cells - 1)
    squares, overlaps = embedding_bag(cells.view(-1, width), tables(fmt, x.device).terms, mode="sum").chunk(2, 1)
    best = (overlaps * squares.rsqrt()).argmax(1).int().view(norm.shape)
    return torch.add(best, cells, alpha=grid.pitch, out=cells)
