"""Runs a native function on several threads at once.

Torch's OpenMP threads spin for a while after each operator, and would take the cores from a second
pool. So the kernel borrows them, through the entry point that GCC's and LLVM's runtimes both export.
"""

import ctypes
from concurrent.futures import Future, ThreadPoolExecutor

import torch

_OPENMP_ENTRY = "GOMP_parallel"
_WORK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
PARALLEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
_pool = ThreadPoolExecutor(thread_name_prefix="kvcache")  # starts no thread until it is used


@PARALLEL
def _python_parallel(function: int, argument: int, threads: int, flags: int) -> None:
    work = _WORK(function)
    helpers: list[Future] = []
    try:
        helpers.extend(_pool.submit(work, argument) for _ in range(threads - 1))
    finally:  # the kernel cannot take an exception, and any one thread finishes all the jobs that are left
        work(argument)
        for helper in helpers:
            if not helper.cancel():
                helper.result()


def parallel() -> int:
    """The address of `GOMP_parallel(function, argument, threads, flags)`, or of a stand-in if torch has none."""
    function = getattr(ctypes.CDLL(torch._C.__file__), _OPENMP_ENTRY, _python_parallel)
    return ctypes.cast(function, ctypes.c_void_p).value or 0
