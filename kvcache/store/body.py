"""One layer's sealed pages: the newest in VRAM, the oldest on the host.

Rows share pages, and so do a cache and its forks. A page that two caches hold stays where it is, so neither
ever has to tell the other anything. It counts against the budget of each.
With `refine` each page has a *twin*, always on the host, which holds its exact rows and lives as long as it does.
"""

import copy
import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter

import torch
from torch import Tensor

from kvcache import interrupts
from kvcache.errors import CapacityError
from kvcache.sizes import describe, power_of_two
from kvcache.stopwatch import timed
from kvcache.store.table import PageTable, table_bytes
from kvcache.store.tiers import Pool, Slot, Tier

PageId = tuple[int, int]  # (row, page number)

_age = attrgetter("number")  # lower is older


class Page:
    __slots__ = ("bodies", "number", "resident", "slot", "twin")
    slot: Slot
    resident: bool
    twin: "Page"

    def __init__(self, number: int) -> None:
        self.number = number
        self.bodies = 0  # that hold it. With none, it has no slot.

    def release(self) -> None:
        self.bodies -= 1
        if not self.bodies:
            self.slot.give_back()


def runs(slots: Sequence[Slot]) -> Iterator[tuple[slice, Tensor]]:
    """Each stretch of `slots` that is adjacent in memory, and that memory."""
    start = 0
    for stop, slot in enumerate(slots, 1):
        if stop == len(slots) or slots[stop].slab is not slot.slab or slots[stop].place != slot.place + 1:
            yield slice(start, stop), slot.slab[slots[start].place : slot.place + 1]
            start = stop


