"""The formats, as data. Each route has one reader that these fields drive."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from kvcache.errors import unknown
from kvcache.formats.books import CURVES, IQ4_NL, LLOYD_MAX_4, TRELLISES, Book

if TYPE_CHECKING:
    from torch import Tensor

BLOCK = 32  # channels that share a scale in the ggml formats

# A code is split into planes of 4, 2 or 1 bits, lowest bits first, so that no field straddles a word.
_PLANES = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (4, 4)}

Plain = Literal["float32", "float16", "bfloat16"]
Rule = Literal["signed_peak", "peak", "range", "refitted", "row_peak", "gaussian", "viterbi"]


@dataclass(frozen=True)
class Format:
    """A quantized value is `(level * scale + offset) * column`. A plain one is the torch dtype that `rule` names.

    A level is `code - zero`, unless a `book` gives it. Only encoders look at `rule`.
    """

    name: str
    bits: int
    rule: Plain | Rule
    zero: float = 0
    blockwise: bool = False  # a scale for each BLOCK channels, not one for the row
    offset: bool = False  # one beside each scale
    columns: bool = False  # KVarN: a scale for each column of a page, in place of conditioning and random signs
    book: Book | None = None

    @property
    def planes(self) -> tuple[int, ...]:
        return _PLANES.get(self.bits, ())

    @property
    def quantized(self) -> bool:
        return bool(self.planes)

    @property
    def start_bits(self) -> int:
        """In a trellis, the bits of earlier codes that pick a level along with its own. See trellis.py."""
        return self.book.bits - self.bits if self.book else 0

    def round_trip(self, x: "Tensor") -> "Tensor":
        """`x` after coding and decoding its last axis, with no conditioning or rotation."""
        from kvcache.formats.codes import round_trip  # the table itself needs no torch

        return round_trip(self, x)


FORMATS = {
    entry.name: entry
    for entry in (
        Format("f32", 32, "float32"),
        Format("f16", 16, "float16"),
        Format("bf16", 16, "bfloat16"),
        Format("q8_0", 8, "peak", zero=128, blockwise=True),
        *(Format(f"q{bits}_0", bits, "signed_peak", zero=2 ** (bits - 1), blockwise=True) for bits in (6, 5, 4)),
        *(Format(f"q{bits}_1", bits, "range", blockwise=True, offset=True) for bits in (5, 4)),
        Format("iq4_nl", 4, "refitted", blockwise=True, book=IQ4_NL),
        *(Format(f"int{bits}", bits, "gaussian", zero=(2**bits - 1) / 2) for bits in _PLANES),
        *(Format(f"nl{bits}", bits, "gaussian", book=CURVES[bits]) for bits in (3, 4, 5)),
        *(Format(f"turbo{bits}_0", bits, "gaussian", book=CURVES[bits]) for bits in (2, 3)),
        Format("turbo4_0", 4, "gaussian", book=LLOYD_MAX_4),
        Format("turbo8_0", 8, "row_peak", zero=127.5),
        *(Format(f"turbo{bits}_tcq", bits, "viterbi", book=TRELLISES[bits]) for bits in (2, 3)),
        *(Format(f"kvarn{bits}", bits, "range", offset=True, columns=True) for bits in _PLANES),
    )
}
_ALIASES = {name.removesuffix("_0"): name for name in FORMATS if name.startswith("turbo")}


def canonical(name: str) -> str:
    """The table's spelling of a name, which need not be in it."""
    plain = str(name).strip().lower()
    return _ALIASES.get(plain, plain)


def get(name: str) -> Format:
    """The format of that name, in any case."""
    try:
        return FORMATS[canonical(name)]
    except KeyError:
        raise unknown("format", canonical(name), FORMATS) from None
