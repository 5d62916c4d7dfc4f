"""Any sequence of operations, against a naive model: a list of tokens for each row."""

import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch.utils._python_dispatch import TorchDispatchMode

from kvcache import CapacityError, InputError, KVCache
from kvcache.store import tiers
from tests.memory import least_vram
from tests.reference import attention, error, tokens

SHAPE = {"layers": 2, "q_heads": 2, "kv_heads": 1, "head_dim": 32, "dtype": torch.float32, "device": "cpu"}
COUNTS = st.sampled_from([1, 1, 2, 16, 17, 100, 129, 400])
BUDGETS = st.sampled_from([{}, {"vram_cells": 0}, {"vram_cells": 256}, "tight"])
# How far stored values may be from the true ones. Plain pages hold every bit, so there the model is exact.
LOSS = {"f32": 0, "q8_0": 0.05}


class Shortage(TorchDispatchMode):
    """Fails one allocation of working memory."""

    def __init__(self, after):
        super().__init__()
        self.left = after

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not (operation.is_view or operation._schema.is_mutable or operation is torch.ops.aten.lift_fresh.default):
            self.left -= 1
            if self.left == -1:
                raise torch.OutOfMemoryError("injected")
        return operation(*args, **kwargs or {})


class Naive:
    """Which of [rows, columns] are real tokens, and all keys and values as [layers, 2, rows, columns, size]."""

    def __init__(self, real, values):
        self.real, self.values = real, values

    def extended(self, real, steps):
        new = torch.stack([torch.stack([k[:, 0], v[:, 0]]) for _, k, v in steps])
        return Naive(torch.cat([self.real, real], 1), torch.cat([self.values, new], 3))

    def part(self, rows=slice(None), length=None):
        return Naive(self.real[rows, :length], self.values[:, :, rows, :length])

    def seen(self, spec, layer, row):
        """The row's K and V, and which of them each of its queries sees."""
        k, v = self.values[layer, :, row][:, self.real[row]]
        key = torch.arange(len(k))
        return k[None], v[None], (key <= key[:, None]) & ((key > key[:, None] - spec.window) | (key < spec.sinks))


