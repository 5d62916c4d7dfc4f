"""How a model's attention reaches a `KVCache`.

A layer hands its new keys to the cache's `update`, and the result to the attention function that its config names.
Ours needs the queries too, so `update` stores nothing and returns a handle, and `attend` does both jobs.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor
from transformers import AttentionInterface

from kvcache.cache import KVCache
from kvcache.errors import UnsupportedError
from kvcache.hf import latent

NAME = "kvcache"
READ_AGAIN = "_kvcache_read_again"  # set on an attention module whose keys a later layer reads too

# transformers builds no mask when it is given a 4-D one. Ours would go unread, and grows as queries times keys.
NO_MASK = torch.empty(0, 0, 0, 0, dtype=torch.bool)

# Keywords that models pass down to attention, and that mean nothing to it.
PASSED_DOWN = frozenset(
    {
        "cache_position",
        "labels",
        "logits_to_keep",
        "num_items_in_batch",
        "output_hidden_states",
        "position_ids",
        "return_dict",
        "token_type_ids",
        "use_cache",
    }
)
_USUAL = {"is_causal": True, "output_attentions": False, "output_router_logits": False}


class Step(NamedTuple):
    """One forward pass."""

    kv: KVCache
    mask: Tensor | None  # None unless the new tokens hold padding. On the host, so that no layer waits for a GPU.


@dataclass(slots=True)
class Handle:
    """A layer's new tokens, until they are stored.

    Not a tensor, so that any other attention function fails on it rather than attend to the new keys alone.
    """

    kv: KVCache
    layer: int
    mask: Tensor | None
    keys: Tensor
    queries: Tensor | None = None  # those of the layer that made the keys, if others read them too

    def to(self, *_: Any, **__: Any) -> Self:
        """Shared keys stay on their own device, and the queries come to them."""
        return self


class _Running(threading.local):
    step: Step | None = None


_running = _Running()


@contextmanager
def running(step: Step | None) -> Iterator[None]:
    """Sends this thread's attention to the step's cache, or with no step, back to the model's own function."""
    outer = _running.step
    try:
        _running.step = step
        yield
    finally:
        _running.step = outer


def is_running() -> bool:
    return _running.step is not None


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
    return Handle(step.kv, layer, step.mask, keys)


def unless_handle(call: Callable[..., Any], key: Handle | Tensor, value: Tensor) -> Any:
    """Stands in for a model's own work on what `update` returned."""
    return (key, value) if isinstance(key, Handle) else call(key, value)


def attend(
    module: Any,
    query: Tensor,
    key: Handle | Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if dropout or not isinstance(key, Handle):  # gradient checkpointing withholds the cache from the layers
        raise UnsupportedError(
            "kvcache is for inference, and this model is training, with attention dropout or gradient checkpointing. "
            "Call model.eval(), or train with no cache."
        )
    _check_keywords(key, sliding_window, others)
    scoring: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sink_logits": s_aux}
    if latent.used_by(module):
        keys = torch.cat([key.keys, value], -1)  # it cached the latent as its key, and the rotary key as its value
        out = key.kv.attend(key.layer, latent.absorb(module, query), keys, key.keys, mask=key.mask, **scoring)
        out = latent.expand(module, out)
    elif (again := READ_AGAIN in vars(module)) or key.queries is not None:
        out = _attend_shared(key, query.to(key.keys.device), value.to(key.keys.device), not again, scoring)
        out = out.to(query.device)
    else:
        out = key.kv.attend(key.layer, query, key.keys, value, mask=key.mask, **scoring)
    if torch.is_grad_enabled():
        out = _NoGradient.apply(out, query, key.keys, value)
    return out.transpose(1, 2), None


def _check_keywords(key: Handle, sliding_window: int | None, others: dict[str, Any]) -> None:
    for name, value in others.items():
        if name not in PASSED_DOWN and value is not None and value is not _USUAL.get(name):
            raise UnsupportedError(
                f"This model's attention was given `{name}`, which kvcache does not apply. Use transformers' own cache."
            )
    if sliding_window is not None and sliding_window != key.kv.specs[key.layer].window:
        raise UnsupportedError(
            f"This model now asks for a sliding window of {sliding_window}, which the cache was not made for. "
            "Call kvcache.attach again."
        )


def _attend_shared(key: Handle, query: Tensor, value: Tensor, store: bool, scoring: dict[str, Any]) -> Tensor:
    """For keys that several layers read. The last reader stores them."""
    if key.queries is None:
        key.queries = query
    tokens = query.shape[2]
    if early := key.keys.shape[2] - tokens:
        # Later layers may run on the last tokens alone. The rest are stored now, with queries to guide their coding.
        mask, key.mask = (None, None) if key.mask is None else key.mask.split([early, tokens], 1)
        keys, key.keys = key.keys.split([early, tokens], 2)
        key.kv.attend(key.layer, key.queries[:, :, :early], keys, value[:, :, :early], mask=mask, **scoring)
    return key.kv.attend(key.layer, query, key.keys, value[:, :, -tokens:], mask=key.mask, store=store, **scoring)


class _NoGradient(torch.autograd.Function):
    """Without this, `backward` would skip attention and give wrong gradients."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *sources: Tensor) -> Tensor:
        return out.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise UnsupportedError("Gradients do not flow through kvcache's attention. Train with no cache.")


AttentionInterface.register(NAME, attend)
