"""The tokens that one layer keeps exact: the sinks, and a ring of the newest."""

from collections.abc import Iterator
from math import prod

import torch
from torch import Tensor

from kvcache.spec import LayerSpec
from kvcache.store.tiers import empty


def _fields(spec: LayerSpec, batch: int, dtype: torch.dtype) -> list[tuple[tuple[int, ...], torch.dtype]]:
    k, v = spec.layout.k, spec.layout.v
    kinds = [(k.width, dtype), (v.width, dtype)] + [(k.width, torch.bfloat16)] * k.conditioned
    return [((batch, spec.kv_heads, spec.sink_slots + spec.ring_slots, width), kind) for width, kind in kinds]


def ring_bytes(spec: LayerSpec, batch: int, dtype: torch.dtype) -> int:
    return sum(prod(shape) * kind.itemsize for shape, kind in _fields(spec, batch, dtype))


class Ring:
    """`fields` are K, V and, if K is conditioned, the energy: the mean square of the token's queries over its group.

    Each is [batch, KV heads, slots, width]. A sink has the slot of its position, and any other token
    `sink_slots + position % ring_slots`. Channels past the head size are written as zeros.
    """

    def __init__(self, spec: LayerSpec, batch: int, dtype: torch.dtype, device: torch.device) -> None:
        self.spec = spec
        self.fields = [empty(shape, kind, device) for shape, kind in _fields(spec, batch, dtype)]

    def _stretches(self, start: int, stop: int) -> Iterator[tuple[slice, slice]]:
        """Runs of positions that have adjacent slots, as (offsets from `start`, slots)."""
        spec, at = self.spec, start
        while at < stop:
            if at < spec.sinks:
                slot, count = at, min(stop, spec.sinks) - at
            else:
                slot = spec.sink_slots + at % spec.ring_slots
                count = min(stop - at, spec.ring_slots - at % spec.ring_slots)
            yield slice(at - start, at - start + count), slice(slot, slot + count)
            at += count

    def views(self, rows: slice, start: int, stop: int) -> list[list[Tensor]]:
        """The fields of each stretch of positions `start` to `stop`, as [rows, KV heads, tokens, width]."""
        return [[field[rows, :, slots] for field in self.fields] for _, slots in self._stretches(start, stop)]

    def write(self, rows: slice, start: int, fields: list[Tensor]) -> None:
        """Stores tokens from position `start` on: no more than the ring holds, so each slot is written once."""
        for tokens, slots in self._stretches(start, start + fields[0].shape[2]):
            for target, source in zip(self.fields, fields, strict=True):
                target[rows, :, slots] = source[:, :, tokens]

    def select(self, rows: Tensor, scratch: Tensor) -> None:
        """Reorders the rows in place, through `scratch`, which is uint8."""
        for field in self.fields:
            flat = field.view(len(field), -1)
            buffer = scratch.view(flat.dtype)
            for part in flat.split(len(buffer) // len(flat), 1):
                part.copy_(torch.index_select(part, 0, rows, out=buffer[: part.numel()].view(part.shape)))