class Machine(RuleBasedStateMachine):
    @initialize(
        form=st.sampled_from(list(LOSS)),
        tail=st.sampled_from([0, 40, 128]),
        sinks=st.sampled_from([0, 4]),
        window=st.sampled_from([None, None, 6, 300]),
        refine=st.sampled_from([None, 0.2]),
        budget=BUDGETS,
    )
    def start(self, form, budget, **options):
        torch.manual_seed(0)
        self.loss, self.options = LOSS[form], {"k": form, "v": form} | options
        self.cache = KVCache(**SHAPE, **self.options, **self.budget(budget))
        self.naive = Naive(torch.ones(1, 0, dtype=torch.bool), torch.zeros(2, 2, 1, 0, 32))
        self.others, self.furthest = [], 0

    def budget(self, budget):
        """A tight one still has room for a change of batch size."""
        return {"vram": least_vram(**SHAPE | self.options, batch=6)} if budget == "tight" else budget

    def step(self, count, padded):
        real = torch.ones(self.cache.batch, count, dtype=torch.bool)
        real[-1, : count // 2 + 1] = not padded
        return real, [tokens(self.cache, count, layer) for layer in range(2)]

    def feed(self, real, steps):
        with self.cache.atomic():
            return [self.cache.attend(layer, *step, mask=real) for layer, step in enumerate(steps)]

    def check(self, naive, real, steps, outs):
        for layer, ((q, _, _), out) in enumerate(zip(steps, outs, strict=True)):
            for row, new in enumerate(real):
                assert not out[row][:, ~new].any()
                if count := int(new.sum()):
                    k, v, seen = naive.seen(self.cache.specs[layer], layer, row)
                    want, _ = attention(q[row][:, new], k, v, seen[-count:])
                    assert error(out[row][:, new], want) < 5e-3 + 4 * self.loss

    @rule(count=COUNTS, padded=st.booleans())
    def attend(self, count, padded):
        real, steps = self.step(count, padded)
        self.naive = self.naive.extended(real, steps)
        self.check(self.naive, real, steps, self.feed(real, steps))

    @rule(count=COUNTS, padded=st.booleans())
    def append(self, count, padded):
        real, steps = self.step(count, padded)
        self.naive = self.naive.extended(real, steps)
        for layer, (_, k, v) in enumerate(steps):
            self.cache.append(layer, k, v, mask=real)

    @rule(count=COUNTS)
    def attend_and_keep_nothing(self, count):
        real, steps = self.step(count, False)
        outs = [self.cache.attend(layer, *step, store=False) for layer, step in enumerate(steps)]
        self.check(self.naive.extended(real, steps), real, steps, outs)

    @rule(count=COUNTS, after=st.integers(0, 120), lasting=st.booleans())
    def attend_when_memory_is_short(self, count, after, lasting):
        real, steps = self.step(count, False)
        before = [self.cache.read(layer) for layer in range(2)]
        try:
            with mock.patch.object(tiers, "empty", side_effect=MemoryError("injected")) if lasting else Shortage(after):
                outs = self.feed(None, steps)
        except CapacityError:
            torch.testing.assert_close([self.cache.read(layer) for layer in range(2)], before, atol=0, rtol=0)
        else:
            self.naive = self.naive.extended(real, steps)
            self.check(self.naive, real, steps, outs)

    @rule(count=st.sampled_from([1, 4, 32, 33, 150, 500]))
    def truncate(self, count):
        length = max(self.cache.length - count, 0)
        try:
            self.cache.truncate(length)
        except InputError:
            assert self.options["window"]
            assert self.furthest - length > self.cache.settings.rollback
        else:
            self.naive = self.naive.part(length=length)

    @rule()
    def reset(self):
        self.cache.reset()
        self.naive, self.furthest = self.naive.part(length=0), 0

    @rule(rows=st.lists(st.integers(0, 2), min_size=1, max_size=3))
    def select(self, rows):
        rows = [row % self.cache.batch for row in rows]
        self.cache.select(rows)
        self.naive = self.naive.part(rows)

    @rule()
    def fork(self):
        self.others = [*self.others[-1:], (self.cache.fork(), self.naive, self.furthest)]

    @precondition(lambda self: self.others)
    @rule()
    def go_on_with_a_fork(self):
        self.others.append((self.cache, self.naive, self.furthest))
        self.cache, self.naive, self.furthest = self.others.pop(0)

    @rule(budget=BUDGETS)
    def save_and_load(self, budget):
        with tempfile.TemporaryDirectory() as folder:
            self.cache.save(path := Path(folder) / "cache.safetensors")
            loaded = KVCache.load(path, device="cpu", **self.budget(budget))
        torch.testing.assert_close(loaded.read(0), self.cache.read(0), atol=0, rtol=0)
        self.cache = loaded

    @invariant()
    def it_holds_the_tokens(self):
        cache, naive = self.cache, self.naive
        self.furthest = max(self.furthest, cache.length)
        assert (cache.length, cache.positions.tolist()) == (naive.real.shape[1], naive.real.sum(1).tolist())
        assert cache.memory().vram <= (cache.settings.vram or torch.inf)
        for layer, spec in enumerate(cache.specs):
            stored = cache.read(layer)
            for row in naive.real.any(1).nonzero()[:, 0].tolist():
                *true, seen = naive.seen(spec, layer, row)
                for got, want in zip(stored, true, strict=True):
                    assert error(got[row, :, -int(seen[-1].sum()) :], want[:, seen[-1]]) <= self.loss

    @precondition(lambda self: self.options["refine"])
    @invariant()
    def it_holds_each_exact_row_once(self):
        for layer, spec in enumerate(self.cache.specs):
            store = self.cache._layers[layer].store
            pool, twins = store.body.twins, {page.twin for pages in store.body.rows for page in pages.values()}
            assert pool.slots + pool.borrowed - len(pool.free) >= len(twins)
            assert self.others or pool.slots + pool.borrowed - len(pool.free) == len(twins)
            for row, count in enumerate(store.counts):
                k, v, _ = self.naive.seen(spec, layer, row)
                for span in store.reader.visible(row, count, count - 1):
                    at = slice(span.start, span.start + span.k.shape[2])
                    assert torch.equal(torch.cat([span.k[0], span.v[0]]), torch.cat([k[:, at], v[:, at]]))


@pytest.mark.parametrize("device", ["cpu", "generic"], indirect=True)
def test_any_sequence_of_operations(device):
    quick = {"max_examples": 20, "stateful_step_count": 25, "derandomize": True, "database": None, "deadline": None}
    Machine.TestCase.settings = settings(**quick, suppress_health_check=list(HealthCheck))
    Machine.TestCase().runTest()
