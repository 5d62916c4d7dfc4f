"""A layer's stored tokens as tensors, at most a tile at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kvcache.formats import pages
from kvcache.formats.layout import PAGE
from kvcache.sizes import ceil_div
from kvcache.spec import LayerSpec
from kvcache.store.body import Body, Page
from kvcache.store.ring import Ring
from kvcache.store.tokens import Span

Sealed = Callable[[int, int, int], Iterable[Span]]  # a row's tokens, from a start to a stop


class Reader(NamedTuple):
    spec: LayerSpec
    ring: Ring
    body: Body
    codec: pages.Codec
    dtype: torch.dtype
    tile: int

    def visible(self, row: int, count: int, position: int, sealed: Sealed | None = None) -> Iterator[Span]:
        """Those of a row's `count` tokens that the query at `position` sees, oldest first.

        `sealed` reads those of the body. By default it is `best`.
        """
        spec = self.spec
        start, exact = spec.window_start(position), spec.body_pages(position) * PAGE
        yield from self._exact(row, 0, min(spec.sinks, count))
        yield from (sealed or self.best)(row, start, exact)
        yield from self._exact(row, max(start, exact), count)

    def decoded(self, row: int, start: int, stop: int, exactly: bool = True) -> Iterator[Span]:
        """Sealed tokens, from their codes. Unless `exactly`, they may be rounded to the cache's dtype."""
        layout, heads, decode = self.spec.layout, self.spec.kv_heads, pages.decode if exactly else self.codec.unpack
        for at, some, wanted in self._tiles(row, start, stop):
            data = self.body.fetch(some).view(-1, heads, layout.nbytes).transpose(0, 1).flatten(0, 1)
            k, v = (x.view(1, heads, -1, x.shape[-1])[:, :, wanted] for x in decode(layout, data))
            yield self._span(at, k, v)

    def picked(self, row: int, start: int, marked: Tensor) -> Span:
        """The exact rows that a [KV heads, tokens] mask marks, from `start` on. Only they leave the host."""
        marked, found = marked.cpu(), []
        heads, positions = marked.nonzero().T + torch.tensor([[0], [start]], device="cpu")
        order = positions.argsort(stable=True)
        heads, positions = heads[order], positions[order]
        for number in (positions // PAGE).unique().tolist():
            slot, here = self.body.rows[row][number].twin.slot, positions // PAGE == number
            found.append(self._twin_rows(slot.slab[slot.place])[0, heads[here], positions[here] % PAGE])
        layout = self.spec.layout
        rows = torch.zeros(*marked.shape, layout.k.width + layout.v.width, dtype=self.dtype, device=self.body.device)
        if found:
            rows[heads, positions - start] = torch.cat(found).to(self.body.device)
        return self._span(start, rows[None], rows[None, ..., layout.k.width :])

    def _exact(self, row: int, start: int, stop: int) -> Iterator[Span]:
        for at in range(start, stop, self.tile):
            views = self.ring.views(slice(row, row + 1), at, min(at + self.tile, stop))
            k, v = (torch.cat([fields[index] for fields in views], 2) for index in (0, 1))
            yield self._span(at, k, v)

    def best(self, row: int, start: int, stop: int) -> Iterator[Span]:
        """Sealed tokens, as well as they are known."""
        return self._from_twins(row, start, stop) if self.spec.refine else self.decoded(row, start, stop, exactly=False)

    def _from_twins(self, row: int, start: int, stop: int) -> Iterator[Span]:
        for at, some, wanted in self._tiles(row, start, stop):
            rows = self._twin_rows(self.body.fetch([page.twin for page in some]))
            rows = rows.transpose(0, 1).flatten(1, 2)[None, :, wanted]
            yield self._span(at, rows, rows[..., self.spec.layout.k.width :])

    def _twin_rows(self, data: Tensor) -> Tensor:
        """Bytes to [pages, KV heads, PAGE, K's width + V's width]."""
        layout = self.spec.layout
        return data.view(self.dtype).view(-1, self.spec.kv_heads, PAGE, layout.k.width + layout.v.width)

    def _tiles(self, row: int, start: int, stop: int) -> Iterator[tuple[int, list[Page], slice]]:
        """Each tile's first position, its pages, and which of their tokens are wanted."""
        for first in pages_of(range(start, stop))[:: self.tile // PAGE]:
            at = first * PAGE
            some = [self.body.rows[row][number] for number in pages_of(range(at, min(at + self.tile, stop)))]
            yield max(at, start), some, slice(max(start - at, 0), stop - at)

    def _span(self, start: int, k: Tensor, v: Tensor) -> Span:
        return Span(start, k[..., : self.spec.layout.k.dim], v[..., : self.spec.layout.v.dim])


def pages_of(positions: range) -> range:
    """The pages that hold any of them."""
    return range(positions.start // PAGE, ceil_div(positions.stop, PAGE) if positions else 0)
