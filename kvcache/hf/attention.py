"""How a model's attention reaches a `KVCache`.

A layer hands its new keys to the cache's `update`, and the result to the attention function that its config names.
Ours needs the queries too, so `update` stores nothing and returns a handle, and `attend` does both jobs.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers import AttentionInterface

from kvcache.cache import KVCache
from kvcache.errors import UnsupportedError

NAME = "kvcache"

# transformers builds no mask when it is given a 4-D one. Ours would go unread, and grows as queries times keys.
NO_MASK = torch.empty(0, 0, 0, 0, dtype=torch.bool)


class Step(NamedTuple):
    """One forward pass."""

    kv: KVCache
    mask: Tensor | None  # None unless the new tokens hold padding. On the host, so that no layer waits for a GPU.


class Handle(NamedTuple):
    """Not a tensor, so that any other attention function fails on it rather than attend to the new keys alone."""

    step: Step
    layer: int
    keys: Tensor


class _Running(threading.local):
    step: Step | None = None


_running = _Running()


@contextmanager
def running(step: Step) -> Iterator[None]:
    """Sends this thread's attention to the step's cache."""
    outer = _running.step
    try:
        _running.step = step
        yield
    finally:
        _running.step = outer


class ConfigView:
    """An attention module's config: the model's own, but it names our function while this thread runs a step.

    The real config is never written to, so calls with other caches, other threads, and other models that share it
    all keep the attention that they had.
    """

    def __init__(self, config: Any) -> None:
        self.viewed = config

    @property
    def _attn_implementation(self) -> str:
        return self.viewed._attn_implementation if _running.step is None else NAME

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # copy and pickle ask before `viewed` is set
            raise AttributeError(name)
        return getattr(self.viewed, name)


def handle(layer: int, keys: Tensor) -> Handle:
    if (step := _running.step) is None:
        raise UnsupportedError(
            "This cache was given to a model that is not attached, or to an inner module of one. "
            "Pass it to the model that kvcache.attach was given, before kvcache.detach."
        )
    return Handle(step, layer, keys)


def attend(
    module: Any,
    query: Tensor,
    key: Handle | Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if dropout or not isinstance(key, Handle):  # gradient checkpointing withholds the cache from the layers
        raise UnsupportedError(
            "kvcache is for inference, and this model is training, with attention dropout or gradient checkpointing. "
            "Call model.eval(), or train with no cache."
        )
    (kv, mask), layer, keys = key
    out = kv.attend(layer, query, keys, value, mask=mask, scale=scaling)
    if torch.is_grad_enabled():
        out = _NoGradient.apply(out, query, keys, value)
    return out.transpose(1, 2), None


class _NoGradient(torch.autograd.Function):
    """Without this, `backward` would skip attention and give wrong gradients."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *sources: Tensor) -> Tensor:
        return out.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise UnsupportedError("Gradients do not flow through kvcache's attention. Train with no cache.")


AttentionInterface.register(NAME, attend)
