"""Times rivals in turns, so that noise reaches all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from kvcache.clock import Calls, mean_ms

Clock = Callable[[Calls], float]  # to the mean seconds of a call
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 31
_PATIENCE = 1.0  # seconds, after which a race stops at its least rounds


class Contender(NamedTuple):
    """The calls of a round touch different memory, so that no hardware cache helps."""

    calls: Calls
    reset: Callable[[], object] = lambda: None  # untimed, after each round
    ready: Callable[[], object] = lambda: None  # and before it


def race(contenders: Mapping[str, Contender], clock: Clock) -> dict[str, float]:
    """The median seconds of one call, after a round to warm up."""

    def lap() -> list[float]:
        times = []
        for calls, reset, ready in contenders.values():
            ready()
            times.append(clock(calls))
            reset()
        return times

    lap()
    laps, end = list[list[float]](), time.monotonic() + _PATIENCE
    while len(laps) < (_MOST_ROUNDS if time.monotonic() < end else _LEAST_ROUNDS):
        laps.append(lap())
    return dict(zip(contenders, map(statistics.median, zip(*laps, strict=True)), strict=True))


def wait(device: torch.device) -> None:
    getattr(torch, device.type).synchronize(device)


def device_time(device: torch.device, calls: Calls) -> float:
    """On a GPU it leaves out Python's time, as a CUDA graph would."""
    return mean_ms(calls, device) / 1e3


def host_time(device: torch.device, calls: Calls) -> float:
    """Until the work is queued."""
    wait(device)
    return device_time(torch.device("cpu"), calls)


def wall_time(device: torch.device, calls: Calls) -> float:
    """Until the work is done."""
    return host_time(device, [*calls, lambda: wait(device)]) * (len(calls) + 1) / len(calls)
