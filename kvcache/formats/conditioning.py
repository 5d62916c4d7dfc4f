"""What is done to values before they are coded, so that no channel dominates the error."""

import functools
import hashlib

import torch
from torch import Tensor

# Floors, as shares of the mean over a page's channels. Real text makes some channels constant,
# and a channel that this page's queries ignore may still matter to later ones.
KEY_FLOOR = 2.0**-8
QUERY_FLOOR = 2.0**-6
LEAST_SIZE = 1e-15


def rotation_block(width: int) -> int:
    """Channels are rotated in blocks of the largest power of two that divides their number."""
    return width & -width


def sign_bits(width: int) -> bytes:
    """Bit c (little-endian) is set where channel c is negated. Part of the stored format, so never to change."""
    return hashlib.shake_128(b"kvcache").digest(width // 8)


@functools.cache
@torch.inference_mode(False)
def rotation(width: int, device: torch.device, signed: bool = True) -> Tensor:
    """The orthogonal R of `rotate(x) = x @ R`: fixed random signs, then a Walsh-Hadamard transform."""
    block, bits = rotation_block(width), int.from_bytes(sign_bits(width), "little") if signed else 0
    with torch.device("cpu"):
        hadamard = torch.ones(1, 1, dtype=torch.float32)
        while len(hadamard) < block:
            hadamard = torch.kron(torch.tensor([[1, 1], [1, -1]]), hadamard)
        signs = torch.tensor([[1 - 2 * (bits >> channel & 1)] for channel in range(width)])
    return (signs * torch.block_diag(*[hadamard * block**-0.5] * (width // block))).to(device)


def _floored(deviation: Tensor, share: float) -> Tensor:
    return torch.maximum(deviation, deviation.mean(-1, keepdim=True) * share + LEAST_SIZE)


def condition(k: Tensor, energy: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """`(k - mean) / balance`, and bfloat16 [pages, 2, width] of the mean and the balance.

    `k` and `energy` (squared queries) are [pages, tokens, width], and zero where `real` is false.
    """
    count = real.sum(1, keepdim=True).clamp_min_(1)
    mean = (k.sum(1, keepdim=True) / count).bfloat16()
    centred = (k - mean).mul_(real)
    key_size = _floored((centred.square().sum(1, keepdim=True) / count).sqrt_(), KEY_FLOOR)
    query_size = _floored((energy.sum(1, keepdim=True, dtype=torch.float32) / count).sqrt_(), QUERY_FLOOR)
    balance = (key_size / query_size).sqrt_().bfloat16()
    return centred.div_(balance), torch.cat([mean, balance], 1)


def restore(conditioned: Tensor, statistics: Tensor) -> Tensor:
    """Undoes `condition`, in place."""
    mean, balance = statistics.split(1, 1)
    return conditioned.mul_(balance).add_(mean)
