"""All that the CUDA route asks of CuPy: compiling, launching on torch's stream, and pinning."""

import ctypes
import functools
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch

from kvcache import capture
from kvcache.errors import summary
from kvcache.kernels.cuda import source
from kvcache.kernels.route import UnavailableError

Kernel = Callable[[tuple[int, int, int], tuple[int], tuple[Any, ...]], None]  # grid, block, arguments
OLDEST = (7, 5)


def _remedy() -> str:
    extra = f"cuda{str(torch.version.cuda).partition('.')[0]}"
    return f"Install kvcache with its `{extra}` extra, which adds CuPy and NVRTC"


class _Handle(NamedTuple):
    """A stream, by the CUDA stream protocol."""

    address: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address


class Driver:
    def __init__(self, device: torch.device) -> None:
        properties = torch.cuda.get_device_properties(device)
        if torch.version.hip or (properties.major, properties.minor) < OLDEST:
            raise UnavailableError(f"its kernels do not run on {properties.name}", "Use NVIDIA sm_75 or newer")
        try:
            import cupy
        except ImportError as error:
            raise UnavailableError(f"CuPy cannot be imported ({summary(error)})", _remedy()) from error
        self._cupy, self._index = cupy, device.index
        self.sms: int = properties.multi_processor_count

    def compile(self, text: str, name: str = "decode") -> Kernel:
        return _compile(self._cupy, self._index, text, name)

    def pin(self, nbytes: int) -> torch.Tensor:
        """Exactly this many bytes, which go back to the system with the tensor. Both libraries' pools round up."""
        runtime = self._cupy.cuda.runtime
        try:
            with self._cupy.cuda.Device(self._index):
                address = runtime.hostAlloc(nbytes, runtime.hostAllocPortable | runtime.hostAllocMapped)
        except runtime.CUDARuntimeError as error:
            raise MemoryError(summary(error)) from None
        memory = (ctypes.c_uint8 * nbytes).from_address(address)
        weakref.finalize(memory, self._unpin, address).atexit = False
        return torch.frombuffer(memory, dtype=torch.uint8)

    def _unpin(self, address: int) -> None:
        with capture.turn:
            torch.cuda.synchronize(self._index)  # a kernel may still be reading it
            self._cupy.cuda.runtime.freeHost(address)


@functools.cache
def _compile(cupy: ModuleType, index: int, text: str, name: str) -> Kernel:
    """CuPy keeps what it compiles on disk."""
    try:
        with cupy.cuda.Device(index):
            function = cupy.RawKernel(source.hardware() + text, name, source.OPTIONS).kernel
    except Exception as error:  # a missing or mismatched NVRTC comes as any of several classes
        raise UnavailableError(f"its CUDA kernel did not compile ({summary(error)})", _remedy()) from error
    stream = functools.cache(lambda address: cupy.cuda.Stream.from_external(_Handle(address)))
    # The public current_stream() builds an object each time, which takes longer than the launch.
    current_stream, current_device = torch._C._cuda_getCurrentRawStream, cupy.cuda.runtime.getDevice

    def launch(grid: tuple[int, int, int], block: tuple[int], arguments: tuple[Any, ...]) -> None:
        if current_device() == index:
            function(grid, block, arguments, 0, stream(current_stream(index)))
        else:
            with cupy.cuda.Device(index):
                launch(grid, block, arguments)

    return launch
