"""KVarN's variance normalization: scales that even out the deviations of a page's rows and columns."""

import math

import torch
from torch import Tensor

_ROUNDS = 16
_LEAST, _MOST = math.exp(-0.3), math.exp(10)


def _deviation(x: Tensor, axis: int) -> Tensor:
    size = torch.linalg.vector_norm(x - x.mean(axis, keepdim=True), dim=axis, keepdim=True)
    return size.mul_(max(x.shape[axis] - 1, 1) ** -0.5).clamp_(1e-8, 1e8)


def _spread(deviations: Tensor) -> Tensor:
    return deviations.amax((-2, -1), keepdim=True) / deviations.amin((-2, -1), keepdim=True)


def column_scales(x: Tensor) -> Tensor:
    """[pages, rows, columns] to fp16 [pages, 1, columns]. The rows' own scales end up in their steps and offsets."""
    best = torch.ones_like(x[..., :1, :])
    least = torch.full_like(x[..., :1, :1], torch.inf)
    down = _deviation(x, -2)
    for _ in range(_ROUNDS):
        columns = down.clamp(_LEAST, _MOST)  # a scale times the deviation that it leaves is the deviation without it
        across = _deviation(x / columns, -1)
        rows = across.clamp(_LEAST, _MOST)
        down = _deviation(x / rows, -2)
        unevenness = _spread(down / columns) + _spread(across / rows)
        best, least = torch.where(unevenness < least, columns, best), least.minimum(unevenness)
    return best.half()
