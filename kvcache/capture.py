"""All that kvcache asks of torch's CUDA graphs."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch


class CudaGraphs:
    """Makes graphs that are replayed one at a time, and so can share their working memory."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    @staticmethod
    def in_progress() -> bool:
        return torch.cuda.is_current_stream_capturing()

    def rehearse(self, step: Callable[[], Any]) -> Any:
        """Runs `step` on the stream that will capture it, for which libraries such as cuBLAS set up their memory."""
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                return step()
        finally:
            current.wait_stream(self._stream)

    def capture(self, step: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Runs nothing. Gives a function that replays `step`, and the result that each replay fills in.

        `torch.cuda.graph` would empty the allocator's cache each time, and leave its stream current after a failure.
        """
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = step()
            finally:
                self._end(graph)
        return graph.replay, result

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        """If CUDA rejects a capture, torch's allocator and its random generator still believe it to be under way."""
        try:
            graph.capture_end()
        except RuntimeError:
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
            sound = torch.cuda.CUDAGraph()
            sound.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self._device)
            sound.capture_end()
            raise


KINDS = {"cuda": CudaGraphs}


def in_progress(device: torch.device) -> bool:
    kind = KINDS.get(device.type)
    return kind is not None and kind.in_progress()
