"""`position_window_staged`: host pages are copied into VRAM ahead of their layer, while other layers compute.

Layers take turns at two lanes. As soon as a layer's kernel is queued, its lane is filled for the next
layer that uses it. Only the page table's addresses differ from reading in place, so the bits do not.
Pages that have no seat in the lane are still read in place. Seats belong to slots and not to pages, so a captured
step stays right as pages come and go.
"""

from collections.abc import Sequence
from itertools import islice
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from kvcache import capture
from kvcache.kernels.call import Decode
from kvcache.stopwatch import timed
from kvcache.store.body import Body, runs
from kvcache.store.tiers import ordinary
from kvcache.tactics.shares import LANES

Copies = list[tuple[Tensor, Tensor]]  # (target, source)
_AHEAD = 4  # free slots that get seats too, so that a graph lasts for some spills


class Lane:
    """A buffer, and the copies into it. Here they are done at once, which is all that a CPU can do."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.buffer = ordinary(device)(nbytes)
        self._content: object = None

    @timed("copy")
    def fill(self, copies: Copies, content: object) -> None:
        """Starts the copies after all work so far, unless `content` names what the lane holds."""
        if copies and content != self._content:
            self._content = None
            self._start(copies)
            self._content = content

    def clear(self) -> None:
        """Leaves it to others."""
        self.wait()
        self._content = None

    def _start(self, copies: Copies) -> None:
        for target, source in copies:
            target.copy_(source, non_blocking=True)

    def wait(self) -> None:
        """Later work waits for the copies."""


class StreamLane(Lane):
    def __init__(self, nbytes: int, device: torch.device) -> None:
        super().__init__(nbytes, device)
        self._stream, self._busy = torch.cuda.Stream(device), False
        self.buffer.record_stream(self._stream)  # or torch could reuse its memory while a last copy is under way

    def _start(self, copies: Copies) -> None:
        self._busy = True
        self._stream.wait_stream(torch.cuda.current_stream(self.buffer.device))
        with torch.cuda.stream(self._stream):
            super()._start(copies)

    def wait(self) -> None:
        if self._busy:  # a capture may wait only for work that it has started
            torch.cuda.current_stream(self.buffer.device).wait_stream(self._stream)
            self._busy = False


def make_lanes(nbytes: int, device: torch.device) -> list[Lane]:
    return [(StreamLane if device.type == "cuda" else Lane)(nbytes, device) for _ in range(LANES if nbytes else 0)]


class Passenger:
    """One layer's pages on a lane."""

    def __init__(self, body: Body, lane: Lane) -> None:
        self._body, self.lane, self._version = body, lane, -1
        self._copies: Copies = []
        self._seats = lane.buffer[: len(lane.buffer) // body.slot_bytes * body.slot_bytes].view(-1, body.slot_bytes)

    def board(self) -> None:
        self.lane.fill(self._copies, (id(self), self._body.version))

    def follow(self) -> bool:
        """Deals the seats again if they no longer suit the pages, and says whether it did."""
        body, seats = self._body, self._seats
        if self._version == body.version:
            return False
        slots = [page.slot for page in body.far]
        seated = sum(slot.address in body.mirror for slot in slots)
        stale = (seated < len(slots) and len(body.mirror) < len(seats)) or len(body.mirror) - seated > 2 * _AHEAD
        if stale:
            slots = sorted(slots, key=attrgetter("address")) + list(islice(body.host.free, _AHEAD if slots else 0))
            del slots[len(seats) :]
            self._copies = [(seats[part], memory) for part, memory in runs(slots)]
            body.mirror = {slot.address: seats.data_ptr() + seat * body.slot_bytes for seat, slot in enumerate(slots)}
            body.publish()
        self._version = body.version
        return stale


def board(bodies: Sequence[Body], lanes: Sequence[Lane]) -> list[Passenger]:
    return [Passenger(body, lanes[index % LANES]) for index, body in enumerate(bodies)]


def around(decode: Decode, passengers: Sequence[Passenger], index: int) -> Decode:
    """A layer's decode step, with staging around it."""
    mine, wraps = passengers[index], index + LANES >= len(passengers)
    following = passengers[index % LANES if wraps else index + LANES]

    def step(*arguments: Any) -> None:
        mine.board()  # done already, unless its pages have changed or the layers came out of turn
        mine.lane.wait()
        decode(*arguments)
        if not (wraps and capture.in_progress(mine.lane.buffer.device)):  # a graph cannot copy for the next replay
            following.board()

    return step
