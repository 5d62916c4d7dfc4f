"""The text of one variant of the decode kernel, and the part that all kernels share."""

from collections.abc import Iterable
from importlib import resources

import numpy as np
import torch

from kvcache.formats import Format
from kvcache.formats.books import CURVE_UNIT, Curve, Table
from kvcache.formats.conditioning import sign_bits
from kvcache.formats.layout import STRIP, PageLayout, Side
from kvcache.kernels import refine
from kvcache.kernels.cuda.shapes import Variant
from kvcache.spec import dtype_name

OPTIONS = ("--std=c++17",)
_LIBRARY = ("numbers.cuh", "call.cuh", "tile.cuh", "levels.cuh", "readers.cuh", "rotation.cuh")
_KERNEL = ("queries.cuh", "softmax.cuh", "merge.cuh", "job.cuh", "refine.cuh", "decode.cu")
_STAGES = ("WHOLE", "MEASURING", "COUNTING", "REFINING")


def text(*names: str) -> str:
    folder = resources.files(__package__)
    return "".join(f'#line 1 "{name}"\n{(folder / name).read_text(encoding="utf-8")}' for name in names)


def _words(words: Iterable[int]) -> str:
    return ", ".join(f"{word:#x}u" for word in words)


def constants(prefix: str, **values: float) -> str:
    typed = (
        f"float {name} = {value}" if isinstance(value, float) else f"int {name} = {int(value)}"
        for name, value in values.items()
    )
    return "".join(f"{prefix}constexpr {each};\n" for each in typed)


def _levels(fmt: Format) -> str:
    """Its type in levels.cuh."""
    match fmt.book:
        case Curve(slope=slope, middle=middle, linear=linear, multiplier=multiplier):
            halves = np.array([slope / CURVE_UNIT, -middle, linear], np.float16).view(np.uint16)
            return f"Curve<{_words([*halves, multiplier])}>"
        case Table(levels=levels):
            return f"Table<{_words(np.frombuffer(bytes(map(abs, levels)), '<u4'))}>"
    return f"Even<{round(2 * fmt.zero)}>"


def _side(letter: str, side: Side) -> str:
    low, high = (*side.format.planes, 0, 0)[:2]
    fields = constants(
        "static ",
        IS_KEY=side.is_key,
        DIM=side.dim,
        TILES=side.width // STRIP,
        LOW=low,
        HIGH=high,
        START_BITS=side.format.start_bits,
        CONDITIONED=side.conditioned,
        SIGNED=side.signed,
        HAS_COLUMNS=side.format.columns,
        TOKEN_OFFSETS=side.token_offsets,
        SCALES=side.scales_per_row,
        SCALES_AT=side.scales_at,
        OFFSETS_AT=side.offsets_at,
        STARTS_AT=side.starts_at,
        STATISTICS_AT=side.statistics_at,
        BYTES=side.nbytes,
    )
    fmt, name = side.format, f"{letter}Side"
    reader = f"Packed<{name}, {_levels(fmt)}>" if fmt.quantized else f"Plain<{fmt.rule}, {name}>"
    return f"struct {name} {{ {fields}}};\nusing {letter}Page = {reader};\n"


def _rule() -> str:
    """The constants of kernels/refine.py."""
    whole = {name: value for name, value in vars(refine).items() if name.isupper() and isinstance(value, int)}
    stages = constants("", **{name: whole.pop(name) for name in _STAGES})
    return f"{stages}namespace rule {{ constexpr double FLOOR = {refine.FLOOR}; {constants('', **whole)}}}\n"


def hardware() -> str:
    return text("ptx.cuh")


def library(layout: PageLayout, dtype: torch.dtype) -> str:
    """What reads pages of this layout. It follows `hardware()` and the constant AHEAD."""
    signs = np.frombuffer(sign_bits(max(layout.k.width, layout.v.width)), "<u4")
    return "".join(
        [
            constants("", PAGE_BYTES=layout.nbytes, TRAILER_AT=layout.trailer_at),
            f"#define SIGN_WORDS {_words(signs)}\n",
            text(*_LIBRARY),
            f"using Real = {dtype_name(dtype)};\n",
            _side("K", layout.k),
            _side("V", layout.v),
        ]
    )


def portable(variant: Variant, dtype: torch.dtype) -> str:
    """All of the decode kernel that follows `hardware()`."""
    shape = {name.upper(): value for name, value in vars(variant).items() if name != "layout"}
    return constants("", **shape) + _rule() + library(variant.layout, dtype) + text(*_KERNEL)
