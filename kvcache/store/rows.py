"""Rows that move: within a layer's store, or into another. Their exact tokens are copied and their pages shared."""

from collections.abc import Sequence

from torch import Tensor

from kvcache.store.layer import LayerStore


def reorder(store: LayerStore, order: Sequence[int], on_device: Tensor, scratch: Tensor) -> None:
    """Row i becomes what row `order[i]` was. `on_device` is `order` again. It allocates nothing."""
    rows = store.rows
    store.ring.select(on_device, scratch)
    store.body.adopt([store.body.rows[row] for row in order])
    store.assume(store.seen, [rows[row] for row in order])


def copy(source: LayerStore, order: Sequence[int], target: LayerStore) -> None:
    """Row i of `target`, which is empty, becomes row `order[i]` of `source`."""
    rows = source.rows
    target.body.reserve(0, source.body.table.capacity)
    for new, old in zip(target.ring.fields, source.ring.fields, strict=True):
        for row, chosen in enumerate(order):
            new[row] = old[chosen]
    target.body.adopt([source.body.rows[row] for row in order])
    target.assume(source.seen, [rows[row] for row in order])
