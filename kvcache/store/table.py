"""The page table, through which kernels find pages on either tier."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from kvcache.spec import ENDLESS
from kvcache.store.tiers import empty

FIRST_CAPACITY = 1024  # pages a row


def table_bytes(capacity: int, batch: int, refined: bool = False) -> int:
    return 8 * (capacity * (1 + refined) * batch + 2 + batch)


class PageTable:
    """`entries[page % capacity, 0, row]` is the address of a slot. If it is `refined`, column 1 has the exact rows'.

    Kernels reach it through `directory`, which holds its address and `capacity - 1`. So it can grow
    while the arguments of a launch stay the same. Then comes the most tokens that each row may reach: see `allow`.
    """

    def __init__(self, batch: int, device: torch.device, refined: bool = False) -> None:
        self.batch, self.refined = batch, refined
        self.directory = empty((2 + batch,), torch.int64, device)
        self.limits = self.directory[2:]
        self.allow([ENDLESS] * batch)
        self.resize(FIRST_CAPACITY)

    @property
    def nbytes(self) -> int:
        return table_bytes(self.capacity, self.batch, self.refined)

    def resize(self, capacity: int) -> None:
        """Starts an empty table, whose capacity is a power of two."""
        self.entries = empty((capacity, 1 + self.refined, self.batch), torch.int64, self.directory.device)
        self.capacity = capacity
        upload(self.directory[:2], [self.entries.data_ptr(), capacity - 1])

    def allow(self, limits: Sequence[int]) -> None:
        """Guards the replay of a graph, which could otherwise read a page that is not sealed.

        For a row that would pass its limit, the CUDA kernel stores nothing, answers NaN, and sets the limit to -1.
        """
        upload(self.limits, limits)

    def publish(self, *columns: Sequence[tuple[Iterable[int], Sequence[int]]]) -> None:
        """Writes the table, from each row's page numbers and their addresses.

        Where two pages share an entry, the later one has it: the other has left the window.
        """
        entries = np.zeros(self.entries.shape, np.int64)
        for column, rows in enumerate(columns):
            for row, (numbers, addresses) in enumerate(rows):
                entries[np.fromiter(numbers, np.int64) % self.capacity, column, row] = addresses
        upload(self.entries, entries)


def upload(target: torch.Tensor, values: np.ndarray | Sequence[int]) -> None:
    """Copies in stream order. CUDA stages pageable memory before it returns, so the source may go at once."""
    target.copy_(torch.from_numpy(np.asarray(values, np.int64)), non_blocking=target.is_cuda)
