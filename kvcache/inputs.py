"""Checks on the arguments of a step. Kernels take raw addresses, so nothing may pass that does not fit."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

import numpy as np
import torch
from torch import Tensor

from kvcache.errors import InputError
from kvcache.kernels.call import Scoring
from kvcache.store.layer import LayerStore


class Expected:
    """The tensors that a layer takes."""

    def __init__(self, store: LayerStore) -> None:
        spec = store.spec
        self.batch, self.dtype, self.device = store.batch, store.dtype, store.device
        k, v = spec.layout.k.dim, spec.layout.v.dim
        self._axes = {"q": (spec.q_heads, k), "k": (spec.kv_heads, k), "v": (spec.kv_heads, v)}
        self._default = Scoring(k**-0.5, 0.0, None)

    def tokens(self, **tensors: Tensor) -> int:
        """How many tokens these hold, if they all fit."""
        tokens = 0
        for name, x in tensors.items():
            if not isinstance(x, Tensor):
                raise InputError(f"{name} must be a tensor, not {type(x).__name__}.")
            shape, (heads, dim) = x.shape, self._axes[name]
            if not tokens and len(shape) == 4:
                tokens = shape[2]
            if not tokens or shape != (self.batch, heads, tokens, dim):
                raise InputError(
                    f"{name} has shape {list(shape)}, but this layer takes [batch, heads, tokens, head size] = "
                    f"[{self.batch}, {heads}, {tokens or 'at least 1'}, {dim}]."
                )
            if x.dtype != self.dtype or x.device != self.device:
                raise InputError(
                    f"{name} is {x.dtype} on {x.device}, but the cache was made for {self.dtype} on {self.device}. "
                    "Convert it, or make the cache with that dtype and device."
                )
        return tokens

    def real_tokens(self, mask: Tensor, seen: int, tokens: int) -> np.ndarray | None:
        """Which new tokens are real, as a host array, or None if all are."""
        shapes = (self.batch, tokens), (self.batch, seen + tokens)
        if not isinstance(mask, Tensor) or mask.shape not in shapes or mask.is_floating_point():
            raise InputError(
                f"mask must be a bool or integer tensor that is 0 on padding, of shape {list(shapes[0])} for the new "
                f"tokens or {list(shapes[1])} for all, not {_kind(mask)}."
            )
        real = mask[:, -tokens:].bool().cpu().numpy()
        return None if real.all() else real

    def scoring(self, scale: float | None, softcap: float | None, sink_logits: Tensor | None) -> Scoring:
        if scale is None and softcap is None and sink_logits is None:
            return self._default
        if sink_logits is not None:
            heads = self._axes["q"][0]
            if not isinstance(sink_logits, Tensor) or sink_logits.shape != (heads,):
                raise InputError(f"sink_logits must have one logit a query head, [{heads}], not {_kind(sink_logits)}.")
            sink_logits = sink_logits.detach().to(self.device, torch.float32).contiguous()
        return Scoring(_positive("scale", scale, self._default.scale), _positive("softcap", softcap, 0), sink_logits)


def row_numbers(indices: object, batch: int) -> list[int]:
    rows = indices.tolist() if isinstance(indices, Tensor | np.ndarray) else indices
    listed = rows if isinstance(rows, Sequence) else ()
    if listed and all(type(row) is not bool and isinstance(row, Integral) and 0 <= int(row) < batch for row in listed):
        return [int(row) for row in listed]
    raise InputError(f"batch_indices must list one or more rows, each from 0 to {batch - 1}, not {rows!r:.80}.")


def _positive(name: str, value: float | None, default: float) -> float:
    if value is None:
        return default
    if not isinstance(value, float | Real) or not 0 < value < math.inf:
        raise InputError(f"{name} must be a positive number or None, not {value!r}.")
    return float(value)


def _kind(x: object) -> str:
    return f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