class Body:
    def __init__(self, batch: int, slot_bytes: int, vram: Tier, host: Tier, twins: Pool | None = None) -> None:
        self.near, self.far = dict[Page, int](), dict[Page, int]()  # by tier, with the number of rows that read each
        self.device, self.slot_bytes = vram.device, slot_bytes
        self.vram, self.host = Pool(vram, slot_bytes), Pool(host, slot_bytes)
        self.twins = twins  # it shares the host's limit
        self.rows: list[dict[int, Page]] = [{} for _ in range(batch)]  # oldest first
        self.table = PageTable(batch, self.device, twins is not None)
        self.vram.overhead = self.table.nbytes
        self.mirror: Mapping[int, int] = {}  # kernels read the slots at these addresses from copies at others
        self.version = 0  # counts changes to the pages
        self._ordered = self.device.type == "cuda"  # whether copies may be queued on the stream

    def __del__(self) -> None:
        for page in (*self.near, *self.far):
            page.release()
            self._count_twin(page, -1)

    @property
    def pages(self) -> int:
        """A shared page counts once for each row that reads it, here and in `host_pages`."""
        return sum(map(len, self.rows))

    @property
    def host_pages(self) -> int:
        return sum(self.far.values())

    @property
    def host_bytes(self) -> int:
        return self.host.held + (self.twins.held if self.twins else 0)

    def reserve(self, count: int, span: int) -> None:
        """Makes sure that `count` more pages fit, and that a row can span `span` pages."""
        if span > self.table.capacity:
            self._grow_table(power_of_two(span))
        if self.twins and (missing := self.twins.reserve(count, self.host.held)):
            raise CapacityError(
                f"The cache is full: a layer needs {describe(missing * self.twins.slot_bytes)} more for the exact rows "
                f"of `refine`. On the host tier, {self.twins.refusal}",
                "Raise `host`, set a `window`, or leave out `refine`",
            )
        self._reserve_host(self.vram.reserve(count))

    @interrupts.deferred()
    def add(self, entries: Sequence[tuple[int, Page]]) -> None:
        """Gives pages to rows. Those with no slot get one, and the oldest spill to make room. Call `reserve` first."""
        new = sorted(dict.fromkeys(page for _, page in entries if not page.bodies), key=_age)
        overflow = max(len(new) - len(self.vram.free), 0)
        spilled = heapq.nsmallest(overflow, (page for page in self.near if self._frees_a_slot(page)), key=_age)
        for page in spilled:
            self._move(page)
        for index, page in enumerate(new):
            page.resident = index >= overflow - len(spilled)
            page.slot = self._pool(page).free.popleft()
            if self.twins:
                page.twin = Page(page.number)
                page.twin.slot = self.twins.free.popleft()
        for row, page in entries:
            self._hold(page)
            self.rows[row][page.number] = page
        self.publish()

    @timed("copy")
    def write(self, pages: Sequence[Page], data: Tensor) -> None:
        if self._ordered and data.is_cpu:  # the CPU writes a host slot at once, ahead of copies that are queued for it
            torch.cuda.current_stream(self.device).synchronize()
        for part, memory in runs([page.slot for page in pages]):
            memory.copy_(data[part], non_blocking=self._ordered and data.is_cuda)

    @timed("copy")
    def fetch(self, pages: Sequence[Page]) -> Tensor:
        """A copy on the device: uint8 [pages, slot bytes]. Like `write`, it takes twins too."""
        data = torch.empty(len(pages), pages[0].slot.slab.shape[1], dtype=torch.uint8, device=self.device)
        for part, memory in runs([page.slot for page in pages]):
            data[part].copy_(memory, non_blocking=self._ordered)
        return data

    def drop(self, row: int, numbers: Sequence[int]) -> None:
        if numbers:
            with interrupts.deferred():
                for number in numbers:
                    self._let_go(self.rows[row].pop(number))

    def adopt(self, rows: Sequence[dict[int, Page]]) -> None:
        """Makes each row read these pages in place of its own. The table must be large enough."""
        changed = [(row, dict(pages)) for row, pages in enumerate(rows) if pages != self.rows[row]]
        if not changed:
            return
        leaving = list[Page]()
        for row, pages in changed:
            old, new = set(self.rows[row].values()), set(pages.values())
            for page in new - old:
                self._hold(page)
            leaving += sorted(old - new, key=_age)
            self.rows[row] = pages
        for page in leaving:
            self._let_go(page)
        self.promote()

    @interrupts.deferred()
    def inherit(self, old: "Body") -> None:
        """Takes over the pools of a body that is at its end, and whose pages it has adopted."""
        for row, pages in enumerate(old.rows):
            old.drop(row, list(pages))
        pools = [(self.vram, old.vram, list(self.near)), (self.host, old.host, list(self.far))]
        if self.twins and old.twins:
            pools.append((self.twins, old.twins, [page.twin for page in (*self.near, *self.far)]))
        for mine, theirs, held in pools:
            theirs.tier, theirs.overhead = mine.tier, mine.overhead
            theirs.borrowed = sum(page.slot.pool() is not theirs for page in held)
        self.vram, self.host, self.twins = old.vram, old.host, old.twins
        self.vram.reserve(len(self.far))
        self.promote()

    @interrupts.deferred()
    def promote(self) -> None:
        """Brings the newest host pages back into any free slots in VRAM, and publishes."""
        for page in heapq.nlargest(len(self.vram.free), (page for page in self.far if page.bodies == 1), key=_age):
            self._move(page)
        self.publish()

    @interrupts.deferred()
    def shrink(self, nbytes: int) -> bool:
        """Spills until no more than this is held in VRAM, the table aside. False if it cannot."""
        while self.vram.held - self.vram.overhead > nbytes:
            borrowed = [page for page in self.near if page.slot.pool() is not self.vram]
            slab = min(self.vram.slabs.values(), key=len, default=None)
            if slab is None and not borrowed:
                return False
            tenants = [page for page in self.near if page.slot.slab is slab] or borrowed[: slab is None]
            self._reserve_host(len(tenants))
            for page in tenants:
                self._move(page)
            self.publish()
            if slab is not None:
                self.vram.release(slab)
        return True

    def publish(self) -> None:
        """Call it after any change that a kernel must see."""
        self.version += 1
        columns = [self.addresses()]
        if self.twins:
            columns.append([(pages, [page.twin.slot.address for page in pages.values()]) for pages in self.rows])
        self.table.publish(*columns)

    def addresses(self) -> list[tuple[Iterable[int], list[int]]]:
        """For each row, the numbers of its pages and where kernels read them."""
        found = [[page.slot.address for page in pages.values()] for pages in self.rows]
        if self.mirror:
            found = [list(map(self.mirror.get, row, row)) for row in found]
        return list(zip(self.rows, found, strict=True))

    def _pool(self, page: Page) -> Pool:
        return self.vram if page.resident else self.host

    def _frees_a_slot(self, page: Page) -> bool:
        return page.bodies == 1 and page.slot.pool() is self.vram

    def _hold(self, page: Page, rows: int = 1) -> None:
        held, pool = self.near if page.resident else self.far, self._pool(page)
        if page not in held:
            page.bodies += 1
            pool.borrowed += page.slot.pool() is not pool
            self._count_twin(page, 1)
        held[page] = held.get(page, 0) + rows

    def _let_go(self, page: Page, rows: int = 1) -> None:
        held, pool = self.near if page.resident else self.far, self._pool(page)
        held[page] -= rows
        if not held[page]:
            del held[page]
            pool.borrowed -= page.slot.pool() is not pool
            page.release()
            self._count_twin(page, -1)

    def _count_twin(self, page: Page, change: int) -> None:
        if self.twins:
            self.twins.borrowed += change * (page.twin.slot.pool() is not self.twins)
            if change > 0:
                page.twin.bodies += 1
            else:
                page.twin.release()

    def _reserve_host(self, count: int) -> None:
        if missing := self.host.reserve(count, self.host_bytes - self.host.held):
            raise CapacityError(
                f"The cache is full: a layer needs {describe(missing * self.slot_bytes)} more. "
                f"In vram, {self.vram.refusal}. On the host tier, {self.host.refusal}",
                "Raise `vram` or `host`, choose narrower formats, or set a `window`",
            )

    @timed("copy")
    def _move(self, page: Page) -> None:
        """To a free slot of the other tier. If another cache holds the page too, this one moves a copy."""
        pool, source = self.host if page.resident else self.vram, page.slot
        pool.free[0].slab[pool.free[0].place].copy_(source.slab[source.place], non_blocking=self._ordered)
        readers = [pages for pages in self.rows if pages.get(page.number) is page]
        self._count_twin(page, 1)  # it stays where it is
        self._let_go(page, len(readers))
        moved = copy.copy(page) if page.bodies else page
        moved.bodies = 0
        moved.slot, moved.resident = pool.free.popleft(), pool is self.vram
        self._hold(moved, len(readers))
        self._count_twin(page, -1)
        for pages in readers:
            pages[page.number] = moved

    def _grow_table(self, capacity: int) -> None:
        """The table counts against the budget too, so a full pool gives up slabs for it."""
        nbytes, limit = table_bytes(capacity, len(self.rows), self.table.refined), self.vram.tier.limit
        if limit is not None and not self.shrink(limit - nbytes):
            extra = describe(nbytes - self.table.nbytes)
            raise CapacityError(f"A layer's page table needs {extra} more of `vram` at this length", "Raise `vram`")
        self.table.resize(capacity)
        self.vram.overhead = nbytes
        self.publish()
