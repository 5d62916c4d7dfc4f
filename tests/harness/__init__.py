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
ENTRY = f"""
static_assert(sizeof(Call) == {CALL.itemsize});
static_assert(sizeof(RawQueries) + WARPS * sizeof(Scratch) < 48 << 10, "more than a block's static shared memory");
static struct {{ Call call; Partial* partials; int* counters; }} given;
extern "C" bool run(u32 x, u32 y, u32 z, int threads, const Call* call, Partial* partials, int* counters) {{
  given = {{*call, partials, counters}};
  const bool apart = (u8*)(partials + x * y * z) <= (u8*)counters;
  return apart && simt::launch({{x, y, z}}, threads, [] {{ decode(given.call, given.partials, given.counters); }});
}}
"""


@functools.cache
def _library(arch, text):
    text = f"#define __CUDA_ARCH__ {arch}\n" + (HERE / "simt.h").read_text() + text + ENTRY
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

    def compile(self, text):
        library = _library(self.arch, text)

        def run(grid, block, record, *addresses):
            finished = library.run(*grid, *block, *map(ctypes.c_void_p, (record.ctypes.data, *addresses)))
            assert finished, "threads diverged at a barrier, or the scratch memory is too small"

        def launch(grid, block, arguments):
            graphs.queue(functools.partial(run, grid, block, arguments[0].copy(), *arguments[1:]))

        return launch

    def pin(self, nbytes):
        return torch.from_numpy(np.empty(nbytes, np.uint8))  # not from torch's allocator, which stands for VRAM


class HarnessRoute(CudaRoute):
    driver_type = HarnessDriver
