"""One layer's tokens, and their passage from the ring into the body."""

from collections.abc import Sequence
from itertools import groupby, takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from kvcache.errors import InputError
from kvcache.formats import pages
from kvcache.formats.layout import PAGE
from kvcache.spec import DECODE_TOKENS, ENDLESS, LayerSpec
from kvcache.stopwatch import timed
from kvcache.store import padding, sealing
from kvcache.store.body import Body, Page, PageId
from kvcache.store.padding import Gaps
from kvcache.store.reader import Reader, pages_of
from kvcache.store.ring import Ring
from kvcache.store.table import upload
from kvcache.store.tiers import Pool, Tier, empty
from kvcache.store.tokens import Arrivals, narrow


class Mark(NamedTuple):
    """A state to go back to."""

    seen: int
    counts: list[int]
    tokens: int  # the ring slots that what follows may overwrite
    # Copies of what a prefill may overwrite: the ring, and the pages that it pushes out of a window.
    ring: list[Tensor] | None = None
    pages: Sequence[tuple[int, Page, list[Tensor]]] = ()  # with any twin's


class Cut(NamedTuple):
    length: int
    counts: list[int]
    spans: list[tuple[int, int, list[Tensor]]]  # for the ring: a row, a position and the fields from there on


class Row(NamedTuple):
    """What a store knows of a row, beside its tokens."""

    tokens: int
    sealed: int  # pages, with those that have expired
    ring_start: int  # the oldest position that the ring holds, sinks aside
    gaps: Gaps
    floor: int = ENDLESS  # see `retain`


