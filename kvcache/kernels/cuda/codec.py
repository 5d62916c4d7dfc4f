"""Sealing and unpacking in one launch each, where torch takes a hundred and moves twenty times the bytes."""

from collections.abc import Iterable

import torch
from torch import Tensor

from kvcache.formats import conditioning, gains, pages, rules
from kvcache.formats.layout import PAGE, STRIP, PageLayout, Side
from kvcache.kernels.cuda import source
from kvcache.kernels.cuda.driver import Driver

_SEAL_THREADS = 256  # as in seal.cu


def _grid(side: Side) -> str:
    grid = gains.Grid.of(side.format)
    fields = source.constants(
        "static ", CELLS=grid.cells, DENSITY=grid.density, GAINS=len(grid.gains), PITCH=grid.pitch
    )
    return f"struct {'K' if side.is_key else 'V'}Grid {{ {fields}}};\n"


def _text(layout: PageLayout, dtype: torch.dtype, constants: str, name: str) -> str:
    return source.constants("", AHEAD=False) + source.library(layout, dtype) + constants + source.text(name)


def seal_source(layout: PageLayout, dtype: torch.dtype) -> str:
    constants = source.constants(
        "",
        KEY_FLOOR=conditioning.KEY_FLOOR,
        QUERY_FLOOR=conditioning.QUERY_FLOOR,
        LEAST_SIZE=conditioning.LEAST_SIZE,
        LEAST_NORM=rules.LEAST_NORM,
        SCALE_EXPONENT=pages.SCALE_EXPONENT,
        LEAST_EXPONENT=pages.LEAST_EXPONENT,
    )
    return _text(layout, dtype, constants + _grid(layout.k) + _grid(layout.v), "seal.cu")


def unpack_source(layout: PageLayout, dtype: torch.dtype) -> str:
    return _text(layout, dtype, "", "unpack.cu")


class CudaCodec(pages.Codec):
    """The formats alone decide between a kernel and torch, so a page's bytes never depend on how it came."""

    def __init__(self, driver: Driver, layouts: Iterable[PageLayout], dtype: torch.dtype) -> None:
        self._dtype, self._sealers, self._unpackers = dtype, {}, {}
        for layout in set(layouts):
            if layout.k.format.rule == layout.v.format.rule == "gaussian":
                self._sealers[layout] = driver.compile(seal_source(layout, dtype), "seal")
            if layout.quantized:
                self._unpackers[layout] = driver.compile(unpack_source(layout, dtype), "unpack")

    def encode(self, layout: PageLayout, k: Tensor, v: Tensor, energy: Tensor | None, real: Tensor) -> Tensor:
        if layout not in self._sealers:
            return super().encode(layout, k, v, energy, real)
        assert energy is not None
        assert (k.dtype, v.dtype, energy.dtype) == (self._dtype, self._dtype, torch.bfloat16)
        data = k.new_empty(len(k), layout.nbytes, dtype=torch.uint8)
        k_tables, v_tables = (gains.tables(side.format, k.device) for side in (layout.k, layout.v))
        given = [x.contiguous() for x in (k, v, energy, real)]
        given += [k_tables.codes, k_tables.levels, v_tables.codes, v_tables.levels, data]
        self._sealers[layout]((len(k), 2, 1), (_SEAL_THREADS,), tuple(x.data_ptr() for x in given))
        return data

    def unpack(self, layout: PageLayout, data: Tensor) -> tuple[Tensor, Tensor]:
        if layout not in self._unpackers:
            return super().unpack(layout, data)
        data = data.contiguous()
        k, v = (data.new_empty(len(data), PAGE, side.width, dtype=self._dtype) for side in (layout.k, layout.v))
        self._unpackers[layout]((len(data), PAGE // STRIP, 2), (32,), tuple(x.data_ptr() for x in (data, k, v)))
        return k, v
