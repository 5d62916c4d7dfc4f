"""A thread's own buffers."""

from typing import NamedTuple

from kvcache.formats.layout import PAGE, STRIP
from kvcache.kernels.cpu.jit.compiler import inlined
from kvcache.kernels.cpu.jit.memory import Floats, Ints, Record, as_ints
from kvcache.kernels.cpu.jit.softmax import VALUES
from kvcache.kernels.cpu.jit.vectors import LANES


class Workspace(NamedTuple):
    """Each buffer has a row for each query. Queries are ordered by token, and then by head."""

    queries: int
    q: Floats  # [K's width]
    scores: Floats  # [PAGE], and then the weights
    factors: Floats  # what codes are multiplied by: a rotated query, or weights times scales
    rounded: Ints  # the same, as pairs of int16
    products: Ints  # [STRIP]
    stretches: Floats  # what the factors were multiplied by before rounding
    slopes: Floats  # with the intercepts, what makes products real again
    intercepts: Floats
    shifts: Floats  # the product with a row of ones


@inlined
def pitch(plan: Record) -> int:
    """The floats of one query's softmax state."""
    return VALUES + plan.v.width


@inlined
def _longest_row(plan: Record) -> int:
    return max(plan.k.width, PAGE)


@inlined
def workspace_floats(plan: Record, queries: int) -> int:
    return queries * (plan.k.width + PAGE + _longest_row(plan) * 3 // 2 + STRIP + LANES)


@inlined
def carve(plan: Record, queries: int, q: Floats) -> Workspace:
    scores = q + queries * plan.k.width
    factors = scores + queries * PAGE
    rounded = factors + queries * _longest_row(plan)
    products = rounded + queries * _longest_row(plan) // 2
    stretches = products + queries * STRIP
    slopes, intercepts = stretches + queries, stretches + 2 * queries
    shifts = stretches + 3 * queries
    return Workspace(
        queries, q, scores, factors, as_ints(rounded), as_ints(products), stretches, slopes, intercepts, shifts
    )
