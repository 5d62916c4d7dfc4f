"""A 16-bit prefill onto a warm cache, as a GPU does it: several tiles to a call, within the workspace."""

import pytest
import torch

from kvcache import KVCache
from kvcache.geometry import Geometry
from kvcache.kernels import dense
from kvcache.settings import Settings
from kvcache.workspace import Workspace
from tests.memory import PeakMeter, vram_for
from tests.reference import SMALL, Checked, tokens

on_the_harness = pytest.mark.parametrize("device", ["harness"], indirect=True)


@on_the_harness
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sinks_pages_and_tail_are_gathered_into_whole_tiles(device, dtype, monkeypatch):
    cache, kernel, calls = Checked(device, kv_heads=1, dtype=dtype), dense._cpu_flash, []
    cache.feed(1600)

    def counted(q, k, v, causal, scale):
        calls.append(k.shape[2])
        return kernel(q, k, v, causal, scale)

    monkeypatch.setattr(dense, "_cpu_flash", counted)
    cache.feed(300)
    assert calls == [1024, 512, 64, 256, 1024, 768, 64, 44]  # for each tile of queries, its own tokens come last


@on_the_harness
@pytest.mark.parametrize(("q_heads", "kv_heads"), [(4, 4), (4, 1), (16, 1)])
def test_the_budget_holds(device, q_heads, kv_heads):
    options = SMALL | {"device": device, "q_heads": q_heads, "kv_heads": kv_heads}
    budget = vram_for(4, **options)
    past, new = (tokens(KVCache(**options), count) for count in (2100, 512))
    with PeakMeter(device) as meter:
        cache = KVCache(**options, vram=budget)
        cache.append(0, *past[1:])
        assert cache.attend(0, *new).nbytes >= meter.peak - budget


@pytest.mark.parametrize(
    ("heads", "tile"),
    [((4, 2, 64), 256), ((9, 3, 64), 4096), ((64, 8, 128), 4096), ((16, 1, 576), 4096), ((128, 1, 576), 1024)],
)
def test_a_gpu_gets_the_tile_of_cudnn_unless_the_model_is_tiny_or_huge(heads, tile):
    (spec,) = Geometry(1, *heads).specs(Settings())
    assert Workspace.of(spec, torch.device("cuda")).tile == tile
