"""A layer that is made up for a probe: real kernels over random pages of the real geometry and formats."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from kvcache.formats import pages
from kvcache.formats.layout import PAGE
from kvcache.kernels.call import Operands, Scoring
from kvcache.kernels.refine import ledger_longs
from kvcache.kernels.route import Route
from kvcache.spec import ENDLESS, LayerSpec
from kvcache.store.ring import Ring, ring_bytes
from kvcache.store.table import upload
from kvcache.store.tiers import Allocate

TURNS = 4  # calls in a round. Each starts at another page, so that hardware caches help as little as they can.
_NO_ROWS = 1e-20  # a share at which `refine` makes its passes, and picks nothing
_ENCODER_BYTES = 48 * PAGE  # for each channel of the one page that is encoded, on the CPU


@dataclass(frozen=True)
class Subject:
    spec: LayerSpec
    batch: int
    dtype: torch.dtype
    device: torch.device

    @property
    def name(self) -> str:
        return self.spec.subject(self.batch, self.dtype)

    @property
    def row_bytes(self) -> int:
        """One page of every row."""
        return self.batch * self.spec.slot_bytes

    def overhead(self, route: Route) -> int:
        """What a synthetic layer takes on the device beside its pages."""
        k, v = self.spec.layout.k.width, self.spec.layout.v.width
        step = 8 * (self.batch * self.spec.q_heads * (k + v) + ledger_longs(self.spec, self.batch))
        encoder = _ENCODER_BYTES * (k + v) if self.device.type == "cpu" else 0
        return route.held_bytes + ring_bytes(self.spec, self.batch, self.dtype) + encoder + step


class SyntheticLayer:
    def __init__(self, subject: Subject, route: Route, allocate: Allocate, page_count: int) -> None:
        self._subject, self._route, self._page_count = subject, route, page_count
        self._spec = spec = replace(subject.spec, window=ENDLESS, refine=_NO_ROWS if subject.spec.refine else 0.0)
        self._ledger = self._on_device([0] * ledger_longs(spec, subject.batch)) if spec.refine else None
        self._random = torch.Generator().manual_seed(0)  # our own, so the user's is left alone
        k, v = spec.layout.k, spec.layout.v
        real = torch.ones(1, PAGE, 1, dtype=torch.bool, device="cpu")
        energy = real.expand(1, PAGE, k.width).bfloat16() if k.conditioned else None
        page = pages.encode(spec.layout, self._noise(1, PAGE, k.width), self._noise(1, PAGE, v.width), energy, real)
        self._pool = allocate(page_count * subject.row_bytes).view(-1, spec.layout.nbytes)
        self._pool.copy_(page.to(self._pool.device))
        self._ring = Ring(spec, subject.batch, subject.dtype, subject.device).fields
        for field in self._ring:
            field.copy_(self._noise(*field.shape[2:]).to(field.device, field.dtype))
        sizes = (spec.q_heads, k.dim), (spec.kv_heads, k.dim), (spec.kv_heads, v.dim), (spec.q_heads, v.dim)
        self._step = [self._noise(subject.batch, n, 1, dim).to(subject.device, subject.dtype) for n, dim in sizes]

    def _noise(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._random, dtype=torch.float32, device="cpu")

    def steps(self, page_count: int) -> list[Callable[[], None]]:
        """Decode steps over this many pages a row. Each can be called 100 times before it would need another page."""
        subject, calls = self._subject, list[Callable[[], None]]()
        slots = self._pool.data_ptr() + self._spec.slot_bytes * np.arange(self._slots).reshape(-1, 1, subject.batch)
        table = self._on_device(slots.repeat(1 + bool(self._spec.refine), 1))
        for turn in range(TURNS):
            first = turn * (self._page_count - page_count) // (TURNS - 1)
            entries = table[first].data_ptr()
            directory = self._on_device([entries, ENDLESS - 1, *[ENDLESS] * subject.batch])  # see store/table.py
            lengths = self._on_device([self._spec.reach(page_count - 1)] * subject.batch)
            decode = self._route.decoder(Operands(self._spec, self._ring, lengths, directory, ledger=self._ledger))
            assert decode is not None
            q, k, v, out = self._step
            calls.append(partial(decode, 0, q, k, v, out, None, Scoring(q.shape[3] ** -0.5, 0.0, None)))
        self._table = table  # the calls hold only its address
        return calls

    @property
    def _slots(self) -> int:
        return self._page_count * self._subject.batch

    def _on_device(self, values: list[int] | np.ndarray) -> torch.Tensor:
        target = torch.empty(np.shape(values), dtype=torch.int64, device=self._subject.device)
        upload(target, values)
        return target
