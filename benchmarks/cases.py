"""Each comparison yields its results. All go through `KVCache.attend`: append, tail and merge included."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

from benchmarks.timing import Contender, race
from kvcache import KVCache
from kvcache.kernels.call import Scoring
from kvcache.kernels.dense import fused_kernel

_ROTATED_BYTES = 256 << 20  # a round reads at least this much, where `_MOST_LAYERS` allows
_MOST_LAYERS = 32


class Result(NamedTuple):
    case: str
    ours: float  # seconds
    peer: float
    peer_name: str
    nbytes: int = 0  # that we read
    whole_model: bool = False  # the times are those of a generated token

    @property
    def rate(self) -> str:
        if self.whole_model:
            return f"{1 / self.ours:,.1f} against {1 / self.peer:,.1f} tokens/s"
        return f"{self.nbytes / self.ours / 1e9:,.1f} GB/s of pages" if self.nbytes else ""


@dataclass(frozen=True)
class Shape:
    """By default, one layer of Llama-3.1-8B."""

    device: torch.device
    q_heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    batch: int = 1
    dtype: torch.dtype = torch.bfloat16

    def tokens(self, count: int, names: str = "qkv") -> list[Tensor]:
        sizes = [(self.batch, self.q_heads if name == "q" else self.kv_heads, count, self.head_dim) for name in names]
        return [torch.randn(size, dtype=self.dtype, device=self.device) for size in sizes]

    def layers(self, length: int, bits: int) -> int:
        nbytes = self.batch * self.kv_heads * length * self.head_dim * bits // 4
        return min(max(_ROTATED_BYTES // nbytes, 2), _MOST_LAYERS)

    def cache(self, layers: int, length: int, **settings: Any) -> KVCache:
        cache = KVCache(layers=layers, **vars(self), **settings)
        past = self.tokens(length, "kv")
        for layer in range(layers * bool(length)):
            cache.append(layer, *past)
        return cache


def _step(cache: KVCache, tokens: list[Tensor]) -> Contender:
    calls = [partial(cache.attend, layer, *tokens) for layer in range(len(cache.specs))]
    return Contender(calls, partial(cache.truncate, cache.length))


def _peers(q: Tensor, layers: list[list[Tensor]], causal: bool = False) -> dict[str, Contender]:
    """torch's kernels in 16 bits, on dense K and V of a fixed length. They append nothing."""
    if q.is_cpu:
        folded = q if causal else q.view(len(q), layers[0][0].shape[1], -1, q.shape[3])
        return {"torch": Contender([partial(sdpa, folded, *kv, is_causal=causal, enable_gqa=causal) for kv in layers])}

    def run(backend: SDPBackend, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return sdpa(q, k, v, is_causal=causal, enable_gqa=True)

    given = cuda.SDPAParams(q, *layers[0], None, 0.0, causal, True)
    backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION} if cuda.can_use_cudnn_attention(given) else {}
    backends |= {"flash": SDPBackend.FLASH_ATTENTION} if cuda.can_use_flash_attention(given) else {}
    if not backends:
        raise SystemExit("The peers, torch's cuDNN and flash kernels, do not run on this GPU.")
    return {name: Contender([partial(run, backend, *kv) for kv in layers]) for name, backend in backends.items()}


def _fastest(times: dict[str, float], peers: dict[str, Contender]) -> tuple[float, str]:
    return min((times[name], name) for name in peers)


def _page_bytes(cache: KVCache) -> int:
    spec = cache.specs[0]
    return cache.batch * spec.stored_pages(cache.length) * spec.slot_bytes


def decode(shape: Shape, length: int, fmt: str = "int4", drafts: int = 1, label: str = "") -> Iterator[Result]:
    """One token short of `length`, so that no timed step seals a page."""
    step = shape.tokens(drafts)
    cache = shape.cache(shape.layers(length, 4), length - drafts, k=fmt, v=fmt)
    peers = _peers(step[0], [shape.tokens(length, "kv") for _ in range(shape.layers(length, 16))])
    times = race({"ours": _step(cache, step), **peers}, shape.device)
    yield Result(f"decode {length:,} {fmt} {label}".strip(), times["ours"], *_fastest(times, peers), _page_bytes(cache))


def seal(shape: Shape, length: int) -> Iterator[Result]:
    """The one step in 128 that encodes a page, beside a step that does not."""
    step = shape.tokens(1)
    steps = {"seal": _step(shape.cache(2, length), step), "plain": _step(shape.cache(2, length - 1), step)}
    times = race(steps, shape.device)
    yield Result(f"decode {length:,}, the step that seals", times["seal"], times["plain"], "our other steps")


def drafts(shape: Shape, length: int, count: int = 4) -> Iterator[Result]:
    cache = shape.cache(shape.layers(length, 4), length - count)
    times = race({"drafts": _step(cache, shape.tokens(count)), "one": _step(cache, shape.tokens(1))}, shape.device)
    yield Result(f"verify {count} drafts at {length:,}", times["drafts"], times["one"], "our one token")


def invariant(shape: Shape, length: int) -> Iterator[Result]:
    step, make = shape.tokens(1), partial(shape.cache, shape.layers(length, 4), length - 1)
    times = race({"on": _step(make(batch_invariant=True), step), "off": _step(make(), step)}, shape.device)
    yield Result(f"decode {length:,}, batch {shape.batch}, batch_invariant", times["on"], times["off"], "our default")


def spilled(shape: Shape, length: int) -> Iterator[Result]:
    cache = shape.cache(2, length - 1, vram=shape.cache(2, 0).least_vram)
    pinned = torch.empty(_page_bytes(cache), dtype=torch.uint8, pin_memory=True)
    copy = partial(torch.empty_like(pinned, device=shape.device).copy_, pinned, non_blocking=True)
    times = race({"ours": _step(cache, shape.tokens(1)), "copy": Contender([copy])}, shape.device)
    yield Result(f"decode {length:,}, all on the host", times["ours"], times["copy"], "pinned copy", pinned.nbytes)


def prefill(shape: Shape, length: int) -> Iterator[Result]:
    q, k, v = prompt = shape.tokens(length)
    scoring, cache = Scoring(shape.head_dim**-0.5, 0, None), shape.cache(1, 0)
    kernel = fused_kernel(q, k, v, True, scoring)
    assert kernel is not None
    halves = [partial(cache.attend, 0, *half) for half in zip(*(x.chunk(2, 2) for x in prompt), strict=True)]
    ours = {
        "attention alone": Contender([partial(kernel, q, k, v, True, scoring.scale)]),
        "with encoding": _step(cache, prompt),
        "in two calls": Contender([lambda: [half() for half in halves]], cache.reset),
    }
    peers = _peers(q, [[k, v]], causal=True)
    times = race(ours | peers, shape.device, rounds=5)
    for name in ours:
        yield Result(f"prefill {length:,}, {name}", times[name], *_fastest(times, peers))


def python_time(shape: Shape) -> Iterator[Result]:
    """Host time to queue a step on the GPU."""
    step, past = shape.tokens(1), shape.tokens(1000, "kv")
    peer = Contender([partial(sdpa, step[0], *past, enable_gqa=True)] * _MOST_LAYERS, torch.cuda.synchronize)
    times = race({"ours": _step(shape.cache(_MOST_LAYERS, 1000), step), "torch": peer}, torch.device("cpu"), rounds=50)
    yield Result("Python time of a decode call", times["ours"], times["torch"], "torch")
