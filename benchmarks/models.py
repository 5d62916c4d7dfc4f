"""Models with random weights, and caches that hold a prompt which was never computed. Neither changes a step's time."""

from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig

import kvcache

LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
SMOLLM_135M = {
    "vocab_size": 49_152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


def with_random_weights(sizes: dict[str, Any], device: torch.device) -> Any:
    """It has no token that ends a text, so it generates as many as it is asked for."""
    config = LlamaConfig(**sizes, max_position_embeddings=1 << 18, bos_token_id=None, eos_token_id=None)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa").eval()


def keys_and_values(model: Any, tokens: int) -> tuple[Tensor, ...]:
    shape = 2, 1, model.config.num_key_value_heads, tokens, model.config.head_dim
    return torch.randn(shape, dtype=model.dtype, device=model.device).unbind()


def stock_cache(model: Any, ids: Tensor, cache: Any) -> Any:
    for layer in range(model.config.num_hidden_layers):
        cache.update(*keys_and_values(model, ids.shape[1]), layer)
    return cache


def attached_cache(model: Any, ids: Tensor, **settings: Any) -> Any:
    """It reuses only tokens whose ids it has seen. So they pass through the model, whose layers just append noise."""
    cache = kvcache.attach(model, **settings)

    def append(layer: int, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        cache.kv.append(layer, *keys_and_values(model, hidden.shape[1]))
        return hidden

    with ExitStack() as patches:
        for index, layer in enumerate(model.model.layers):
            patches.enter_context(patch.object(layer, "forward", partial(append, index)))
        model(ids, past_key_values=cache, logits_to_keep=1)
    return cache
