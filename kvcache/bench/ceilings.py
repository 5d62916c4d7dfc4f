"""The fastest that this machine reads its memory, in GB/s."""

from collections.abc import Callable
from functools import partial

import torch

from kvcache.bench.timing import device_time
from kvcache.store.tiers import spare_bytes

_MEMORY_BYTES, _LINK_BYTES = 1 << 30, 256 << 20
_WIDTH = 4096
_ROUNDS = 20  # the fastest counts


def _best(device: torch.device, nbytes: int, *reads: Callable[[], object]) -> float:
    return nbytes / min(device_time(device, [read]) for _ in range(_ROUNDS) for read in reads) / 1e9


def memory(device: torch.device) -> float:
    """Which of torch's reductions keeps up with the memory depends on the device."""
    rows = max(min(_MEMORY_BYTES, spare_bytes(device) // 2) // (8 * _WIDTH), 1)
    data = torch.ones(2 * rows, _WIDTH, dtype=torch.float32, device=device)
    return _best(device, data.nbytes, data.sum, partial(torch.dot, *data.view(2, -1)), partial(torch.mv, data, data[0]))


def link(device: torch.device) -> float:
    return _best(device, _LINK_BYTES, pinned_copy(device, _LINK_BYTES))


def pinned_copy(device: torch.device, nbytes: int) -> Callable[[], object]:
    """A call that queues a copy of this size to the device."""
    pinned = torch.zeros(nbytes, dtype=torch.uint8, pin_memory=device.type == "cuda")
    return partial(torch.empty_like(pinned, device=device).copy_, pinned, non_blocking=True)
