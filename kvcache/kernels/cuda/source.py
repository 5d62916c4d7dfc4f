"""The text of one variant of the decode kernel."""

from importlib import resources

import numpy as np
import torch

from kvcache.formats.conditioning import sign_bits
from kvcache.formats.layout import STRIP, Side
from kvcache.kernels.cuda.shapes import Variant
from kvcache.spec import dtype_name

OPTIONS = ("--std=c++17",)
_LIBRARY = ("numbers.cuh", "call.cuh", "tile.cuh", "readers.cuh", "rotation.cuh")
_KERNEL = ("queries.cuh", "softmax.cuh", "merge.cuh", "decode.cu")


def _text(*names: str) -> str:
    folder = resources.files(__package__)
    return "".join(f'#line 1 "{name}"\n{(folder / name).read_text(encoding="utf-8")}' for name in names)


def _constants(prefix: str, **values: int) -> str:
    return f"{prefix}constexpr int {', '.join(f'{name} = {int(value)}' for name, value in values.items())};\n"


def _side(letter: str, side: Side) -> str:
    low, high = (*side.format.planes, 0, 0)[:2]
    fields = _constants(
        "static ",
        IS_KEY=side.is_key,
        DIM=side.dim,
        TILES=side.width // STRIP,
        LOW=low,
        HIGH=high,
        TWICE_ZERO=round(2 * side.format.zero),
        SCALES=side.scales_per_row,
        SCALES_AT=side.scales_at,
        STATISTICS_AT=side.statistics_at,
        BYTES=side.nbytes,
    )
    reader = "Packed<" if side.format.quantized else f"Plain<{side.format.rule}, "
    return f"struct {letter}Side {{ {fields}}};\nusing {letter}Page = {reader}{letter}Side>;\n"


def hardware() -> str:
    return _text("ptx.cuh")


def portable(variant: Variant, dtype: torch.dtype) -> str:
    """All that follows `hardware()`."""
    layout = variant.layout
    signs = np.frombuffer(sign_bits(max(layout.k.width, layout.v.width)), "<u4")
    shape = {name.upper(): value for name, value in vars(variant).items() if name != "layout"}
    return "".join(
        [
            _constants("", **shape, PAGE_BYTES=layout.nbytes, TRAILER_AT=layout.trailer_at),
            f"#define SIGN_WORDS {', '.join(f'{word:#x}u' for word in signs)}\n",
            _text(*_LIBRARY),
            f"using Real = {dtype_name(dtype)};\n",
            _side("K", layout.k),
            _side("V", layout.v),
            _text(*_KERNEL),
        ]
    )
