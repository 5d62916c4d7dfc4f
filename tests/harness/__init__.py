"""The CUDA route on the CPU: the real kernel source and launch code, with g++ in place of CuPy.

It checks indexing, arithmetic, alignment and barriers. It cannot see streams, the memory model or speed.
"""

import ctypes
import functools
import hashlib
import os
import platform
import subprocess
from pathlib import Path

import numpy as np
import torch

from kvcache.formats.pages import Codec
from kvcache.kernels.call import CALL
from kvcache.kernels.cuda import CudaRoute
from tests.harness import graphs

HERE = Path(__file__).parent
BUILT = HERE.parents[1] / "build" / "harness"
FLAGS = [
    *("-std=c++17", "-O1", "-shared", "-fPIC", "-w", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-fno-gnu-unique"),
    *("-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"),
    *(["-mf16c"] if platform.machine() == "x86_64" else []),
]
DECODE_ENTRY = f"""
static_assert(sizeof(Call) == {CALL.itemsize});
static_assert(sizeof(RawQueries) + WARPS * sizeof(Scratch) < 48 << 10, "more than a block's static shared memory");
static struct {{ Call call; Partial* partials; int* counters; }} given;
extern "C" bool run(u32 x, u32 y, u32 z, int threads, const Call* call, Partial* partials, int* counters) {{
  given = {{*call, partials, counters}};
  const bool apart = (u8*)(partials + x * y * z) <= (u8*)counters;
  return apart && simt::launch({{x, y, z}}, threads, [] {{ decode(given.call, given.partials, given.counters); }});
}}
"""
# For a kernel whose parameters are all pointers.
ENTRY = """
#include <utility>
static void** given;
template <class... T, size_t... I>
void call(void (*kernel)(T...), std::index_sequence<I...>) { kernel((T)given[I]...); }
template <class... T> void call(void (*kernel)(T...)) { call(kernel, std::index_sequence_for<T...>()); }
extern "C" bool run(u32 x, u32 y, u32 z, int threads, void** addresses) {
  given = addresses;
  return simt::launch({x, y, z}, threads, [] { call(KERNEL); });
}
"""


@functools.cache
def _library(arch, text, name):
    entry = DECODE_ENTRY if name == "decode" else ENTRY.replace("KERNEL", name)
    text = f"#define __CUDA_ARCH__ {arch}\n" + (HERE / "simt.h").read_text() + text + entry
    path = BUILT / f"{hashlib.sha256(repr((FLAGS, text)).encode()).hexdigest()[:24]}.so"
    if not path.exists():
        BUILT.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        subprocess.run(["g++", *FLAGS, "-xc++", "-", "-o", draft], input=text, text=True, check=True)
        draft.replace(path)
    library = ctypes.PyDLL(path)  # holds the GIL, as the fibers are global
    library.run.restype = ctypes.c_bool
    return library


class HarnessDriver:
    sms = 16
    arch = 900

    def __init__(self, device):
        assert device == torch.device("cpu")

    def compile(self, text, name="decode"):
        library = _library(self.arch, text, name)

        def run(grid, block, *arguments):
            finished = library.run(*grid, *block, *arguments)
            assert finished, "threads diverged at a barrier, or the scratch memory is too small"

        def launch(grid, block, arguments):
            if name == "decode":
                given = arguments[0].tobytes(), *map(ctypes.c_void_p, arguments[1:])
            else:
                given = ((ctypes.c_void_p * len(arguments))(*arguments),)
            graphs.queue(functools.partial(run, grid, block, *given))

        return launch

    def pin(self, nbytes):
        return torch.from_numpy(np.empty(nbytes, np.uint8))  # not from torch's allocator, which stands for VRAM


class HarnessRoute(CudaRoute):
    """It codes pages in torch, to spare two compiles a layout. tests/test_cuda_codec.py turns those kernels on."""

    driver_type = HarnessDriver
    codec_type = staticmethod(lambda *_: Codec())
