"""The jobs of one KV head of one row: one for the exact tokens, and one for each split of the body.

Each leaves a softmax state for each query. Pages are dealt to the splits by their numbers, and exact
tokens are cut into blocks by their positions. So a query's bits depend on nothing but its own sequence.
"""

import numpy as np

from kvcache.formats.layout import PAGE
from kvcache.kernels.cpu.jit import positions, quantized, softmax, transfer
from kvcache.kernels.cpu.jit.compiler import compiled, inlined
from kvcache.kernels.cpu.jit.elements import item_bytes
from kvcache.kernels.cpu.jit.memory import Floats, Record, as_bytes, as_floats, as_longs, invoke
from kvcache.kernels.cpu.jit.positions import BODY, RING, SINKS
from kvcache.kernels.cpu.jit.softmax import VALUES
from kvcache.kernels.cpu.jit.vectors import LANES, load, store
from kvcache.kernels.cpu.jit.workspace import Workspace, pitch
from kvcache.kernels.refine import COUNTING, REFINING, WHOLE

_RUN = 4  # pages are dealt this many at a time, so that a short body does not pay for many splits


@inlined
def reads_values(plan: Record) -> bool:
    """Whether this launch gives the output."""
    return plan.stage in (WHOLE, REFINING)


@compiled
def weigh_token(
    call: Record, plan: Record, work: Workspace, states: Floats, row: int, token: int, part: int, base: int, count: int
) -> None:
    """One new token's scores to weights, for `count` tokens from position `base`."""
    first, stop = positions.seen(call, part, positions.length(call, row) + token)
    for query in range(token * call.group, (token + 1) * call.group):
        scores, factor = work.scores + query * PAGE, call.scale
        if call.softcap:
            softmax.cap(scores, count, factor / call.softcap)
            factor = call.softcap
        softmax.weigh(states + query * pitch(plan), plan.v.width, scores, count, factor, first - base, stop - base)


@inlined
def _multiply_scores(work: Workspace, gain: float) -> None:
    for at in range(0, work.queries * PAGE if gain != 1 else 0, LANES):
        store(work.scores + at, load(work.scores + at) * gain)


@inlined
def _attend_exact(call: Record, plan: Record, work: Workspace, states: Floats, row: int, head: int, part: int) -> None:
    k, v, size = plan.k, plan.v, item_bytes(plan.kind)
    start, end = positions.seen_by_any(call, part, row)
    while start < end:
        stop = min(end, start - start % PAGE + PAGE)
        if part == RING:
            stop = min(stop, start - start % call.ring_slots + call.ring_slots)
        slot, tokens, skipped = positions.ring_slot(call, row, head, start), stop - start, start % LANES
        keys, values = as_bytes(call.ring_k + slot * k.width * size), as_bytes(call.ring_v + slot * v.width * size)
        scores, whole_vectors = work.scores + skipped, (skipped + tokens + LANES - 1) & -LANES
        invoke(k.ring_reader, (keys, tokens, k.width, work.queries, work.q, scores))
        for token in range(call.tokens):
            weigh_token(call, plan, work, states, row, token, part, start - skipped, whole_vectors)
        if reads_values(plan):
            invoke(v.ring_reader, (values, tokens, v.width, work.queries, scores, states + VALUES, pitch(plan)))
        start = stop


@inlined
def _attend_page(
    call: Record, plan: Record, work: Workspace, states: Floats, row: int, head: int, number: int, page: int, ahead: int
) -> None:
    k, v, keys = plan.k, plan.v, as_bytes(page)
    values = keys + k.nbytes
    exponents = as_floats(values + v.nbytes)
    k_gain, v_gain = np.exp2(exponents[0]), np.exp2(exponents[1])
    if k.scales_per_row:
        quantized.score_keys(k, work, keys, k_gain, ahead, call.scale)
    else:
        invoke(k.page_reader, (keys, PAGE, k.width, work.queries, work.q, work.scores))
        _multiply_scores(work, k_gain)
    if plan.stage in (COUNTING, REFINING):
        invoke(plan.page_hook, (call, plan, work.q, states, row, head, number))
    else:
        for token in range(call.tokens):
            weigh_token(call, plan, work, states, row, token, BODY, number * PAGE, PAGE)
    if not reads_values(plan):
        return
    if v.scales_per_row:
        quantized.add_values(v, work, values, v_gain, ahead, states + VALUES, pitch(plan))
    else:
        _multiply_scores(work, v_gain)
        invoke(v.page_reader, (values, PAGE, v.width, work.queries, work.scores, states + VALUES, pitch(plan)))


@inlined
def _next_page(plan: Record, split: int, number: int) -> int:
    """The split's first page from `number` on."""
    runs = (split - number // _RUN) % plan.splits
    return (number // _RUN + runs) * _RUN if runs else number


@compiled
def _pages(call: Record, plan: Record, row: int, split: int) -> tuple[int, int]:
    """The split's first page, and the end of the body."""
    start, stop = positions.seen_by_any(call, BODY, row)
    if call.borders:
        border = as_longs(call.borders)[call.first_row + row] * PAGE
        start, stop = (start, min(stop, border)) if call.far else (max(start, border), stop)
    return _next_page(plan, split, start // PAGE), stop // PAGE


@inlined
def run(call: Record, plan: Record, work: Workspace, states: Floats, row: int, head: int, job: int) -> None:
    """Job 0 appends and reads the exact tokens, and job 1 + n reads split n. An empty split leaves no states."""
    number, end = _pages(call, plan, row, job - 1)
    if job and number >= end:
        return
    transfer.load_queries(call, plan, work, row, head)
    for query in range(work.queries):
        softmax.clear(states + query * pitch(plan), plan.v.width)
    if job == 0:
        if not call.far and plan.stage != COUNTING:
            transfer.append(call, plan, work, row, head)
            for part in (SINKS, RING):
                _attend_exact(call, plan, work, states, row, head, part)
        return
    while number < end:
        page, following = positions.page_address(call, plan, row, head, number), _next_page(plan, job - 1, number + 1)
        ahead = positions.page_address(call, plan, row, head, following) - page if following < end else 0
        _attend_page(call, plan, work, states, row, head, number, page, ahead)
        number = following


@inlined
def finish(call: Record, plan: Record, queries: int, states: Floats, row: int, head: int) -> None:
    """Merges the states of all the jobs, [jobs, queries], in a fixed order, and writes the output."""
    if plan.stage == COUNTING:
        return
    width, body = plan.v.width, 0
    for split in range(plan.splits):
        first, end = _pages(call, plan, row, split)
        if first < end and body:
            for query in range(queries):
                other = states + ((1 + split) * queries + query) * pitch(plan)
                softmax.merge(states + (body * queries + query) * pitch(plan), other, width)
        elif first < end:
            body = 1 + split
    for query in range(queries):
        state = states + query * pitch(plan)
        if body:
            sealed = state + body * queries * pitch(plan)
            if plan.v.scales_per_row:
                quantized.unrotate(plan.v, sealed + VALUES)
            softmax.merge(state, sealed, width)
        q_head = head * call.group + query % call.group
        transfer.add_sink_logit(call, plan, state, q_head)
        if plan.stage != WHOLE:
            invoke(plan.finish_hook, (call, plan, state, row, head, query))
        if reads_values(plan):
            transfer.store_result(call, plan, state, row, q_head, query // call.group)
