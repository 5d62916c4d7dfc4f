"""A launch: lays out the scratch memory, and shares the jobs among threads.

A *unit* is one KV head of one row. Units go in waves, which bounds the memory that their states take.
Threads claim jobs as they come free, and the one that ends a unit's last job merges that unit.
"""

from collections.abc import Callable

import numpy as np

from kvcache.kernels.call import CALL
from kvcache.kernels.cpu.jit import job, positions
from kvcache.kernels.cpu.jit.compiler import inlined
from kvcache.kernels.cpu.jit.memory import LINE, Record, as_floats, as_longs, fetch_add, invoke, record_view
from kvcache.kernels.cpu.jit.workspace import carve, pitch, workspace_floats
from kvcache.kernels.cpu.plan import PLAN

_WAVE_BYTES = 4 << 20  # a wave is still at least one unit
_WORTH_THREADS = 1 << 19  # multiply-adds

# Scratch memory starts with the counts of threads and of jobs claimed, then a wave's record, then each
# thread's workspace, and then each unit: the count of its finished jobs, and their states.
_WAVE_FIELDS = ("call", "plan", "workspaces", "workspace_bytes", "units", "unit_bytes", "first_unit", "unit_count")
_WAVE = np.dtype([(name, np.int64) for name in _WAVE_FIELDS])
_THREADS, _CLAIMED = range(2)
_HEADER = 2 * LINE
_as_call, _as_plan, _as_wave = map(record_view, (CALL, PLAN, _WAVE))


def worker() -> Callable[..., None]:
    def work_on_wave(scratch: int) -> None:
        counts, wave = as_longs(scratch), _as_wave(scratch + LINE)
        call, plan = _as_call(wave.call), _as_plan(wave.plan)
        queries, jobs = call.tokens * call.group, 1 + plan.splits
        work = carve(plan, queries, as_floats(wave.workspaces + fetch_add(counts + _THREADS, 1) * wave.workspace_bytes))
        while True:
            index, number = divmod(fetch_add(counts + _CLAIMED, 1), jobs)
            if index >= wave.unit_count:
                return
            row, head = divmod(wave.first_unit + index, call.kv_heads)
            unit = wave.units + index * wave.unit_bytes
            states = as_floats(unit + LINE)
            job.run(call, plan, work, states + number * queries * pitch(plan), row, head, number)
            if fetch_add(as_longs(unit), 1) == jobs - 1:
                job.finish(call, plan, queries, states, row, head)

    return work_on_wave


@inlined
def _multiply_adds(call: Record, plan: Record) -> int:
    tokens = 0
    for row in range(call.rows):
        tokens += min(positions.length(call, row), call.window) + call.tokens
    return tokens * call.kv_heads * call.group * call.tokens * (plan.k.width + plan.v.width)


def launcher() -> Callable[..., int]:
    def launch(call_at: int, plan_at: int, memory: int, nbytes: int, threads: int) -> int:
        """Gives 0 or, having done nothing, the bytes of scratch memory that it needs."""
        call, plan = _as_call(call_at), _as_plan(plan_at)
        if _multiply_adds(call, plan) < _WORTH_THREADS:
            threads = 1  # all or one: GCC's OpenMP ends the threads that a smaller team leaves out
        queries, units = call.tokens * call.group, call.rows * call.kv_heads
        workspace_bytes = 4 * workspace_floats(plan, queries)
        unit_bytes = LINE + 4 * (1 + plan.splits) * queries * pitch(plan)
        at_once = max(min(_WAVE_BYTES // unit_bytes, units), 1)
        needed = LINE + _HEADER + threads * workspace_bytes + at_once * unit_bytes
        if nbytes < needed:
            return needed

        scratch = (memory + LINE - 1) & -LINE
        counts, wave = as_longs(scratch), _as_wave(scratch + LINE)
        wave.call, wave.plan = call_at, plan_at
        wave.workspaces, wave.workspace_bytes = scratch + _HEADER, workspace_bytes
        wave.units, wave.unit_bytes = wave.workspaces + threads * workspace_bytes, unit_bytes
        for first in range(0, units, at_once):
            wave.first_unit, wave.unit_count = first, min(at_once, units - first)
            counts[_THREADS] = counts[_CLAIMED] = 0
            for index in range(wave.unit_count):
                as_longs(wave.units + index * unit_bytes)[0] = 0
            if threads == 1:
                invoke(plan.work, (scratch,))
            else:
                invoke(plan.parallel, (plan.work, scratch, np.uint32(threads), np.uint32(0)))
        for row in range(call.first_row, call.first_row + call.rows):
            as_longs(call.lengths)[row] += call.tokens * job.reads_values(plan)
        return 0

    return launch
