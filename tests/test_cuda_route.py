"""The parts of the CUDA route that the conformance suite does not reach, with no GPU."""

import contextlib
import ctypes
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from kvcache import KVCache, KVCacheWarning
from kvcache.kernels import dense, routes
from kvcache.kernels.call import Scoring
from kvcache.kernels.cuda import source
from tests.harness import HarnessDriver
from tests.memory import least_vram
from tests.reference import SMALL, Checked, attention, error, tokens


class FakeCupy:
    """The calls that the driver makes, answered by the harness."""

    def __init__(self):
        self.pinned, self.launches, self.failure = {}, [], None
        runtime = SimpleNamespace(hostAllocPortable=1, hostAllocMapped=2, CUDARuntimeError=OSError)
        runtime.hostAlloc, runtime.freeHost, runtime.getDevice = self._pin, self.pinned.pop, lambda: None
        stream = SimpleNamespace(from_external=lambda handle: handle.__cuda_stream__()[1])
        self.cuda = SimpleNamespace(runtime=runtime, Stream=stream, Device=lambda index: contextlib.nullcontext())

    def _pin(self, nbytes, flags):
        memory = ctypes.create_string_buffer(nbytes)
        self.pinned[ctypes.addressof(memory)] = memory
        return ctypes.addressof(memory)

    def RawKernel(self, text, name, options):
        if self.failure:
            raise self.failure
        run = HarnessDriver(torch.device("cpu")).compile(text.removeprefix(source.hardware()), name)

        def kernel(grid, block, arguments, shared_bytes, stream):
            self.launches.append((name, stream))
            run(grid, block, arguments)

        return SimpleNamespace(kernel=kernel)


@pytest.fixture
def cupy(monkeypatch):
    """The real route and driver serve the CPU, over a fake CuPy and a fake GPU."""
    fake = FakeCupy()
    fake.gpu, fake.current_stream = SimpleNamespace(name="GPU", major=9, minor=0, multi_processor_count=8), 0
    monkeypatch.setitem(sys.modules, "cupy", fake)
    monkeypatch.setitem(routes.NATIVE, "cpu", routes.NATIVE["cuda"])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: fake.gpu)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: fake.current_stream, raising=False)
    return fake


def test_one_launch_a_step_on_the_current_stream(cupy):
    cache = Checked("cpu")
    for cupy.current_stream, count in ((0, 400), (0, 1), (77, 1), (0, 2)):
        cache.feed(count)
    assert cache.cache.route == "cuda"
    assert cupy.launches == [("seal", 0), ("decode", 0), ("decode", 77), ("decode", 0)]


def test_exactly_the_host_tier_is_pinned_and_close_returns_it(cupy):
    """Failure case 30."""
    cache = Checked("cpu", vram=least_vram(device="cpu"))
    cache.feed(900)
    cache.feed(1)
    assert sum(map(len, cupy.pinned.values())) == cache.cache.memory().host == 6 * cache.spec.slot_bytes
    cache.cache.close()
    assert not cupy.pinned


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("missing", r"generic route, because CuPy cannot be imported .*`cuda13` extra"),
        ("compile", r"generic route, because its CUDA kernel did not compile \(no libnvrtc\).* `cuda13` extra"),
        ("old", r"generic route, because its kernels do not run on GPU\. Use NVIDIA sm_75"),
    ],
)
def test_a_route_that_cannot_run_is_announced_once(cupy, monkeypatch, fault, message):
    """Failure case 29."""
    if fault == "missing":
        monkeypatch.setitem(sys.modules, "cupy", None)
    cupy.failure, cupy.gpu.major = OSError("no\nlibnvrtc"), 7 if fault == "old" else 9
    with pytest.warns(KVCacheWarning, match=message) as told:  # noqa: PT031
        warnings.simplefilter("always", KVCacheWarning)
        for cache in (Checked("cpu"), Checked("cpu")):
            cache.feed(300)
            cache.feed(1)
    assert (len(told), cache.cache.route, cache.cache.settings.tail) == (1, "generic", 0)


