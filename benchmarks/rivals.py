"""Caches that `attach` does not make: transformers', llama.cpp's, and any cache under synthetic outliers.

Each is a `Store`, which takes a layer's new tokens, and gives the keys and values that their queries read.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, QuantizedCache
from transformers.models.llama.modeling_llama import rotate_half

import kvcache
from kvcache.errors import unknown
from kvcache.formats.conditioning import rotation

Store = Callable[[int, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]  # layer, q, k, v
PATTERNS = ("gain", "bias")
_SLOW_CHANNELS = (20, 29)  # of 64
_GAIN, _BIAS = 16, 20


def ours(model: Any, **settings: Any) -> Store:
    cache = kvcache.attach(model, **settings).kv

    def store(layer: int, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        cache.attend(layer, q, k, v)
        return cache.read(layer)

    return store


def quantized_cache(model: Any) -> Store:
    """The real one, at its defaults: 4 bits in groups of 64. It needs optimum-quanto.

    It codes its first call whole, and then its residual each time that holds 128 tokens, after the call has read it.
    So steps of 128 read what decoding reads after a prompt of 128.
    """
    cache = QuantizedCache("quanto", model.config)
    return lambda layer, q, k, v: cache.update(k, v, layer)


def llama_cpp() -> Store:
    """A simulation of `q4_0` there: a Hadamard rotation, no conditioning, and no token exact, not even the newest."""
    layers: dict[int, Tensor] = {}

    def store(layer: int, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        signed = rotation(k.shape[-1], k.device)
        hadamard = signed * signed[:, :1].sign()
        new = kvcache.formats.get("q4_0").round_trip(torch.stack([k, v]) @ hadamard) @ hadamard.T
        layers[layer] = both = torch.cat([layers[layer], new], -2) if layer in layers else new
        return both[0], both[1]

    return store


def with_outliers(model: Any, pattern: str, inner: Store) -> Store:
    """`inner` gets keys with outliers, which are taken off what it gives back. So the exact model is unchanged.

    gain: two RoPE pairs times 16 in K, and divided by 16 in Q, as by the weights of a norm.
    bias: 20 times the head's RMS, added to two slow channels before RoPE, as by a projection's bias.
    """
    if pattern not in PATTERNS:
        raise unknown("pattern", pattern, PATTERNS)
    dim = model.config.head_dim
    slow = torch.zeros(dim).index_fill(0, torch.tensor(_SLOW_CHANNELS) * dim // 64, 1)
    gain = 1 + (_GAIN - 1) * (slow + slow.roll(dim // 2)) * (pattern == "gain")
    bias = _BIAS * slow * (pattern == "bias")
    cos, sin = model.model.rotary_emb(bias, torch.arange(model.config.max_position_embeddings)[None])
    rotated, sizes, seen = (bias * cos + rotate_half(bias) * sin)[0], dict[int, Tensor](), dict[int, int]()

    def store(layer: int, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        size = sizes.setdefault(layer, k[:, :, 4:].square().mean((2, 3), keepdim=True).sqrt())
        seen[layer] = seen.get(layer, 0) + k.shape[2]
        offset = size * rotated[: seen[layer]]
        keys, values = inner(layer, q / gain, k * gain + offset[:, :, -k.shape[2] :], v)
        return (keys - offset) / gain, values

    return store


class StoreReader:
    """A model whose attention reads from a store."""

    def __init__(self, model: Any, store: Store) -> None:
        self._model, self._store, self._seen = model, store, 0

    def __call__(self, ids: Tensor, keep: int) -> Tensor:
        model, positions = self._model, torch.arange(self._seen, self._seen + len(ids))[None]
        self._seen += len(ids)
        own = model.config._attn_implementation
        model.set_attn_implementation("store")
        out = model(ids[None], position_ids=positions, use_cache=False, logits_to_keep=keep, store=self._store)
        model.set_attn_implementation(own)
        return out.logits[0]


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, _: Any, store: Store, **options: Any) -> tuple[Tensor, None]:
    k, v = store(module.layer_idx, q, k, v)
    seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
    return scaled_dot_product_attention(q, k, v, seen, scale=options["scaling"], enable_gqa=True).transpose(1, 2), None


AttentionInterface.register("store", _attend)
