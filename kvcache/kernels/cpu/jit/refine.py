"""What `job` calls for `refine`, by address. kernels/refine.py has the rule. Floors are in nats here."""

import math
from collections.abc import Callable

from kvcache.formats.layout import PAGE
from kvcache.kernels import refine as rule
from kvcache.kernels.call import CALL
from kvcache.kernels.cpu.jit import elements, job, positions, softmax
from kvcache.kernels.cpu.jit.compiler import compiled, inlined
from kvcache.kernels.cpu.jit.memory import (
    LINE,
    Bytes,
    Floats,
    Record,
    as_bytes,
    as_floats,
    as_ints,
    as_longs,
    fetch_add,
    invoke,
    prefetch,
    record_view,
)
from kvcache.kernels.cpu.jit.positions import BODY
from kvcache.kernels.cpu.jit.rotation import hadamard
from kvcache.kernels.cpu.jit.softmax import CODED, PEAK, VALUES
from kvcache.kernels.cpu.jit.vectors import (
    LANES,
    fma,
    lane_numbers,
    largest,
    load,
    maximum,
    registers,
    splat,
    store,
    total,
    where,
)
from kvcache.kernels.cpu.jit.workspace import Workspace, carve, pitch
from kvcache.kernels.cpu.plan import PLAN
from kvcache.spec import DECODE_TOKENS, LARGEST_HEAD

_LEVELS_A_NAT = rule.LEVELS_AN_OCTAVE / math.log(2)
_ROW_VECTORS = LARGEST_HEAD // LANES
_as_call, _as_plan = map(record_view, (CALL, PLAN))


@inlined
def _survey(call: Record, row: int, head: int, token: int) -> Floats:
    index = (row * call.kv_heads + head) * DECODE_TOKENS + token
    return as_floats(as_longs(call.ledger) + rule.TALLY_LONGS) + index * rule.SURVEY_WORDS


@inlined
def _body_rows(call: Record, row: int, token: int) -> int:
    start, stop = positions.seen(call, BODY, positions.length(call, row) + token)
    return max(stop - start, 0)


@inlined
def _find_levels(call: Record, work: Workspace, survey: Floats, row: int, token: int, base: int) -> float:
    """Writes each key's level to the token's row of `work.factors`, and gives the highest. The floor is 0."""
    first, stop = positions.seen(call, BODY, positions.length(call, row) + token)
    highest = splat(-1.0)
    for at in range(0, PAGE, LANES):
        most = splat(-1.0)
        for member in range(call.group):
            score = load(work.scores + (token * call.group + member) * PAGE + at) * call.scale
            if call.softcap:
                score = softmax.tanh(score / call.softcap) * call.softcap
            most = maximum(most, (score - survey[rule.FLOORS + member]) * _LEVELS_A_NAT)
        key, most = lane_numbers() + (base + at), where(most < rule.LEVELS - 1, most, rule.LEVELS - 1)
        most = where(key < first, -1.0, where(key < stop, most, -1.0))
        store(work.factors + token * PAGE + at, most)
        highest = maximum(highest, most)
    return largest(highest)


@inlined
def _lowest_level(call: Record, survey: Floats, rows: int) -> int:
    above = 0
    for level in range(rule.LEVELS - 1, -1, -1):
        above += as_ints(survey)[rule.COUNTS + level]
        if above - 1 >= rule.CAP * call.refine * rows:
            return level + 1
    return 0


@inlined
def _row_bytes(plan: Record) -> int:
    return (plan.k.width + plan.v.width) * elements.item_bytes(plan.kind)


@inlined
def _list_picks(plan: Record, levels: Floats, lowest: int, exact: Bytes) -> int:
    """Turns a page's levels into a list of the keys that are picked, and gives its length."""
    count = 0
    for key in range(PAGE):
        if levels[key] >= lowest:
            as_ints(levels)[count] = key
            count += 1
            for at in range(0, _row_bytes(plan), LINE):
                prefetch(exact + key * _row_bytes(plan) + at)
    return count


