"""One layer's tokens, and their passage from the ring into the body."""

from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from kvcache.errors import InputError
from kvcache.formats import pages
from kvcache.formats.layout import PAGE
from kvcache.sizes import ceil_div
from kvcache.spec import DECODE_TOKENS, ENDLESS, LayerSpec
from kvcache.stopwatch import timed
from kvcache.store.body import Body, PageId
from kvcache.store.padding import Padding
from kvcache.store.ring import Ring
from kvcache.store.table import upload
from kvcache.store.tiers import Tier, empty
from kvcache.store.tokens import Arrivals, Span, narrow


class Mark(NamedTuple):
    """A state to go back to."""

    seen: int
    counts: list[int]
    tokens: int  # the ring slots that what follows may overwrite
    # Copies of what a prefill may overwrite: the ring, and the pages that it pushes out of a window.
    ring: list[Tensor] | None = None
    pages: Sequence[tuple[PageId, Tensor]] = ()


class Cut(NamedTuple):
    length: int
    counts: list[int]
    spans: list[tuple[int, int, list[Tensor]]]  # for the ring: a row, a position and the fields from there on


class LayerStore:
    """Methods that take `rows` expect a slice with both ends given. `tile` bounds the tokens coded at once."""

    def __init__(self, spec: LayerSpec, batch: int, dtype: torch.dtype, tile: int, vram: Tier, host: Tier) -> None:
        self.spec, self.batch, self.dtype, self.device, self.tile = spec, batch, dtype, vram.device, tile
        self.ring = Ring(spec, batch, dtype, self.device)
        self.body = Body(batch, spec.slot_bytes, vram, host)
        self.padding = Padding(batch)
        self.seen = 0  # tokens a row, padding included
        self.counts = [0] * batch  # real tokens. The list is replaced, never edited, so a mark can keep it.
        self.lengths = empty((batch,), torch.int64, self.device).zero_()  # the same, for kernels
        self.ready_until = 0  # `seen` may reach this with no sealing
        self._aside = self.device if vram.limit is None else "cpu"  # for copies, which a budget has no room for
        self._sealed = [0] * batch
        self._ring_start = [0] * batch  # as of the last cut, the oldest position still in the ring

    def reserve(self, tokens: int) -> None:
        """Allocates now for rows of this length."""
        count = self.spec.held_pages(tokens)
        self.body.reserve(count * self.batch, count)

    def expire(self) -> None:
        """Frees the pages that have left the window."""
        for row, count in enumerate(self.counts):
            self.body.drop(row, self._expired(row, count))

    def _expired(self, row: int, length: int) -> list[int]:
        return list(takewhile(self.spec.oldest_page(length).__gt__, self.body.rows[row]))

    def prepare(self, rows: slice, tokens: int) -> int:
        """Seals what the next `tokens` queries read. Returns how many of them it could prepare for.

        That is fewer only if a page that they read holds tokens that have yet to arrive.
        """
        spec, counts = self.spec, self.counts[rows]
        tokens = min(tokens, *(spec.reach(count // PAGE) - count for count in counts))
        self._seal(rows, [count + tokens for count in counts], None)
        return tokens

    def settle(self) -> None:
        """Works out how long decoding can now go on by itself."""
        room = (self.spec.reach(sealed) - count for sealed, count in zip(self._sealed, self.counts, strict=True))
        self.ready_until = self.seen + min(room)

    def advance(self, rows: slice, tokens: int) -> None:
        """Counts tokens that are in the ring, and in `lengths`, already."""
        counts = self.counts.copy()
        counts[rows] = [count + tokens for count in counts[rows]]
        self.counts = counts

    @timed("append")
    def extend(self, rows: slice, new: Arrivals) -> None:
        """Appends any number of tokens to rows of equal length."""
        spec, start, tokens = self.spec, self.counts[rows.start], new.length
        if tokens > DECODE_TOKENS:  # the mark has copies, so the new window can take the old one's slots
            for row in range(rows.start, rows.stop):
                self.body.drop(row, self._expired(row, start + tokens))
        self._seal(rows, [start + tokens] * len(new.k), new)
        sinks = min(max(spec.sinks - start, 0), tokens)
        together = max(self.tile // min(tokens, spec.ring_slots), 1)
        for first, stop in ((0, sinks), (max(sinks, tokens - spec.ring_slots), tokens)):
            for at in range(first, stop, self.tile):
                for row in range(0, len(new.k), together):
                    part = new.part(slice(row, row + together), slice(at, min(at + self.tile, stop)))
                    target = slice(rows.start + row, rows.start + row + len(part.k))
                    self.ring.write(target, start + at, part.fields(spec))
        self.lengths[rows] += tokens
        self.advance(rows, tokens)

    def visible(self, row: int, position: int) -> Iterator[Span]:
        """The stored tokens that the query at `position` sees, oldest first, at most a tile at a time."""
        spec, count = self.spec, self.counts[row]
        start, exact = spec.window_start(position), spec.body_pages(position) * PAGE
        yield from self._exact(row, 0, min(spec.sinks, count))
        yield from self._decoded(row, start, exact)
        yield from self._exact(row, max(start, exact), count)

    def mark(self, tokens: int) -> Mark:
        """The present state, which `restore` can bring back after an append of `tokens`."""
        if not self.seen:
            return Mark(0, self.counts, 0)
        if tokens <= DECODE_TOKENS:
            return Mark(self.seen, self.counts, tokens)
        ring = [field.to(self._aside, copy=True) for field in self.ring.fields]
        leaving = [(row, n) for row, count in enumerate(self.counts) for n in self._expired(row, count + tokens)]
        saved = [((row, n), self.body.fetch(row, range(n, n + 1)).to(self._aside)) for row, n in leaving]
        return Mark(self.seen, self.counts, tokens, ring, saved)

    def restore(self, mark: Mark) -> None:
        if mark.ring is None:
            self._note_overwritten([count + mark.tokens for count in mark.counts])
        else:
            for field, saved in zip(self.ring.fields, mark.ring, strict=True):
                field.copy_(saved)
        self._rewind(mark.seen, mark.counts)
        oldest = [self.spec.oldest_page(count) for count in mark.counts]
        gone = {(row, n): data for (row, n), data in mark.pages if n >= oldest[row] and n not in self.body.rows[row]}
        self.body.add(list(gone))  # even with none, this publishes a spill that was cut short
        for page, data in gone.items():
            self.body.write([page], data)

    def recall(self, length: int) -> Cut:
        """The part of a cut that can fail. It changes nothing.

        Tokens that must be exact after the cut, but have left the ring, come back from the body.
        """
        spec, counts, spans = self.spec, self.padding.real_tokens(length), []
        for row, count in enumerate(counts):
            body, lost = range(spec.window_start(count - 1), spec.body_pages(count - 1) * PAGE), self._lost(row, count)
            if spec.window < ENDLESS and any(n not in self.body.rows[row] for n in (*_pages(body), *_pages(lost))):
                raise InputError(
                    f"Cannot cut back to {length} tokens: what a window of {spec.window} would see there has been "
                    f"freed. Raise `rollback` (now {spec.rollback}) to keep more, or call reset()."
                )
            for span in self._decoded(row, lost.start, lost.stop):
                new = Arrivals(None, narrow(span.k, self.dtype), narrow(span.v, self.dtype))
                spans.append((row, span.start, [field.to(self._aside) for field in new.fields(spec)]))
        return Cut(length, counts, spans)

    def cut(self, cut: Cut) -> None:
        """It can be done twice, so one that was interrupted can be finished."""
        self._note_overwritten(self.counts)
        for row, start, fields in cut.spans:
            self.ring.write(slice(row, row + 1), start, fields)
        for row, count in enumerate(cut.counts):
            self._ring_start[row] = min(self._ring_start[row], self._lost(row, count).start)
        self._rewind(cut.length, cut.counts)

    def _lost(self, row: int, count: int) -> range:
        """The positions that a row cut to `count` reads exactly, but the ring no longer holds."""
        start = max(self.spec.body_pages(count - 1) * PAGE, self.spec.sinks)
        return range(start, min(count, max(self._ring_start[row], self.counts[row] - self.spec.ring_slots)))

    def _note_overwritten(self, counts: Sequence[int]) -> None:
        pairs = zip(self._ring_start, counts, strict=True)
        self._ring_start = [max(start, count - self.spec.ring_slots) for start, count in pairs]

    def _rewind(self, seen: int, counts: list[int]) -> None:
        pages = self.body.pages
        for row, count in enumerate(counts):
            self._sealed[row] = keep = min(self._sealed[row], self.spec.body_pages(count - 1))
            self.body.drop(row, sorted(takewhile(keep.__le__, reversed(self.body.rows[row]))))
        if self.body.pages != pages:
            self.body.promote()
            self.body.publish()
        self.padding.cut(seen)
        upload(self.lengths, counts)
        self.seen, self.counts = seen, counts
        self.settle()

    @timed("seal")
    def _seal(self, rows: slice, lengths: Sequence[int], new: Arrivals | None) -> None:
        """Seals the pages that rows of these lengths have in their bodies. `new` has the tokens past the ring's."""
        spec, fresh, stops, span, wanted = self.spec, list[PageId](), [], 0, 0
        for row, length in enumerate(lengths, rows.start):
            # `new` has been attended already, so what it pushes out of the window is never sealed.
            oldest = spec.oldest_page(self.counts[row] if new is None else length)
            stops.append(max(self._sealed[row], spec.body_pages(length - 1)))
            fresh += [(row, number) for number in range(max(self._sealed[row], oldest), stops[-1])]
            span = max(span, stops[-1] - oldest)
            wanted += spec.held_pages(length) - len(self.body.rows[row])
        self.body.reserve(max(len(fresh), wanted), span)
        if fresh:
            self.body.add(fresh)
            together = 1 if spec.invariant else self.tile // PAGE  # torch orders its sums by the shape of the batch
            for at in range(0, len(fresh), together):
                batch = fresh[at : at + together]
                self.body.write(batch, self._encode(batch, rows.start, new))
        self._sealed[rows] = stops

    def _encode(self, batch: Sequence[PageId], first_row: int, new: Arrivals | None) -> Tensor:
        spec, parts = self.spec, []
        for row, members in groupby(batch, key=lambda page: page[0]):
            numbers, count = [number for _, number in members], self.counts[row]
            start, stop = numbers[0] * PAGE, (numbers[-1] + 1) * PAGE
            parts += self.ring.views(slice(row, row + 1), start, min(stop, count))
            if new is not None and stop > count:
                tokens = slice(max(start - count, 0), stop - count)
                parts.append(new.part(slice(row - first_row, row - first_row + 1), tokens).fields(spec))
        k, v, *energy = (_paged(torch.cat(field, 2)) for field in zip(*parts, strict=True))
        del parts
        real = torch.ones(len(batch), spec.kv_heads, PAGE, 1, dtype=torch.bool, device=self.device)
        for index, (_, number) in enumerate(batch):
            if number * PAGE < spec.sinks:
                real[index, :, : spec.sinks - number * PAGE] = False
        return pages.encode(spec.layout, k, v, energy[0] if energy else None, real.flatten(0, 1)).view(len(batch), -1)

    def _exact(self, row: int, start: int, stop: int) -> Iterator[Span]:
        for at in range(start, stop, self.tile):
            views = self.ring.views(slice(row, row + 1), at, min(at + self.tile, stop))
            k, v = (torch.cat([fields[index] for fields in views], 2) for index in (0, 1))
            yield self._span(at, k, v)

    def _decoded(self, row: int, start: int, stop: int) -> Iterator[Span]:
        layout, heads = self.spec.layout, self.spec.kv_heads
        for first in _pages(range(start, stop))[:: self.tile // PAGE]:
            at = first * PAGE
            numbers = _pages(range(at, min(at + self.tile, stop)))
            data = self.body.fetch(row, numbers).view(-1, heads, layout.nbytes).transpose(0, 1).flatten(0, 1)
            wanted = slice(max(start - at, 0), stop - at)
            k, v = (x.view(1, heads, -1, x.shape[-1])[:, :, wanted] for x in pages.decode(layout, data))
            yield self._span(max(at, start), k, v)

    def _span(self, start: int, k: Tensor, v: Tensor) -> Span:
        return Span(start, k[..., : self.spec.layout.k.dim], v[..., : self.spec.layout.v.dim])


def _pages(positions: range) -> range:
    """The pages that hold any of them."""
    return range(positions.start // PAGE, ceil_div(positions.stop, PAGE) if positions else 0)


def _paged(x: Tensor) -> Tensor:
    """[1, heads, tokens, width] to [pages x heads, PAGE, width]."""
    return x[0].unflatten(1, (-1, PAGE)).transpose(0, 1).flatten(0, 1)
