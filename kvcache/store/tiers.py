"""The two kinds of memory, and a pool of page slots in one of them."""

import sys
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

from kvcache.errors import summary
from kvcache.sizes import describe, power_of_two, round_up

Allocate = Callable[[int], Tensor]  # bytes to a uint8 tensor; raises MemoryError with the reason

_SIZE_BITS = 8  # a pool's size is rounded up to this many binary digits: few slabs, and under 1% unused
_LARGEST_SLAB = 64 << 20
MARGIN = 0.1  # of all memory, left for activations and other programs under "auto"


@torch.inference_mode(False)  # or it could not be written outside that mode
def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """All lasting storage comes from here."""
    try:
        return torch.empty(shape, dtype=dtype, device=device)
    except RuntimeError as error:  # torch's CPU allocator has no error class of its own
        raise MemoryError(f"{device} could not allocate it ({summary(error)})") from None


def ordinary(device: torch.device) -> Allocate:
    return lambda nbytes: empty((nbytes,), torch.uint8, device)


def spare_bytes(device: torch.device) -> int:
    """The free memory of a device, less the margin."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    elif device.type == "cpu":
        memory = psutil.virtual_memory()
        free, total = memory.available, memory.total
    else:
        return sys.maxsize  # it cannot be asked, so it fills until its allocator refuses
    return free - int(MARGIN * total)


@dataclass(frozen=True)
class Tier:
    """One layer's claim on a kind of memory."""

    device: torch.device
    allocate: Allocate
    limit: int | None  # None grows while memory is free
    spent: str = "its budget is spent"  # what to say at the limit
    most_slots: int | None = None
    granule: int = 1  # the pool holds a multiple of this many slots, where the limit allows
    keep_free: int = 0  # with no limit: what to leave free beyond the margin,
    share_of_free: float = 1  # and how much of the rest one step may take
    unspent: Callable[[], int] | None = None  # of a budget of which `limit` is a share
    overdraws: bool = False  # whether it may take what it needs of that, past its share

    def room(self, held: int) -> int:
        if self.limit is None:
            return int((spare_bytes(self.device) - self.keep_free) * self.share_of_free)
        return self.limit - held


def pool_slots(needed: int, granule: int = 1) -> int:
    """The size of a pool that has had to hold this many. It does not depend on the steps by which it grew."""
    return round_up(needed, granule * power_of_two((needed // granule >> _SIZE_BITS) + 1))


class Slot(NamedTuple):
    slab: Tensor  # uint8 [slots, slot bytes]
    place: int
    address: int
    pool: "weakref.ref[Pool]"  # a fork may hold the slot after the pool has gone

    def give_back(self) -> None:
        if (pool := self.pool()) and id(self.slab) in pool.slabs:
            pool.free.append(self)


class Pool:
    """Equal slots, cut from slabs that never move."""

    def __init__(self, tier: Tier, slot_bytes: int) -> None:
        self.tier, self.slot_bytes = tier, slot_bytes
        self.slabs: dict[int, Tensor] = {}  # by id
        self.free: deque[Slot] = deque()
        self.slots = 0
        self.borrowed = 0  # slots of other pools that its owner holds
        self.overhead = 0  # bytes that its owner holds beside slots
        self.refusal = ""  # why it last stopped growing

    @property
    def held(self) -> int:
        return self.overhead + (self.slots + self.borrowed) * self.slot_bytes

    def reserve(self, count: int, beside: int = 0) -> int:
        """Grows until `count` slots are free, as far as it can. Returns the number missing.

        `beside` is the bytes that another pool holds under the same limit.
        """
        if len(self.free) < count:
            tier, slots = self.tier, self.slots + self.borrowed
            needed = count - len(self.free)
            wanted = pool_slots(slots + needed, tier.granule) - slots
            room = tier.room(self.held + beside) // self.slot_bytes
            if tier.unspent:
                room = min(max(room, needed * tier.overdraws), tier.unspent() // self.slot_bytes)
            self.refusal = "free memory has run out" if tier.limit is None else tier.spent
            if tier.most_slots is not None and tier.most_slots - slots <= room:
                room, self.refusal = tier.most_slots - slots, "`vram_cells` is reached"
            self._grow(min(wanted, room), spare_last=wanted >= room)
        return max(count - len(self.free), 0)

    def release(self, slab: Tensor) -> None:
        """Gives up a slab in which its owner has no page."""
        del self.slabs[id(slab)]
        self.free = deque(slot for slot in list(self.free) if slot.slab is not slab)
        self.slots -= len(slab)

    def _grow(self, slots: int, spare_last: bool) -> None:
        """The last slot of a budget gets a slab of its own, which is cheap to give up when the page table grows."""
        while slots > 0:
            count = max(min(slots - spare_last, _LARGEST_SLAB // self.slot_bytes), 1)
            try:
                slab = self.tier.allocate(count * self.slot_bytes).view(count, self.slot_bytes)
            except MemoryError as error:
                self.refusal = f"a further {describe(count * self.slot_bytes)} was refused, as {error}"
                return
            self.slabs[id(slab)], first, me = slab, slab.data_ptr(), weakref.ref(self)
            self.slots += count
            self.free.extend(Slot(slab, place, first + place * self.slot_bytes, me) for place in range(count))
            slots -= count
