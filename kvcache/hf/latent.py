"""Multi-head latent attention (DeepSeek), without expanding the cache.

The model caches one latent vector and one rotary key a token, and `kv_b_proj` expands the latent to each head's key
and value. That map is linear, so its key half can be applied to the query instead, and its value half to the output.
All heads then share one KV head, whose key is the latent and the rotary key, and whose value is the latent.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from kvcache.errors import UnsupportedError
from kvcache.geometry import DTYPES
from kvcache.hf import ranks


def used_by(module: Any) -> bool:
    return hasattr(type(module), "expand_kv")


def sizes(module: Any) -> tuple[int, int]:
    """Of a cached key and value."""
    return module.kv_lora_rank + module.qk_rope_head_dim, module.kv_lora_rank


def check(module: Any) -> None:
    """The projection is never called, so its matrix must be all there is to it."""
    projection = module.kv_b_proj
    if type(projection) is not torch.nn.Linear:
        _refuse(f"is of the class {type(projection).__name__}")
    weight = ranks.local(projection.weight)
    if type(weight) not in (Tensor, torch.nn.Parameter) or weight.dtype not in DTYPES:
        _refuse(f"has quantized weights ({type(weight).__name__}, {weight.dtype})")
    if weight.is_meta:
        _refuse("is offloaded")


def check_quantization(fields: Any) -> None:
    """From a config, which names the projection only to exempt it."""
    if fields and "kv_b_proj" not in str(fields):
        _refuse("is quantized in this checkpoint")


def _refuse(problem: str) -> NoReturn:
    raise UnsupportedError(
        f"kvcache folds this model's kv_b_proj into its queries, and cannot, as it {problem}. Load kv_b_proj as a "
        "plain Linear on the layer's device (unquantized, with any adapter merged), or use transformers' own cache."
    )


def absorb(module: Any, query: Tensor) -> Tensor:
    """Queries for the cached keys."""
    check(module)  # an adapter may have been added since `attach`
    plain, rotary = query.split([module.qk_nope_head_dim, module.qk_rope_head_dim], -1)
    return torch.cat([torch.einsum("bhtd,hdr->bhtr", plain, _halves(module)[0]), rotary], -1)


def expand(module: Any, out: Tensor) -> Tensor:
    """Each head's output, from its mean of the latents."""
    return torch.einsum("bhtr,hdr->bhtd", out, _halves(module)[1])


def _halves(module: Any) -> list[Tensor]:
    """Views of the maps to keys and to values, each [heads, head size, latent size]."""
    widths = [module.qk_nope_head_dim, module.v_head_dim]
    return list(ranks.local(module.kv_b_proj.weight).view(-1, sum(widths), module.kv_lora_rank).split(widths, 1))
