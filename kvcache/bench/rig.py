"""A case on a device: its tensors and caches."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from kvcache.bench import timing
from kvcache.bench.case import Case
from kvcache.bench.timing import Contender
from kvcache.cache import KVCache
from kvcache.errors import CapacityError, UnsupportedError
from kvcache.formats.layout import PAGE
from kvcache.kernels.route import Route
from kvcache.sizes import ceil_div, describe
from kvcache.spec import DECODE_TOKENS
from kvcache.store.tiers import spare_bytes

_ROTATED_BYTES = 256 << 20  # in 16 bits: several times any hardware cache
_LEAST_GPU_CALLS = 4  # in a round, or the clock's own events would show
_BLOCK = 8192  # tokens of noise, which longer rows repeat


class Rig:
    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.model, self.device = case, case.model, device
        lacks_bfloat16 = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
        self.dtype: torch.dtype = getattr(torch, case.dtype or ("float16" if lacks_bfloat16 else "bfloat16"))
        self.device_time, self.host_time, self.wall_time = (
            partial(clock, device) for clock in (timing.device_time, timing.host_time, timing.wall_time)
        )

    def dense_bytes(self, tokens: int) -> int:
        """One layer's K and V, in 16 bits."""
        return 4 * self.case.batch * self.model.kv_heads * tokens * self.model.head_dim

    @cached_property
    def dense_layers(self) -> int:
        """How many a peer rotates over."""
        return min(ceil_div(_ROTATED_BYTES, self.dense_bytes(self.case.tokens)), self.model.layers)

    @cached_property
    def layers(self) -> int:
        """The calls of a round."""
        return max(self.dense_layers, _LEAST_GPU_CALLS if self.device.type == "cuda" else 1)

    def require(self, nbytes: int, device: torch.device | None = None) -> None:
        """A system that runs out of RAM ends some process, which may not be ours."""
        if nbytes > (free := max(spare_bytes(device or self.device), 0)):
            raise CapacityError(f"It does not fit: it needs {describe(nbytes)} more, and {describe(free)} is free.")

    def noise(self, tokens: int, names: str = "qkv") -> list[Tensor]:
        """A tensor for each letter."""
        heads = [self.model.q_heads if name == "q" else self.model.kv_heads for name in names]
        self.require(2 * self.case.batch * sum(heads) * tokens * self.model.head_dim)
        made = [
            torch.empty(self.case.batch, count, tokens, self.model.head_dim, dtype=self.dtype, device=self.device)
            for count in heads
        ]
        for first, *others in (tensor.split(_BLOCK, 2) for tensor in made):
            first.normal_()
            for other in others:
                other.copy_(first[:, :, : other.shape[2]])
        return made

    @cached_property
    def mask(self) -> Tensor:
        """Of the case's tokens. Rows are padded on the left."""
        padding = self.case.tokens - torch.tensor(self.case.lengths)
        return torch.arange(self.case.tokens) >= padding.unsqueeze(1)

    @cached_property
    def weights(self) -> Tensor:
        """As many bytes as one layer of the model has."""
        shape = self.model.layer_bytes // 2 // self.model.hidden, self.model.hidden
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def read_weights(self) -> Tensor:
        return self.weights @ self.weights[0]

    def with_weights(self, attention: Contender) -> Contender:
        """Each call first reads a layer's weights."""
        return attention._replace(calls=[partial(self._after_weights, call) for call in attention.calls])

    def _after_weights(self, call: Callable[[], object]) -> None:
        self.read_weights()
        call()

    def cache(self, layers: int, tokens: int, **settings: Any) -> KVCache:
        """It holds the first `tokens` of the case's."""
        q_heads, kv_heads, head_dim, *_ = self.model
        geometry: dict[str, Any] = {"q_heads": q_heads, "kv_heads": kv_heads, "head_dim": head_dim}
        geometry |= {"layers": layers, "batch": self.case.batch, "dtype": self.dtype, "device": self.device}
        cache = KVCache(**geometry, **self.case.keywords | settings)
        self.check(cache)
        block = self.noise(min(tokens, _BLOCK), "kv")
        for start in range(0, tokens, _BLOCK):
            stop = min(start + _BLOCK, tokens)
            mask = self.mask[:, start:stop] if self.case.ragged else None
            for layer in range(layers):
                cache.append(layer, *(x[:, :, : stop - start] for x in block), mask=mask)
            self.check(cache)
        return cache

    def check(self, cache: KVCache) -> None:
        """Refuses to time what is not the case."""
        if cache.route == Route.name:
            raise UnsupportedError("The native route is declined here.")
        unbounded = cache.settings.vram_cells is None and cache.settings.vram is None
        if unbounded and cache.memory().host and not cache.settings.refine:
            raise CapacityError("It does not fit: the cache spilled for want of free memory.")

    def page_bytes(self, cache: KVCache) -> int:
        """What a step reads of the sealed pages, in the mean layer."""
        pages = sum(spec.stored_pages(length) * spec.slot_bytes for spec in cache.specs for length in self.case.lengths)
        return pages // len(cache.specs)

    def read_bytes(self, cache: KVCache) -> int:
        """The same, with the exact tokens."""
        exact = sum(length - cache.specs[0].stored_pages(length) * PAGE for length in self.case.lengths)
        return self.page_bytes(cache) + self.dense_bytes(exact) // self.case.batch


def stepping(cache: KVCache, step: list[Tensor], steps: int = 1) -> Contender:
    """Calls for each layer. Any seal that decoding needs comes before them, and a cut then takes them back."""
    calls, tokens = [partial(cache.attend, layer, *step) for layer in range(len(cache.specs))], step[0].shape[2]
    ready = partial(cache.prepare, steps * tokens if tokens <= DECODE_TOKENS else 1)
    return Contender(calls * steps, partial(cache.truncate, cache.length), ready)
