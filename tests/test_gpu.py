"""What only a real GPU can show. The other suites run there too, through the `device` fixture."""

import psutil
import pytest
import torch

from kvcache import KVCache, KVCacheWarning
from kvcache.capture import CudaGraphs
from kvcache.kernels import dense
from tests.memory import least_vram
from tests.reference import SMALL, TOLERANCE, Checked, attention, error, tokens

pytestmark = pytest.mark.gpu
LLAMA = SMALL | {"q_heads": 32, "kv_heads": 8, "head_dim": 128, "device": "cuda"}


def test_the_native_route_runs():
    """Failure case 32, on a machine with wheels alone."""
    cache = Checked("cuda")
    cache.feed(1)
    assert cache.cache.route == "cuda"


@pytest.mark.parametrize("spilled", [False, True])
def test_a_needle_past_four_gibibytes(spilled):
    """Failure case 21."""
    options = LLAMA | {"k": "f32", "v": "f32"}
    if min(torch.cuda.mem_get_info()[0], psutil.virtual_memory().available) < 8 << 30:
        pytest.skip("needs 8 GiB on each tier")
    cache = KVCache(**options, vram=least_vram(**options) + (1 << 17) if spilled else "auto")
    _, k, v = tokens(cache, 8192)
    for _ in range(66):
        cache.append(0, k, v)
    _, k, v = tokens(cache, 256)
    k[:, :, 100] *= 4
    cache.append(0, k, v)
    out = cache.attend(0, k[:, :, 100:101].repeat_interleave(4, 1), k[:, :, :1], v[:, :, :1])
    assert max(cache.memory()[:2]) > 1 << 32
    assert error(out[:, ::4], v[:, :, 100:101]) < 5e-3


def test_a_side_stream():
    """Failure case 24. The inputs are ready only after a delay on that stream."""
    cache = KVCache(**SMALL, device="cuda", vram=least_vram(device="cuda"))
    cache.attend(0, *tokens(cache, 896))
    q, k, v = tokens(cache, 1)
    late, stream = torch.zeros_like(q), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        out = cache.attend(0, late.copy_(q), k, v)
    stream.synchronize()
    assert error(out, attention(q, *cache.read(0))[0]) < 5e-3


def test_a_host_tier_pins_its_own_size_and_close_returns_it():
    """Failure case 30."""
    cache = KVCache(**LLAMA, vram=least_vram(**LLAMA))
    _, k, v = tokens(cache, 4096)
    for _ in range(2):  # loads each kernel that appending needs
        cache.append(0, k, v)
    process, pinned = psutil.Process(), cache.memory().host
    before = process.memory_info().rss - pinned
    while cache.memory().host < 130 << 20:
        cache.append(0, k, v)
    torch.cuda.synchronize()
    assert process.memory_info().rss - before < 180 << 20
    cache.close()
    assert process.memory_info().rss - before < 50 << 20


def test_decoding_never_synchronizes():
    cache = KVCache(**SMALL, device="cuda", vram=least_vram(device="cuda"))
    cache.attend(0, *tokens(cache, 890))
    step = tokens(cache, 1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(200):
            cache.attend(0, *step)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert cache.positions.tolist() == [1090]


def test_repeated_steps_give_the_same_bits():
    """A race would show as a result that moves."""
    cache = KVCache(**LLAMA, batch=2)
    cache.append(0, *tokens(cache, 20_000)[1:])
    step, outs = tokens(cache, 4), []
    for _ in range(200):
        outs.append(cache.attend(0, *step))
        cache.truncate(20_000)
    assert all(torch.equal(out, outs[0]) for out in outs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_prefill_in_tiles_as_large_as_cudnn_takes(dtype):
    cache = KVCache(**LLAMA | {"dtype": dtype, "k": "f32", "v": "f32"})
    q, k, v = tokens(cache, 4 * dense.CUDNN_TILE)
    out = [cache.attend(0, *half) for half in zip(*(x.chunk(2, 2) for x in (q, k, v)), strict=True)][1]
    assert error(out[:, :, -1:], attention(q[:, :, -1:], k, v)[0]) < TOLERANCE[dtype]


def test_a_prefill_with_no_fused_kernel_is_announced():
    with pytest.warns(KVCacheWarning, match="plain matrix products"):
        Checked("cuda").feed(300, softcap=30.0)


@pytest.mark.parametrize("options", [SMALL | {"device": "cuda"}, LLAMA])
def test_the_budget_holds_inside_torch_s_kernels_too(options):
    """Failure case 28, by the allocator's own count of the bytes asked for."""
    budget = least_vram(**options) + (1 << 20)
    steps = [tokens(KVCache(**options), count) for count in (8192, 5000, 1)]
    torch.ones(8, 8, device="cuda").matmul(torch.ones(8, 8, device="cuda"))  # cuBLAS takes its workspace once
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    cache = KVCache(**options, vram=budget)
    for step in steps:
        torch.cuda.reset_peak_memory_stats()
        returned = cache.attend(0, *step).nbytes
        assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - returned <= budget


def test_torch_s_own_capture_replays():
    cache = KVCache(**SMALL, device="cuda")
    cache.attend(0, *tokens(cache, 380))
    eager, step, graph = cache.fork(), tokens(cache, 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = cache.attend(0, *step)
    for _ in range(10):
        cache.prepare()
        graph.replay()
        assert torch.equal(out, eager.attend(0, *step))


def test_a_capture_that_cuda_rejects_leaves_torch_usable():
    graphs, x = CudaGraphs(torch.device("cuda", 0)), torch.ones(4, device="cuda:0")
    graphs.capture(x.sum)  # so that there is a pool to share
    with pytest.raises(RuntimeError):
        graphs.capture(lambda: x.sum().item())
    assert torch.rand(4, device="cuda:0").lt(1).all()
    replay, total = graphs.capture(x.sum)
    replay()
    assert total.item() == 4
