"""A cache under torch.compile."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from examples import decode_loop as toy
from kvcache import InputError, KVCache
from tests.reference import SMALL, tokens


@pytest.fixture(autouse=True)
def _forget_compilations():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("where", "backend"), [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=pytest.mark.gpu)]
)
@torch.no_grad()
def test_one_whole_graph_serves_every_step_and_every_cache(where, backend):
    model, counter = toy.Toy().to(where), CompileCounterWithBackend(backend)
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    shape = {"layers": toy.LAYERS, "q_heads": toy.Q_HEADS, "kv_heads": toy.KV_HEADS, "head_dim": toy.HEAD_DIM}
    for length in (380, 20):
        cache = KVCache(**shape, dtype=torch.float32, device=where, vram_cells=0)
        token = model(torch.randint(toy.VOCABULARY, (1, length), device=where), cache)
        eager = copy.deepcopy(cache)
        for _ in range(8):
            want, token = model(token, eager), compiled(token, cache)
            assert torch.equal(token, want)
        assert (cache.length, cache.positions.tolist()) == (length + 8, [length + 8])
        torch.testing.assert_close(cache.read(3), eager.read(3))
    assert counter.frame_count == 1


def test_the_other_members_break_the_graph_and_work():
    def work(cache, q, k, v):
        cache.prepare(2)
        cache.append(0, k * 2, v)
        cache.truncate(cache.length - 1)
        out, lse = cache.attend(0, q + 1, k, v, scale=0.2, return_lse=True)
        return out, lse, cache.positions + cache.length

    one, other = (KVCache(**SMALL, device="cpu") for _ in range(2))
    compiled = torch.compile(work, backend="aot_eager")
    for count in (300, 2):
        step = tokens(one, count)
        torch.testing.assert_close(compiled(one, *step), work(other, *step), atol=0, rtol=0)
    with pytest.raises(InputError, match="q has shape"):
        torch.compile(one.attend, backend="aot_eager")(0, step[0][:, :1], *step[1:])
