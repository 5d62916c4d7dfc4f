"""The most memory that some work holds."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil
import torch

_PERIOD = 0.002  # seconds between looks


@contextmanager
def of_process(pid: int | None = None) -> Iterator[Callable[[], int]]:
    """Yields a function that gives the largest resident size so far. By default the process is this one."""
    process, done, most = psutil.Process(pid), threading.Event(), 0

    def look() -> int:
        nonlocal most
        with suppress(psutil.Error):  # it has ended
            size = process.memory_info().rss
            most = max(most, size)
        return most

    def watch() -> None:
        while not done.wait(_PERIOD):
            look()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield look
    finally:
        done.set()
        watcher.join()


@contextmanager
def added(device: torch.device) -> Iterator[Callable[[], int]]:
    """The same for a device's memory, beyond what it holds now."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        yield lambda: torch.cuda.max_memory_allocated(device) - before
    else:
        with of_process() as peak:
            before = peak()
            yield lambda: peak() - before