@compiled
def _add_value(call: Record, plan: Record, weights: Floats, states: Floats, source: Bytes) -> None:
    """Moves one key's weights, for a group, to its exact value. That is rotated, to join the sums of the codes."""
    v, value = plan.v, registers(_ROW_VECTORS)
    for channel in range(0, v.width, LANES):
        x = elements.read(source, plan.k.width + channel, plan.kind)
        store(value + channel, x * load(as_floats(v.signs) + channel) if v.scales_per_row else x)
    if v.scales_per_row:
        hadamard(value, v.width, v.rotation_block)
    for member in range(call.group):
        for channel in range(0, v.width, LANES):
            sums = states + member * pitch(plan) + VALUES + channel
            store(sums, fma(load(value + channel), weights[member * PAGE], load(sums)))
        weights[member * PAGE] = 0


@inlined
def _add_coded_mass(state: Floats, weights: Floats, floor: float) -> None:
    mass = splat(0.0)
    for at in range(0, PAGE, LANES):
        mass += load(weights + at)
    state[CODED] += total(mass) * math.exp(min(state[PEAK] - floor, 70.0))


def page_hook() -> Callable[..., None]:
    def count_or_refine(call_at: int, plan_at: int, q: Floats, states: Floats, row: int, head: int, page: int) -> None:
        """Takes a page's scores. In the last launch it leaves the weights of the rows that it has not read."""
        call, plan = _as_call(call_at), _as_plan(plan_at)
        work = carve(plan, call.tokens * call.group, q)
        exact = as_bytes(positions.slot_address(call, row, page, 1) + head * PAGE * _row_bytes(plan))
        for token in range(call.tokens):
            survey, levels, first = _survey(call, row, head, token), work.factors + token * PAGE, token * call.group
            any_above = _find_levels(call, work, survey, row, token, page * PAGE) >= 0
            if plan.stage == rule.COUNTING:
                for key in range(PAGE if any_above else 0):
                    if levels[key] >= 0:
                        fetch_add(as_ints(survey) + rule.COUNTS + int(levels[key]), 1)
                continue
            picked, picks, scores = 0, as_ints(levels), work.scores + first * PAGE
            if any_above:
                picked = _list_picks(plan, levels, _lowest_level(call, survey, _body_rows(call, row, token)), exact)
                fetch_add(as_longs(call.ledger) + rule.READ, picked)
            for index in range(picked):
                source, width = exact + picks[index] * _row_bytes(plan), plan.k.width
                invoke(plan.k.ring_reader, (source, 1, width, call.group, q + first * width, scores + picks[index]))
            job.weigh_token(call, plan, work, states, row, token, BODY, page * PAGE, PAGE)
            mine = states + first * pitch(plan)
            for index in range(picked):
                _add_value(call, plan, scores + picks[index], mine, exact + picks[index] * _row_bytes(plan))
            for member in range(call.group):
                _add_coded_mass(mine + member * pitch(plan), scores + member * PAGE, survey[rule.FLOORS + member])

    return count_or_refine


def finish_hook() -> Callable[..., None]:
    def open_or_close_survey(call_at: int, plan_at: int, state: Floats, row: int, head: int, query: int) -> None:
        call, (token, member) = _as_call(call_at), divmod(query, _as_call(call_at).group)
        survey, rows, lse = _survey(call, row, head, token), _body_rows(call, row, token), softmax.log_sum(state)
        if _as_plan(plan_at).stage == rule.MEASURING:
            survey[rule.FLOORS + member] = lse + math.log(rule.FLOOR / (call.refine * max(rows, 1)))
            for level in range(rule.LEVELS):
                as_ints(survey)[rule.COUNTS + level] = 0
        elif rows:
            exact, tally = 1 - state[CODED] * math.exp(survey[rule.FLOORS + member] - lse), as_longs(call.ledger)
            fetch_add(tally + rule.EXACT_MASS, int(exact * rule.MASS_UNIT) if exact > 0 else 0)
            fetch_add(tally + rule.QUERIES, 1)
            fetch_add(tally + rule.OFFERED, 0 if member else rows)

    return open_or_close_survey
