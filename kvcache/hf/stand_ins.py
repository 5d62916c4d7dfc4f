"""For benchmarks: models with random weights, and caches that hold a prompt which was never computed.

Neither changes the time of a step.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig

from kvcache.bench.case import Model
from kvcache.hf import AttachedCache, attach, detach, models


class Prompt(NamedTuple):
    ids: Tensor
    mask: Tensor

    @classmethod
    def of(cls, mask: Tensor, sizes: Model, device: torch.device) -> Self:
        return cls(torch.randint(sizes.vocabulary, mask.shape, device=device), mask.to(device, torch.long))

    @property
    def past(self) -> "Prompt":
        """All but the last token, which the first step feeds."""
        return Prompt(self.ids[:, :-1], self.mask[:, :-1])


def model(sizes: Model, dtype: torch.dtype, device: torch.device) -> Any:
    """It has no token that ends a text, so it generates as many as it is asked for."""
    config = LlamaConfig(
        vocab_size=sizes.vocabulary,
        hidden_size=sizes.hidden,
        intermediate_size=sizes.mlp,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.q_heads,
        num_key_value_heads=sizes.kv_heads,
        head_dim=sizes.head_dim,
        max_position_embeddings=1 << 21,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=None,
    )
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa").eval()


def generate(model: Any, prompt: Prompt, cache: Any, **options: Any) -> Tensor:
    """Greedy. With no cache, transformers makes its own."""
    options |= {} if cache is None else {models.cache_keyword(model): cache}
    return model.generate(prompt.ids, attention_mask=prompt.mask, do_sample=False, **options)


def keys_and_values(model: Any, batch: int, tokens: int) -> tuple[Tensor, ...]:
    shape = 2, batch, model.config.num_key_value_heads, tokens, model.config.head_dim
    return torch.randn(shape, dtype=model.dtype, device=model.device).unbind()


def filled(model: Any, prompt: Prompt, stock_cache: Any) -> Any:
    past = keys_and_values(model, *prompt.past.ids.shape)
    for layer in range(model.config.num_hidden_layers):
        stock_cache.update(*past, layer)
    return stock_cache


@contextmanager
def attached(model: Any, prompt: Prompt | None, settings: dict[str, Any]) -> Iterator[AttachedCache]:
    try:
        with closing(attach(model, **settings)) as cache:
            if prompt is not None:
                _fill(model, prompt.past, cache)
            yield cache
    finally:
        detach(model)


def _fill(model: Any, prompt: Prompt, cache: AttachedCache) -> None:
    """It reuses only tokens whose ids it has seen. So they pass through the model, whose layers just append noise."""
    layers, mask = model.model.layers, prompt.mask.cpu()
    seen = [0] * len(layers)

    def append(index: int, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        batch, tokens, _ = hidden.shape
        cache.kv.append(index, *keys_and_values(model, batch, tokens), mask=mask[:, seen[index] :][:, :tokens])
        seen[index] += tokens
        return hidden

    for index, layer in enumerate(layers):
        layer.forward = partial(append, index)
    try:
        generate(model, prompt, cache, max_new_tokens=1)
    finally:
        for layer in layers:
            del layer.forward
