"""Where each part of a page lies. `docs/formats.md` draws it."""

from dataclasses import dataclass
from functools import cached_property

from kvcache.formats.table import BLOCK, Format
from kvcache.sizes import round_up

PAGE = 128  # tokens
STRIP = 32  # codes lie in square tiles: a strip of this many tokens, by this many channels
TRAILER = 128  # holds two exponents, and keeps pages aligned to cache lines


@dataclass(frozen=True)
class Side:
    """The K or the V part of a page. Offsets count bytes from the start of that part."""

    format: Format
    dim: int
    is_key: bool

    @cached_property
    def width(self) -> int:
        """The channels stored: `dim`, padded with zeros to whole tiles."""
        return round_up(self.dim, STRIP)

    @cached_property
    def conditioned(self) -> bool:
        return self.is_key and self.signed

    @cached_property
    def signed(self) -> bool:
        """Whether its rotation has random signs."""
        return self.format.quantized and not self.format.columns

    @cached_property
    def transposed(self) -> bool:
        """Whether the format's rows are channels, and its columns tokens."""
        return self.is_key and self.format.columns

    @cached_property
    def token_offsets(self) -> bool:
        return self.format.offset and not self.transposed

    @cached_property
    def scales_per_row(self) -> int:
        if not self.format.quantized:
            return 0
        return self.width // BLOCK if self.format.blockwise else 1

    @cached_property
    def scales_at(self) -> int:
        return PAGE * self.width * self.format.bits // 8

    @cached_property
    def offsets_at(self) -> int:
        return self.scales_at + 2 * PAGE * self.scales_per_row

    @cached_property
    def starts_at(self) -> int:
        return self.offsets_at + 2 * PAGE * self.scales_per_row * self.token_offsets

    @cached_property
    def statistics_at(self) -> int:
        """What each channel has: a mean and a balance, a scale and an offset, or a column's scale."""
        return self.starts_at + PAGE * bool(self.format.start_bits)

    @cached_property
    def nbytes(self) -> int:
        statistics = 2 if self.is_key and self.format.quantized else int(self.format.columns)
        return self.statistics_at + 2 * self.width * statistics

    @cached_property
    def bits_a_value(self) -> float:
        """With scales, statistics, padding and half of the trailer."""
        return 8 * (self.nbytes + TRAILER / 2) / (PAGE * self.dim)


@dataclass(frozen=True)
class PageLayout:
    """A page is its K part, its V part and the trailer."""

    k: Side
    v: Side

    @classmethod
    def of(cls, k: Format, v: Format, k_dim: int, v_dim: int) -> "PageLayout":
        return cls(Side(k, k_dim, is_key=True), Side(v, v_dim, is_key=False))

    @property
    def quantized(self) -> bool:
        """On both sides."""
        return self.k.format.quantized and self.v.format.quantized

    @cached_property
    def trailer_at(self) -> int:
        return self.k.nbytes + self.v.nbytes

    @cached_property
    def nbytes(self) -> int:
        return self.trailer_at + TRAILER
