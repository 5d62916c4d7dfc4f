"""All that kvcache asks of torch's CUDA graphs."""

import functools
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from kvcache.settings import switched_on

# cuBLAS keeps a workspace for each stream that it meets, so all captures on a device take turns at one.
_stream = functools.cache(torch.cuda.Stream)
turn = threading.RLock()  # hold it too for anything that waits for the whole device, which would spoil a capture


@contextmanager
def _undisturbed() -> Iterator[None]:
    """The garbage collector could free another cache's pinned memory or graphs, which spoils a capture."""
    with turn:
        collects = gc.isenabled()
        try:
            gc.disable()
            yield
        finally:
            if collects:
                gc.enable()


class CudaGraphs:
    """Makes the graphs of one cache. They are replayed one at a time, and so share their working memory."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, _stream(device)
        self._latest: torch.cuda.CUDAGraph | None = None  # torch cannot reuse a pool whose graphs are all gone

    @staticmethod
    def in_progress() -> bool:
        return torch.cuda.is_current_stream_capturing()

    def rehearse(self, step: Callable[[], Any]) -> Any:
        """Runs `step` on the stream that will capture it, for which libraries such as cuBLAS set up their memory."""
        current = torch.cuda.current_stream(self._device)
        with turn:
            self._stream.wait_stream(current)
            try:
                with torch.cuda.stream(self._stream):
                    return step()
            finally:
                current.wait_stream(self._stream)

    def capture(self, step: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Runs nothing. Gives a function that replays `step`, and the result that each replay fills in.

        `torch.cuda.graph` would wait for the device each time, and leave its stream current after a failure.
        """
        graph, pool = torch.cuda.CUDAGraph(), self._latest.pool() if self._latest else torch.cuda.graph_pool_handle()
        with _undisturbed(), torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            if self._latest is None:
                torch.cuda.empty_cache()  # the pools of caches that are gone; torch cannot free them during a capture
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                result = step()
            finally:
                self._end(graph, pool)
        self._latest = graph
        return graph.replay, result

    def _end(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        """If CUDA rejects a capture, torch's allocator and its random generator still believe it to be under way."""
        try:
            graph.capture_end()
        except RuntimeError:
            self._latest = None  # its allocator of pinned memory cannot be told, and refuses this pool from now on
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._device.index, pool)
            sound = torch.cuda.CUDAGraph()
            sound.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self._device)
            sound.capture_end()
            raise


KINDS = {"cuda": CudaGraphs}


def wanted(device: torch.device) -> bool:
    return device.type in KINDS and not switched_on("KVCACHE_EAGER")


def in_progress(device: torch.device) -> bool:
    kind = KINDS.get(device.type)
    return kind is not None and kind.in_progress()