class LayerStore:
    """Methods that take `rows` expect a slice with both ends given. `tile` bounds the tokens coded at once."""

    def __init__(
        self,
        spec: LayerSpec,
        batch: int,
        dtype: torch.dtype,
        tile: int,
        vram: Tier,
        host: Tier,
        twins: Tier,
        codec: pages.Codec,
    ) -> None:
        self.spec, self.batch, self.dtype, self.device, self.tile = spec, batch, dtype, vram.device, tile
        self._codec = codec
        self.ring = Ring(spec, batch, dtype, self.device)
        twin_pool = Pool(twins, spec.twin_bytes(dtype.itemsize)) if spec.refine else None
        self.body = Body(batch, spec.slot_bytes, vram, host, twin_pool)
        self.reader = Reader(spec, self.ring, self.body, codec, dtype, tile)
        self.gaps: list[Gaps] = [()] * batch
        self.seen = 0  # tokens a row, padding included
        self.counts = [0] * batch  # real tokens. The list is replaced, never edited, so a mark can keep it.
        self.lengths = empty((batch,), torch.int64, self.device).zero_()  # the same, for kernels
        self._ready_until = 0  # `seen` may reach this with no sealing
        self._aside = self.device if vram.limit is None else "cpu"  # for copies, which a budget has no room for
        self._sealed = [0] * batch
        self._ring_start = [0] * batch  # as of the last cut, the oldest position still in the ring
        self._floor = [ENDLESS] * batch
        self._allow(self._sealed, always=True)

    @property
    def rows(self) -> list[Row]:
        self._note_overwritten(self.counts)
        return list(map(Row, self.counts, self._sealed, self._ring_start, self.gaps, self._floor))

    def assume(self, seen: int, rows: Sequence[Row]) -> None:
        """Takes on the state of rows whose tokens it has been given."""
        counts, sealed, self._ring_start, self.gaps, self._floor = map(list, zip(*rows, strict=True))
        self._count(seen, counts, sealed)

    def catch_up(self, lengths: Sequence[int]) -> None:
        """Counts the tokens that a graph's replays have added to every row. It drops any that only some rows got."""
        added = min(length - count for length, count in zip(lengths, self.counts, strict=True))
        self._note_overwritten(lengths)
        self._count(self.seen + added, [count + added for count in self.counts], self._sealed, always=True)

    def reserve(self, tokens: int) -> None:
        """Allocates now for rows of this length."""
        count = self.spec.held_pages(tokens)
        self.body.reserve(sum(max(count - len(pages), 0) for pages in self.body.rows), count)

    def retain(self, on: bool) -> None:
        """While it is on, nothing expires that a cut back to the length at which it came on would need."""
        self._floor = list(map(min, self._floor, self.counts)) if on else [ENDLESS] * self.batch

    def expire(self) -> None:
        """Frees the pages that have left the window."""
        for row, count in enumerate(self.counts):
            self.body.drop(row, self._expired(row, count))

    def _oldest_page(self, row: int, length: int) -> int:
        return self.spec.oldest_page(min(length, self._floor[row]))

    def _expired(self, row: int, length: int) -> list[int]:
        return list(takewhile(self._oldest_page(row, length).__gt__, self.body.rows[row]))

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
        self._ready_until = self.seen + min(room) - self.spec.lead

    def ready(self, tokens: int) -> bool:
        """Whether it can decode this many with no sealing."""
        return self.seen + tokens <= self._ready_until

    @property
    def pages_ahead(self) -> int:
        """Those that are sealed, but that no query has read yet."""
        pairs = zip(self._sealed, self.counts, self.body.rows, strict=True)
        return sum(number in pages for stop, n, pages in pairs for number in range(self.spec.body_pages(n - 1), stop))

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

    def mark(self, tokens: int) -> Mark:
        """The present state, which `restore` can bring back after an append of `tokens`."""
        if not self.seen:
            return Mark(0, self.counts, 0)
        if tokens <= DECODE_TOKENS:
            return Mark(self.seen, self.counts, tokens)
        ring = [field.to(self._aside, copy=True) for field in self.ring.fields]
        leaving = [
            (row, self.body.rows[row][number])
            for row, count in enumerate(self.counts)
            for number in self._expired(row, count + tokens)
        ]
        copies = {page: self._copies(page) for page in {page for _, page in leaving}}
        return Mark(self.seen, self.counts, tokens, ring, [(row, page, copies[page]) for row, page in leaving])

    def restore(self, mark: Mark) -> None:
        if mark.ring is None:
            self._note_overwritten([count + mark.tokens for count in mark.counts])
        else:
            for field, saved in zip(self.ring.fields, mark.ring, strict=True):
                field.copy_(saved)
        self._rewind(mark.seen, mark.counts)
        body, oldest = self.body, [self._oldest_page(row, count) for row, count in enumerate(mark.counts)]
        gone = [(row, page) for row, page, _ in mark.pages if oldest[row] <= page.number not in body.rows[row]]
        copies = {page: data for _, page, data in mark.pages}
        blank = {page: copies[page] for _, page in gone if not page.bodies}
        body.reserve(len(blank), 0)
        body.add(gone)  # even with none, this publishes a spill that was cut short
        body.rows = [dict(sorted(pages.items())) for pages in body.rows]
        for page, (data, *twin) in blank.items():
            body.write([page], data)
            if twin:
                body.write([page.twin], *twin)

    def recall(self, length: int) -> Cut:
        """The part of a cut that can fail. It changes nothing.

        Tokens that must be exact after the cut, but have left the ring, come back from the body.
        """
        spec, counts, spans = self.spec, [padding.real_tokens(gaps, length) for gaps in self.gaps], []
        for row, count in enumerate(counts):
            body, lost = range(spec.window_start(count - 1), spec.body_pages(count - 1) * PAGE), self._lost(row, count)
            if spec.window < ENDLESS and any(n not in self.body.rows[row] for n in (*pages_of(body), *pages_of(lost))):
                raise InputError(
                    f"Cannot cut back to {length} tokens: what a window of {spec.window} would see there has been "
                    f"freed. Raise `rollback` (now {spec.rollback}) to keep more, or call reset()."
                )
            for span in self.reader.best(row, lost.start, lost.stop):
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

    def note_overwritten(self, tokens: int) -> None:
        """The ring is about to get this many tokens that will not be counted."""
        self._note_overwritten([count + tokens for count in self.counts])

    def _copies(self, page: Page) -> list[Tensor]:
        twin = [self.body.fetch([page.twin]).cpu()] if self.spec.refine else []
        return [self.body.fetch([page]).to(self._aside), *twin]

    def _lost(self, row: int, count: int) -> range:
        """The positions that a row cut to `count` reads exactly, but the ring no longer holds."""
        start = max(self.spec.body_pages(count - 1) * PAGE, self.spec.oldest_page(count) * PAGE, self.spec.sinks)
        return range(start, min(count, max(self._ring_start[row], self.counts[row] - self.spec.ring_slots)))

    def _note_overwritten(self, counts: Sequence[int]) -> None:
        pairs = zip(self._ring_start, counts, strict=True)
        self._ring_start = [max(start, count - self.spec.ring_slots) for start, count in pairs]

    def _rewind(self, seen: int, counts: list[int]) -> None:
        pages = self.body.pages
        sealed = [min(old, self.spec.sealed_pages(count)) for old, count in zip(self._sealed, counts, strict=True)]
        for row, keep in enumerate(sealed):
            self.body.drop(row, sorted(takewhile(keep.__le__, reversed(self.body.rows[row]))))
        if self.body.pages != pages:
            self.body.promote()
        self.gaps = [padding.before(gaps, seen) for gaps in self.gaps]
        self._count(seen, counts, sealed)

    def _count(self, seen: int, counts: list[int], sealed: list[int], always: bool = False) -> None:
        upload(self.lengths, counts)
        self.seen, self.counts = seen, counts
        self._allow(sealed, always)
        self.settle()

    def _allow(self, sealed: list[int], always: bool = False) -> None:
        if always or sealed != self._sealed:
            self.body.table.allow([min(self.spec.reach(pages), ENDLESS) for pages in sealed])
            self._sealed = sealed

    @timed("seal")
    def _seal(self, rows: slice, lengths: Sequence[int], new: Arrivals | None) -> None:
        """Seals the pages that rows of these lengths have in their bodies. `new` has the tokens past the ring's."""
        spec, fresh, stops, span, wanted = self.spec, list[PageId](), [], 0, 0
        for row, length in enumerate(lengths, rows.start):
            # `new` has been attended already, so what it pushes out of the window is never sealed.
            arrived = self.counts[row] if new is None else length
            oldest = self._oldest_page(row, arrived)
            stops.append(max(self._sealed[row], min(spec.sealed_pages(length), arrived // PAGE)))
            fresh += [(row, number) for number in range(max(self._sealed[row], oldest), stops[-1])]
            span = max(span, stops[-1] - oldest)
            wanted += spec.held_pages(length) - len(self.body.rows[row])
        self.body.reserve(max(len(fresh), wanted), span)
        if fresh:
            blank = [Page(number) for _, number in fresh]
            self.body.add([(row, page) for (row, _), page in zip(fresh, blank, strict=True)])
            together = 1 if spec.invariant else self.tile // PAGE  # torch orders its sums by the shape of the batch
            for at in range(0, len(fresh), together):
                parts = self._tokens_of(fresh[at : at + together], rows.start, new)
                sealing.fill(spec, self._codec, self.body, blank[at : at + together], parts)
        self._allow([*self._sealed[: rows.start], *stops, *self._sealed[rows.stop :]])

    def _tokens_of(self, batch: Sequence[PageId], first_row: int, new: Arrivals | None) -> list[list[Tensor]]:
        spec, parts = self.spec, []
        for row, members in groupby(batch, key=lambda page: page[0]):
            numbers, count = [number for _, number in members], self.counts[row]
            start, stop = numbers[0] * PAGE, (numbers[-1] + 1) * PAGE
            parts += self.ring.views(slice(row, row + 1), start, min(stop, count))
            if new is not None and stop > count:
                tokens = slice(max(start - count, 0), stop - count)
                parts.append(new.part(slice(row - first_row, row - first_row + 1), tokens).fields(spec))
        return parts
