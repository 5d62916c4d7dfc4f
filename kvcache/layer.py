"""One layer's step: what is sealed when, and which kernel attends."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kvcache.errors import CapacityError
from kvcache.formats.layout import PAGE
from kvcache.kernels import dense, refine, refined, tiled
from kvcache.kernels.call import Decode, Operands, Scoring
from kvcache.kernels.route import Route
from kvcache.spec import DECODE_TOKENS, ENDLESS
from kvcache.store import padding
from kvcache.store.layer import Cut, LayerStore
from kvcache.store.tiers import empty
from kvcache.store.tokens import Arrivals, Span
from kvcache.workspace import Workspace

_ALL = slice(None)
_SHORT_CALL, _LONG_CACHE = 128, 2048  # tokens


class Layer:
    """Arguments have been checked. `real` is [batch, new tokens], false on padding, or None if there is none."""

    def __init__(self, store: LayerStore, route: Route, workspace: Workspace) -> None:
        self.store, self.spec, self._workspace = store, store.spec, workspace
        longs = refine.ledger_longs(store.spec, store.batch)
        self.ledger = empty((longs,), torch.int64, store.device).zero_() if longs else None
        storage = store.ring.fields, store.lengths, store.body.table.directory
        self.native = route.decoder(Operands(store.spec, *storage, ledger=self.ledger))
        self.decode: Decode | None = self.native  # as its tactic wraps it
        self._tiling = tiled.Tiling(store.spec, workspace.tile, route.tile_dtype)
        self._rows = slice(0, store.batch)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, real: np.ndarray | None, scoring: Scoring, want_lse: bool
    ) -> tuple[Tensor, Tensor | None]:
        store, tokens = self.store, q.shape[2]
        if self.decode and real is None and tokens <= DECODE_TOKENS and store.ready(tokens):
            result = self.launch(q, k, v, scoring, want_lse)
            self.count(tokens)
            return result
        with self._plain_torch():
            return self._first_prompt(q, k, v, real, scoring) or self._any_step(q, k, v, real, scoring, want_lse)

    def peek(
        self, q: Tensor, k: Tensor, v: Tensor, real: np.ndarray | None, scoring: Scoring, want_lse: bool
    ) -> tuple[Tensor, Tensor | None] | None:
        """What `attend` would return, with nothing kept. None if it takes an `attend` and a rollback."""
        store, tokens = self.store, q.shape[2]
        if real is None and self._prefills(tokens):
            with self._plain_torch():
                return self._first_prompt(q, k, v, None, scoring, keep=False) or self._glance(q, k, v, scoring)
        if not self.decode or real is not None or tokens > DECODE_TOKENS:
            return None
        if not store.ready(tokens):
            store.expire()
            self.prepare(tokens)
        if not store.ready(tokens):
            return None
        store.note_overwritten(tokens)
        return self.launch(q, k, v, scoring, want_lse, keep=False)

    def launch(
        self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, want_lse: bool, keep: bool = True
    ) -> tuple[Tensor, Tensor | None]:
        """The device's part of a decode step whose pages are sealed. A graph can capture it."""
        assert self.decode
        batch, heads, tokens, _ = q.shape
        out = q.new_empty((batch, heads, tokens, self.spec.layout.v.dim))
        lse = q.new_empty((batch, heads, tokens), dtype=torch.float32) if want_lse else None
        lengths = None if keep else self.store.lengths.clone()
        self.decode(0, q, k, v, out, lse, scoring)
        if lengths is not None:
            self.store.lengths.copy_(lengths)
        return out, lse

    def count(self, tokens: int) -> None:
        """The host's part."""
        self.store.advance(self._rows, tokens)
        self.store.seen += tokens

    def append(self, k: Tensor, v: Tensor, real: np.ndarray | None) -> None:
        with self._plain_torch():
            for rows, tokens in self._runs(real, k.shape[2]):
                self._extend(rows, Arrivals(None, k, v).part(rows, tokens))

    def prepare(self, tokens: int) -> None:
        self._check_length(tokens)
        with self._plain_torch():
            self.store.prepare(self._rows, tokens)
        self.store.settle()

    def recall(self, length: int) -> Cut:
        with self._plain_torch():
            return self.store.recall(length)

    def read(self) -> tuple[Tensor, Tensor]:
        store, spec = self.store, self.spec
        sizes = [min(n, spec.sinks) + max(n - spec.window_start(n - 1), 0) for n in store.counts]
        k, v = (
            torch.zeros(store.batch, spec.kv_heads, max(sizes), side.dim, dtype=torch.float32, device=store.device)
            for side in (spec.layout.k, spec.layout.v)
        )
        with self._plain_torch():
            for row, (count, size) in enumerate(zip(store.counts, sizes, strict=True)):
                at = max(sizes) - size
                for span in store.reader.visible(row, count, count - 1, store.reader.decoded):
                    tokens = slice(at, at := at + span.k.shape[2])
                    k[row, :, tokens], v[row, :, tokens] = span.k[0], span.v[0]
        return k, v

    @contextmanager
    def _plain_torch(self) -> Iterator[None]:
        """The caller's autograd and autocast must not reach what is stored."""
        with torch.no_grad(), torch.autocast(self.store.device.type, enabled=False):
            yield

    def _check_length(self, tokens: int) -> None:
        if self.store.seen + tokens > ENDLESS:
            raise CapacityError(f"A cache counts up to {ENDLESS:,} tokens", "Call reset() and start a new sequence")

    def _prefills(self, tokens: int) -> bool:
        """A short call onto a long cache decodes, 16 tokens at a time: unpacking the body would take far longer."""
        spec = self.spec
        short = tokens <= min(spec.tail, _SHORT_CALL) and self.store.seen >= _LONG_CACHE
        return tokens > DECODE_TOKENS and not spec.invariant and not (short and self.native and not spec.refine)

    def _first_prompt(
        self, q: Tensor, k: Tensor, v: Tensor, real: np.ndarray | None, scoring: Scoring, keep: bool = True
    ) -> dense.Partial | None:
        """With nothing stored, attention is one fused call whose output is the result: no tiles, no merge."""
        tokens = q.shape[2]
        if self.store.seen or real is not None or not self._prefills(tokens) or tokens > self.spec.window:
            return None
        kernel = dense.fused_kernel(q, k, v, True, scoring)
        if kernel is None or scoring.sink_logits is not None:
            return None
        # Beside its result, a kernel holds the log-sum-exp, and the efficient one some outputs of its own.
        if not self._workspace.holds(4 * q.shape[:3].numel() + (kernel is dense.efficient) * 2 * v.nbytes):
            return None
        result = kernel(q, k, v, True, scoring.scale)
        for rows, _ in self._runs(None, tokens) if keep else ():
            self.store.extend(rows, Arrivals(q, k, v))
        return result

    def _glance(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        out, lse = q.new_empty((*q.shape[:3], self.spec.layout.v.dim)), q.new_empty(q.shape[:3], dtype=torch.float32)
        self.store.expire()
        self.prepare(1)
        self._tiled(0, q, k, v, out, lse, scoring)
        return out, lse

    def _any_step(
        self, q: Tensor, k: Tensor, v: Tensor, real: np.ndarray | None, scoring: Scoring, want_lse: bool
    ) -> tuple[Tensor, Tensor | None]:
        out = q.new_zeros((*q.shape[:3], self.spec.layout.v.dim))
        lse = q.new_full(q.shape[:3], -torch.inf, dtype=torch.float32) if want_lse else None
        generic = partial(self._tiled, ledger=self.ledger)
        for rows, run in self._runs(real, q.shape[2]):
            for tokens in self._steps(rows, run):
                index = rows, _ALL, tokens
                step = self._tiled if self._prefills(run.stop - run.start) else self.decode or generic
                step(rows.start, q[index], k[index], v[index], out[index], None if lse is None else lse[index], scoring)
                if step is self.decode:
                    self.store.advance(rows, tokens.stop - tokens.start)
                else:
                    self._extend(rows, Arrivals(q, k, v).part(rows, tokens))
        return out, lse

    def _runs(self, real: np.ndarray | None, tokens: int) -> Iterator[tuple[slice, slice]]:
        """The (rows, tokens) blocks of a call that hold no padding. Once they are stored, it closes the call."""
        store = self.store
        self._check_length(tokens)
        store.expire()
        if real is None:
            yield self._rows, slice(0, tokens)
        else:
            store.gaps = [padding.with_more(gaps, store.seen, real[row]) for row, gaps in enumerate(store.gaps)]
            for row, flags in enumerate(real):
                yield from ((slice(row, row + 1), run) for run in padding.stretches(flags))
        store.seen += tokens
        store.settle()

    def _steps(self, rows: slice, run: slice) -> Iterator[slice]:
        """Cuts a run into steps, and seals for each. A prefill is one step, and reads what its first query does."""
        store, spec, at = self.store, self.spec, run.start
        if self._prefills(run.stop - at):
            store.prepare(rows, 1)
            yield run
            return
        while at < run.stop:
            tokens = min(run.stop - at, DECODE_TOKENS)
            if not self.decode:  # tiles serve queries that have the same body
                room = (spec.reach(spec.body_pages(count)) - count for count in store.counts[rows])
                tokens = 1 if spec.invariant else min(tokens, *room)
            if run.stop - run.start > DECODE_TOKENS:  # the mark has copies of what leaves the window
                store.expire()
            tokens = store.prepare(rows, tokens)
            yield slice(at, at + tokens)
            at += tokens

    def _tiled(
        self,
        first_row: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor | None,
        scoring: Scoring,
        ledger: Tensor | None = None,
    ) -> None:
        """With a ledger it refines, as decoding does. Without, it reads the body as well as that is known."""
        store, reader = self.store, self.store.reader
        for index, row in enumerate(range(first_row, first_row + len(q))):
            one, start = slice(index, index + 1), store.counts[row]
            past, own = partial(reader.visible, row, start, start), Span(start, k[one], v[one])
            results = out[one], None if lse is None else lse[one]
            if ledger is None:
                tiled.attend(self._tiling, q[one], own, past, scoring, *results)
                continue
            body = self.spec.window_start(start), self.spec.body_pages(start) * PAGE
            parts = partial(past, lambda *_: ()), partial(reader.decoded, row, *body), partial(reader.picked, row)
            refined.attend(self._tiling, q[one], own, refined.Past(*parts), scoring, *results, ledger)

    def _extend(self, rows: slice, new: Arrivals) -> None:
        if len(set(self.store.counts[rows])) == 1:
            self.store.extend(rows, new)
            return
        for index, row in enumerate(range(rows.start, rows.stop)):
            self.store.extend(slice(row, row + 1), new.part(slice(index, index + 1), _ALL))
