"""What one layer is, and which tokens its queries read from where. Positions count a row's real tokens."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from kvcache.formats.layout import PAGE, STRIP, PageLayout
from kvcache.sizes import ceil_div, round_up

DECODE_TOKENS = 16  # a call with more new tokens than this is a prefill
_STAGGER = 3  # steps between one layer's seal and the next's
LARGEST_HEAD = 576
ENDLESS = 1 << 30  # the most tokens in a row, as kernels count in 32 bits; the window of a layer that has none


def dtype_name(dtype: object) -> str:
    """Such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class LayerSpec:
    q_heads: int
    kv_heads: int
    layout: PageLayout
    tail: int
    sinks: int
    rollback: int
    window: int = ENDLESS
    invariant: bool = False  # whether a query's bits may depend on nothing but its own sequence
    refine: float = 0.0  # the share of the body that a query reads again, from exact rows on the host
    lead: int = field(default=0, compare=False)  # it seals a page this many tokens before a query first reads it

    def staggered(self, layers_after: int) -> Self:
        """With a lead of its own, so that no one step has to seal for every layer.

        The page must be whole by then, and in a window it must need no further slot.
        """
        room = min(self.tail, PAGE) - DECODE_TOKENS
        if self.window < ENDLESS:
            room = min(room, self.window_pages and -self._window_tokens % PAGE)
        return replace(self, lead=_STAGGER * layers_after % (max(room, 0) + 1))

    @cached_property
    def group(self) -> int:
        return self.q_heads // self.kv_heads

    @cached_property
    def slot_bytes(self) -> int:
        """One page of each KV head: the unit that is allocated, addressed and spilled."""
        return self.kv_heads * self.layout.nbytes

    def twin_bytes(self, itemsize: int) -> int:
        """The exact rows of one slot, which `refine` keeps: [KV heads, PAGE, K's width + V's width]."""
        return self.kv_heads * PAGE * (self.layout.k.width + self.layout.v.width) * itemsize if self.refine else 0

    @cached_property
    def sink_slots(self) -> int:
        return round_up(self.sinks, STRIP)

    @cached_property
    def ring_slots(self) -> int:
        """Enough for the tail, a page that is filling, a rollback, and a decode step that may fail."""
        return round_up(self.tail + PAGE + self.rollback + DECODE_TOKENS, STRIP)

    def subject(self, batch: int, dtype: object) -> str:
        """All that a probe's result depends on, the machine aside."""
        k, v = self.layout.k, self.layout.v
        heads = f"{self.q_heads}/{self.kv_heads} heads of {k.dim}/{v.dim}"
        exact = f"tail {self.tail}+{self.sinks}" + ", invariant" * self.invariant + ", refined" * bool(self.refine)
        return f"{k.format.name}/{v.format.name}, {heads}, {dtype_name(dtype)}, batch {batch}, {exact}"

    def body_pages(self, position: int) -> int:
        """The query at `position` reads the pages before this one from the body, and all later tokens exactly."""
        return max(position - self.tail, 0) // PAGE

    def reach(self, pages: int) -> int:
        """The first position whose query needs more than `pages` sealed pages."""
        return (pages + 1) * PAGE + self.tail

    def window_start(self, position: int) -> int:
        """The oldest token, sinks aside, that the query at `position` sees."""
        return max(position - self.window + 1, self.sinks)

    def sealed_pages(self, length: int) -> int:
        """How many pages of a row of `length` tokens have been sealed, with any that have expired."""
        return self.body_pages(length - 1 + self.lead)

    def stored_pages(self, length: int) -> int:
        """How many sealed pages a row of `length` tokens has, but for one that is sealed ahead."""
        return max(self.body_pages(length - 1) - self.oldest_page(length), 0)

    @property
    def _window_tokens(self) -> int:
        return self.window + self.rollback + DECODE_TOKENS - self.tail

    @cached_property
    def window_pages(self) -> int:
        """The most pages that a row holds at once."""
        return max(ceil_div(self._window_tokens, PAGE), 0)

    def held_pages(self, length: int) -> int:
        """The slots that a row of `length` tokens has been given, whether it came by a prompt or by decoding."""
        return min(self.sealed_pages(length), self.window_pages)

    def oldest_page(self, length: int) -> int:
        """The first page that a row of `length` tokens may still read, even after a rollback."""
        return self.window_start(length - 1 - self.rollback) // PAGE
