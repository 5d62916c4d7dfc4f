"""Joins a layer to the compiled functions that read its formats."""

import ctypes
import functools
import threading
from collections.abc import Sequence

import numpy as np
import torch

from kvcache.formats import conditioning
from kvcache.formats.layout import PAGE, Side
from kvcache.kernels import refine
from kvcache.kernels.call import Decoder, Operands
from kvcache.kernels.cpu import native, threads
from kvcache.kernels.cpu.codec import CpuCodec, unpacker
from kvcache.kernels.cpu.plan import KINDS, PLAN, SIDE, SIDE_LAYOUT
from kvcache.kernels.route import Route
from kvcache.spec import LayerSpec, dtype_name

# A row's body is split into about this many jobs. The count follows the geometry alone, as it decides the bits.
_JOBS, _MOST_SPLITS = 64, 16
# The call's record, the plan, scratch memory and its size, and the threads. See jit/launch.py.
_LAUNCH = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p, *[ctypes.c_int64] * 3)


class _Scratch(threading.local):
    """Holds nothing between launches, so all the caches that a thread uses share it."""

    address = nbytes = 0

    def grow(self, nbytes: int) -> None:
        self._memory = np.empty(nbytes, np.uint8)
        self.address, self.nbytes = self._memory.ctypes.data, nbytes


_scratch = _Scratch()


class CpuRoute(Route):
    name = "cpu"

    def __init__(self, specs: Sequence[LayerSpec], batch: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(specs, batch, dtype, device)
        self._kind = KINDS.index(dtype_name(dtype))
        self.codec = CpuCodec(functools.partial(_side, kind=self._kind))

    def decoder(self, operands: Operands) -> Decoder:
        spec, kind = operands.spec, self._kind
        kernel = _LAUNCH(native.function("launch", "launcher"))
        unpacker()  # now, so that a later prompt does not wait for it
        plans = [_plan(spec, kind, stage) for stage in refine.stages(spec)]

        def launch(record: np.ndarray, rows: int, tokens: int) -> None:
            call, thread_count = record.tobytes(), torch.get_num_threads()
            for plan in plans:
                while needed := kernel(call, plan, _scratch.address, _scratch.nbytes, thread_count):
                    _scratch.grow(needed)

        return Decoder(operands, launch)


@functools.cache
def _plan(spec: LayerSpec, kind: int, stage: int) -> bytes:
    plan = np.zeros((), PLAN)
    plan["k"], plan["v"] = _side(spec.layout.k, kind), _side(spec.layout.v, kind)
    plan["kind"], plan["page_bytes"] = kind, spec.layout.nbytes
    plan["splits"] = min(max(_JOBS // spec.kv_heads, 1), _MOST_SPLITS)
    plan["parallel"], plan["work"] = threads.parallel(), native.function("launch", "worker")
    plan["stage"] = stage
    for hook in ("page_hook", "finish_hook") if spec.refine else ():
        plan[hook] = native.function("refine", hook)
    return plan.tobytes()


def _side(side: Side, kind: int) -> np.ndarray:
    record, fmt = np.zeros((), SIDE), side.format
    for name in SIDE_LAYOUT:
        record[name] = getattr(side, name)
    plain_reader = functools.partial(native.function, "plain", "key_reader" if side.is_key else "value_reader")
    record["ring_reader"] = plain_reader(kind)
    if not fmt.quantized:
        record["page_reader"] = plain_reader(KINDS.index(fmt.rule))
        return record
    levels = fmt.book.levels if fmt.book else ()
    table = bytes(level - levels[0] for level in levels)
    record["page_reader"] = native.function("packed", "tile_reader", fmt.planes, table)
    record["rotation_block"] = conditioning.rotation_block(side.width)
    record["signs"] = _signs(side.width).ctypes.data
    record["zero"] = -levels[0] if levels else (2**fmt.bits - 1) / 2 if fmt.offset else fmt.zero
    record["limit"] = min(2**15, 2**31 // (max(side.width, PAGE) << (8 if table else fmt.bits))) - 1
    return record


_SIGNS: dict[int, np.ndarray] = {}  # plans hold their addresses, so none is ever replaced


def _signs(width: int) -> np.ndarray:
    negated = np.unpackbits(np.frombuffer(conditioning.sign_bits(width), np.uint8), bitorder="little")
    size = conditioning.rotation_block(width) ** -0.5
    return _SIGNS.setdefault(width, np.where(negated, -size, size).astype(np.float32))
