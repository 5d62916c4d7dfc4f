"""`cpu_fa_tail`: the CPU attends each row's oldest pages, which are on the host, while the device attends the rest."""

import torch
from torch import Tensor

from kvcache.kernels import dense
from kvcache.kernels.call import Operands, Scoring
from kvcache.kernels.route import Route
from kvcache.store.layer import LayerStore
from kvcache.store.table import PageTable, upload
from kvcache.store.tiers import empty
from kvcache.store.tokens import narrow

_CPU = torch.device("cpu")


class SplitDecoder:
    def __init__(self, store: LayerStore, route: Route) -> None:
        from kvcache.kernels.cpu import CpuRoute

        self._store, self._version = store, -1
        spec, shape = store.spec, (store.batch,)
        self._borders = [empty(shape, torch.int64, device) for device in (store.device, _CPU)]
        self._table, self._lengths = PageTable(store.batch, _CPU), empty(shape, torch.int64, _CPU)
        near = route.decoder(
            Operands(spec, store.ring.fields, store.lengths, store.body.table.directory, self._borders[0])
        )
        assert near is not None
        self._near = near
        far = Operands(spec, [], self._lengths, self._table.directory, self._borders[1], far=True)
        self._far = CpuRoute([spec], store.batch, store.dtype, _CPU).decoder(far)

    def __call__(
        self, first_row: int, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor | None, scoring: Scoring
    ) -> None:
        if self._version != self._store.body.version:
            self._draw_borders()
        upload(self._lengths, self._store.counts)
        host_q = q.detach().to(_CPU)  # this waits for the stream, so spills have landed
        near = dense.Partial(out, out.new_empty(out.shape[:3], dtype=torch.float32) if lse is None else lse)
        far = dense.Partial(*(torch.empty_like(x, device=_CPU) for x in near))
        self._near(first_row, q, k, v, *near, scoring)
        self._far(first_row, host_q, host_q, host_q, *far, scoring._replace(sink_logits=None))
        far.out.masked_fill_(far.lse.isneginf().unsqueeze(-1), 0)  # queries that see no host page
        total = dense.Partial(out.float(), near.lse)
        dense.merge(total, dense.Partial(*(x.to(out.device) for x in far)))
        out.copy_(narrow(total.out, out.dtype))

    def _draw_borders(self) -> None:
        """A row's border is the page after its leading run of host pages. Any host page past it is read in place."""
        body = self._store.body
        borders = [
            next((number for number, page in pages.items() if page.resident), max(pages, default=-1) + 1)
            for pages in body.rows
        ]
        for target in self._borders:
            upload(target, borders)
        if self._table.capacity != body.table.capacity:
            self._table.resize(body.table.capacity)
        self._table.publish(body.addresses())
        self._version = body.version