@pytest.mark.parametrize("device", ["harness"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_instructions_of_sm_75(device, dtype, monkeypatch):
    monkeypatch.setattr(HarnessDriver, "arch", 750)
    cache = Checked(device, dtype=dtype)
    for count in (400, 1, 2):
        cache.feed(count)


@pytest.mark.parametrize("device", ["harness"], indirect=True)
@pytest.mark.parametrize("sms", [1, 132])
def test_small_and_large_gpus(device, sms, monkeypatch):
    monkeypatch.setattr(HarnessDriver, "sms", sms)
    cache = KVCache(**SMALL, device=device, batch=2)
    cache.append(0, *tokens(cache, 20_000)[1:])
    q, k, v = tokens(cache, 1)
    assert error(cache.attend(0, q, k, v), attention(q, *cache.read(0))[0]) < 5e-3


@pytest.mark.parametrize("device", ["harness", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("invariant", [False, True])
def test_a_row_that_would_pass_its_limit_is_refused(device, invariant):
    """As in the replay of a graph with no `prepare`: the second token of row 0 needs a page that is not sealed."""
    cache = KVCache(**SMALL, device=device, batch=2, batch_invariant=invariant)
    cache.append(
        0, *tokens(cache, 383)[1:], mask=torch.arange(383, device=device) >= torch.tensor([[0], [9]]).to(device)
    )
    layer, (q, k, v) = cache._layers[0], tokens(cache, 2)
    store, scoring = layer.store, Scoring(0.125, 0.0, torch.zeros(4, device=device))
    store.body.table.allow([384, 376])
    ring = [field[0].clone().view(torch.uint8) for field in store.ring.fields]
    for rows in (2, 1):  # it stays refused, even for a step that would have fitted
        out, lse = torch.zeros_like(q), torch.zeros(q.shape[:3], device=device)
        layer.native(0, *(x[:rows, :, :rows] for x in (q, k, v, out, lse)), scoring)
        assert torch.cat([out, lse[..., None]], -1)[0, :, :rows].isnan().all()
        assert out[1].isfinite().all()
        assert (store.lengths.tolist(), store.body.table.directory[2:].tolist()) == ([383, 376], [-1, 376])
    assert all(map(torch.equal, ring, (field[0].view(torch.uint8) for field in store.ring.fields)))


@pytest.mark.parametrize(("q_heads", "k_dim", "v_dim"), [(16, 576, 512), (128, 576, 512), (2, 576, 576)])
def test_latent_attention(device, q_heads, k_dim, v_dim):
    """DeepSeek's MLA has one wide KV head."""
    cache = Checked(device, q_heads=q_heads, kv_heads=1, head_dim=k_dim, v_head_dim=v_dim, tail=0)
    for count in (140, 1, 20, 2)[: 2 if q_heads > 16 else 4]:
        cache.feed(count)


@pytest.mark.parametrize("kernel", [dense._cudnn, dense._flash, dense.efficient])
def test_torch_accepts_the_calls_to_its_gpu_kernels(kernel):
    with FakeTensorMode():
        q, k = (torch.empty(1, heads, 100, 64, dtype=torch.float16) for heads in (4, 2))
        out, lse = kernel(q, k, k, True, 0.125)
    assert (out.shape, lse.shape, lse.dtype) == ((1, 4, 100, 64), (1, 4, 100), torch.float32)


def test_the_efficient_kernel_takes_the_group_of_a_lone_head_in_one_call(monkeypatch):
    shapes = []

    def kernel(q, k, v, bias, want_lse, dropout, causal, scale):
        shapes.append(q.shape)
        out, lse = attention(q, k, v, None, scale)
        return out, torch.nn.functional.pad(lse, (0, 8)), None, None

    monkeypatch.setattr(dense, "_aten", SimpleNamespace(_scaled_dot_product_efficient_attention=kernel))
    q, k, v = torch.randn(1, 6, 20, 64), torch.randn(1, 1, 50, 64), torch.randn(1, 1, 50, 32)
    torch.testing.assert_close(tuple(dense.efficient(q, k, v, False, 0.2)), attention(q, k, v, None, 0.2))
    assert shapes == [(1, 1, 120, 64)]


def test_the_efficient_kernel_serves_each_member_of_a_group(monkeypatch):
    """Its stand-in takes no groups, wants an aligned bias for each head, and pads the log-sum-exp, as it does."""

    def kernel(q, k, v, bias, want_lse, dropout, causal, scale):
        assert (q.shape[1], bias.shape, bias.stride(2) % 16) == (k.shape[1], (1, 2, 20, 50), 0)
        out, lse = attention(q, k, v, bias == 0, scale)
        return out, torch.nn.functional.pad(lse, (0, 12)), None, None

    monkeypatch.setattr(dense, "_aten", SimpleNamespace(_scaled_dot_product_efficient_attention=kernel))
    monkeypatch.setattr(dense, "_cpu_flash", dense.efficient)
    q, k, v = torch.randn(1, 6, 20, 64), torch.randn(1, 2, 50, 64), torch.randn(1, 2, 50, 64)
    seen = torch.ones(20, 50, dtype=torch.bool).tril(-1)
    out, lse = dense.by_fused_bias(q, k, v, Scoring(0.2, 0, None), ~seen)
    want, want_lse = attention(q, k, v, seen, 0.2)
    torch.testing.assert_close((out, lse), (want.nan_to_num().float(), want_lse.float()))
