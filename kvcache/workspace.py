"""The memory that a call needs for a while, and the tile size that bounds it."""

from dataclasses import dataclass

import torch

from kvcache.formats.layout import PAGE
from kvcache.sizes import power_of_two
from kvcache.spec import ENDLESS, LayerSpec

# Bytes alive at once, for each value of a tile, in attention and in the codecs. tests/test_budget.py holds them to it.
_PER_QUERY_VALUE = 14
_PER_KV_VALUE = 28
_FLASH_ROWS = 20_000  # float32 outputs inside torch's flash kernel, when it splits few queries over many SMs
_MOST_QUERY_VALUES = 1 << 27  # in a tile; only latent attention, with its wide heads, comes near
_MOST_GATHERED = 4


def gathered_tiles(spec: LayerSpec, dtype: torch.dtype) -> int:
    """How many tiles of K and V fit in the 4 bytes a query value that 16-bit queries and outputs leave unused."""
    return min(spec.group, _MOST_GATHERED) if dtype.itemsize == 2 else 0


@dataclass(frozen=True)
class Workspace:
    """Tensors that live for one call. Tiles follow the geometry and never the budget, or a budget would change bits."""

    tile: int  # tokens: a chunk of queries, a span of keys, a batch for the encoder
    nbytes: int

    @classmethod
    def of(cls, spec: LayerSpec, device: torch.device) -> "Workspace":
        width = max(spec.layout.k.width, spec.layout.v.width)
        # A CPU is fastest when a tile fits its cache. A GPU needs large tiles to hide its launches, in all but toys.
        values = power_of_two(spec.q_heads * width)
        best = min(values, 512) if device.type == "cpu" else min(values**2 // 256, 4096, _MOST_QUERY_VALUES // values)
        tile = max(best, 2 * PAGE)
        per_token = width * (_PER_QUERY_VALUE * spec.q_heads + _PER_KV_VALUE * spec.kv_heads)
        masks, scores = tile * (2 if spec.window == ENDLESS else 6), 4 * 32 * spec.q_heads  # see kernels/dense.py
        return cls(tile, tile * (per_token + masks + scores) + (device.type == "cuda") * _FLASH_ROWS * 4 * width)

    def holds(self, nbytes: int) -> bool:
        """Whether this much fits beside the encoder."""
        return nbytes <= self.nbytes // 8
