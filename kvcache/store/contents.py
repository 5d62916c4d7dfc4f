"""A layer's store as named arrays, a bounded piece at a time. `docs/snapshots.md` defines them."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import NamedTuple

import torch
from msgspec import Struct
from torch import Tensor

from kvcache.formats.layout import PAGE
from kvcache.spec import LayerSpec
from kvcache.store.body import Page
from kvcache.store.layer import LayerStore, Row
from kvcache.store.padding import Gaps, real_tokens

_FIELDS = ("k", "v", "energy")
Read = Callable[[str, slice], Tensor]  # part of a named array, along its first axis


class Array(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: Iterator[Tensor]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class SavedRow(Struct):
    tokens: int
    pages: tuple[int, int]  # the start and the stop of the numbers of its pages
    ring_start: int
    gaps: Gaps

    def exact(self, spec: LayerSpec) -> tuple[range, range]:
        """The rest of the ring holds what was cut, or never written, and stays out of the file."""
        return range(min(spec.sinks, self.tokens)), range(max(self.ring_start, spec.sinks), self.tokens)


class SavedLayer(Struct):
    seen: int
    rows: list[SavedRow]


def describe(store: LayerStore) -> SavedLayer:
    rows = [
        SavedRow(row.tokens, (row.sealed - _run(pages, row.sealed), row.sealed), row.ring_start, row.gaps)
        for row, pages in zip(store.rows, store.body.rows, strict=True)
    ]
    return SavedLayer(store.seen, rows)


def _run(pages: dict[int, Page], stop: int) -> int:
    """How many pages lead up to `stop` without a hole. Any before a hole have expired."""
    return next(count for count in range(len(pages) + 1) if stop - count - 1 not in pages)


def arrays(store: LayerStore, saved: SavedLayer) -> Iterator[Array]:
    """A page that rows share is there once."""
    spec, body, together = store.spec, store.body, store.tile // PAGE
    listed = [body.rows[index][number] for index, row in enumerate(saved.rows) for number in range(*row.pages)]
    places = {page: place for place, page in enumerate(dict.fromkeys(listed))}
    table, distinct = torch.tensor([places[page] for page in listed], dtype=torch.int64, device="cpu"), list(places)
    yield Array("table", table.dtype, table.shape, iter([table]))
    pieces = (body.fetch(distinct[at : at + together]) for at in range(0, len(distinct), together))
    yield Array("pages", torch.uint8, (len(distinct), spec.slot_bytes), pieces)
    if body.twins:
        twins = (body.fetch([page.twin]) for page in distinct)
        yield Array("twins", torch.uint8, (len(distinct), body.twins.slot_bytes), twins)
    parts = list(_exact_parts(store, saved))
    for index, (name, field) in enumerate(zip(_FIELDS, store.ring.fields, strict=False)):
        shape = sum(part[index].shape[0] for part in parts), spec.kv_heads, field.shape[3]
        yield Array(name, field.dtype, shape, iter([part[index] for part in parts]))


def _exact_parts(store: LayerStore, saved: SavedLayer) -> Iterator[list[Tensor]]:
    """Views of the ring's fields as [tokens, KV heads, width], in the order in which they are saved."""
    for index, row in enumerate(saved.rows):
        for positions in row.exact(store.spec):
            for at in positions[:: store.tile]:
                for views in store.ring.views(slice(index, index + 1), at, min(at + store.tile, positions.stop)):
                    yield [view[0].transpose(0, 1) for view in views]


def load(store: LayerStore, saved: SavedLayer, read: Read) -> None:
    """Fills an empty store. Raises ValueError if the parts do not fit together, as kernels would trust them."""
    if len(saved.rows) != store.batch or not all(_sound(store.spec, saved.seen, row) for row in saved.rows):
        raise ValueError("its rows' counts disagree")
    _load_pages(store, saved.rows, read)
    at = 0
    for part in _exact_parts(store, saved):
        tokens = slice(at, at := at + len(part[0]))
        for name, view in zip(_FIELDS, part, strict=False):
            view.copy_(_shaped(read(name, tokens), view.shape, view.dtype))
    store.assume(saved.seen, [Row(row.tokens, row.pages[1], row.ring_start, row.gaps) for row in saved.rows])


def _sound(spec: LayerSpec, seen: int, row: SavedRow) -> bool:
    start, stop = row.pages
    counted = 0 <= row.tokens == real_tokens(row.gaps, seen) and row.tokens - row.ring_start <= spec.ring_slots
    covered = start <= spec.window_start(row.tokens - 1) // PAGE
    return counted and covered and 0 <= start <= stop and spec.body_pages(row.tokens - 1) <= stop <= row.tokens // PAGE


def _load_pages(store: LayerStore, rows: Sequence[SavedRow], read: Read) -> None:
    body, together = store.body, store.tile // PAGE
    listed = [(index, number) for index, row in enumerate(rows) for number in range(*row.pages)]
    table = _shaped(read("table", slice(len(listed))), (len(listed),), torch.int64).tolist()
    pages = dict[int, Page]()
    entries = [(row, pages.setdefault(place, Page(number))) for (row, number), place in zip(listed, table, strict=True)]
    if list(pages) != list(range(len(pages))) or listed != [(row, page.number) for row, page in entries]:
        raise ValueError("its page table is out of order")
    body.reserve(len(pages), max(len(range(*row.pages)) for row in rows))
    body.add(entries)
    for at in range(0, len(pages), together):
        some = [pages[place] for place in range(at, min(at + together, len(pages)))]
        part = slice(at, at + len(some))
        body.write(some, _shaped(read("pages", part), (len(some), body.slot_bytes), torch.uint8))
        if body.twins:
            shape = len(some), body.twins.slot_bytes
            body.write([page.twin for page in some], _shaped(read("twins", part), shape, torch.uint8))


def _shaped(x: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if x.shape != shape or x.dtype != dtype:
        raise ValueError(f"it has {x.dtype} {list(x.shape)} where {dtype} {list(shape)} belongs")
    return x
