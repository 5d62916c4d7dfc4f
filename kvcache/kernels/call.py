"""The record that a native decode kernel gets, on the GPU and on the CPU alike."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvcache.formats.layout import PageLayout
from kvcache.spec import LayerSpec

# An address, and strides in elements.
_VIEW = np.dtype([(name, np.int64) for name in ("at", "row", "head", "token", "channel")])
_FIXED = (
    *("ring_k", "ring_v", "ring_energy", "lengths", "directory", "borders", "far"),
    *("batch", "kv_heads", "group", "tail", "sinks", "window", "sink_slots", "ring_slots"),
    *("exact_splits", "body_splits", "ledger"),
)
# `struct Call` in cuda/call.cuh has the same fields, and says what they mean.
CALL = np.dtype(
    [
        *((name, _VIEW) for name in ("q", "k", "v", "out", "lse")),
        *((name, np.int64) for name in ("sink_logits", "first_row", "rows", "tokens")),
        *((name, np.float32) for name in ("scale", "softcap")),
        *((name, np.int64) for name in _FIXED),
        ("refine", np.float64),
    ]
)
_CHANGING = struct.Struct("=29q2f")
_ABSENT = (0,) * 5
_QUAD_CHANNELS = 512  # quads x width: what shared memory and the output's registers can hold


def most_quads(layout: PageLayout) -> int:
    """The fours of queries that one block of the CUDA kernel can serve."""
    return min(max(_QUAD_CHANNELS // max(layout.k.width, layout.v.width), 1), 4)


class Scoring(NamedTuple):
    """A score is `q . k * scale`, then `softcap * tanh(score / softcap)` unless `softcap` is 0."""

    scale: float
    softcap: float
    sink_logits: Tensor | None  # contiguous float32 [query heads]: one more logit in each softmax, with no value


@dataclass(frozen=True)
class Operands:
    """A layer's storage. These tensors keep their addresses for as long as it lives."""

    spec: LayerSpec
    ring: list[Tensor]
    lengths: Tensor
    directory: Tensor
    borders: Tensor | None = None  # for each row, the first page to read
    far: bool = False  # the CPU alone: read the pages before the border, and nothing else
    ledger: Tensor | None = None  # see refine.py


Launch = Callable[[np.ndarray, int, int], None]  # the record, its `rows` and its `tokens`
Decode = Callable[[int, Tensor, Tensor, Tensor, Tensor, Tensor | None, Scoring], None]  # a Decoder, or a wrapper of one


class Decoder:
    """Appends up to 16 tokens to the ring, attends, and advances `lengths`, in one launch, or three with `refine`.

    The pages that those queries read must be sealed. `known` has fields of the record that the route decides.
    """

    def __init__(self, operands: Operands, launch: Launch, **known: int) -> None:
        self._operands, self._launch = operands, launch  # the record has only addresses, so this keeps them alive
        self._record = np.zeros(1, CALL)
        self._bytes = self._record.view(np.uint8).data
        known |= dict(zip(("ring_k", "ring_v", "ring_energy"), map(Tensor.data_ptr, operands.ring), strict=False))
        known |= {"lengths": operands.lengths.data_ptr(), "directory": operands.directory.data_ptr()}
        known |= {"batch": len(operands.lengths), "far": operands.far}
        known |= {name: x.data_ptr() for name in ("borders", "ledger") if (x := getattr(operands, name)) is not None}
        for name in (*_FIXED, "refine"):
            self._record[name] = known.get(name, getattr(operands.spec, name, 0))

    def __call__(
        self, first_row: int, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor | None, scoring: Scoring
    ) -> None:
        rows, _, tokens, _ = q.shape
        scale, softcap, sink_logits = scoring
        _CHANGING.pack_into(
            self._bytes, 0,
            q.data_ptr(), *q.stride(), k.data_ptr(), *k.stride(), v.data_ptr(), *v.stride(),
            out.data_ptr(), *out.stride(), *(_ABSENT if lse is None else (lse.data_ptr(), *lse.stride(), 0)),
            0 if sink_logits is None else sink_logits.data_ptr(), first_row, rows, tokens, scale, softcap,
        )  # fmt: skip
        self._launch(self._record, rows, tokens)
