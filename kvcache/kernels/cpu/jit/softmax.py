"""A running softmax.

A query's *state* is a vector for its peak score, one for its mass (the sum of its weights, still
spread over lanes), and then the weighted sum of its values. Weights are relative to the peak.
Beside the peak lies the mass that `refine` has left to the codes, which is relative to its floor.
"""

import math

from kvcache.kernels.cpu.jit.compiler import compiled, inlined
from kvcache.kernels.cpu.jit.memory import Floats
from kvcache.kernels.cpu.jit.vectors import (
    LANES,
    Vector,
    bits_of,
    fma,
    from_bits,
    lane_numbers,
    largest,
    load,
    magnitude,
    maximum,
    splat,
    store,
    total,
    where,
)

PEAK, CODED, MASS, VALUES = 0, 1, LANES, 2 * LANES
ROUNDER = 1.5 * 2**23  # adding it rounds a float32 to a whole number, and leaves that number in the low bits
_NO_PEAK = -3e38  # finite, so that differences from it are not NaN
_LEAST_POWER = -80.0  # smaller weights are zero, which keeps their products clear of slow subnormals
_LOG2_E = math.log2(math.e)
_SERIES = tuple(math.log(2) ** n / math.factorial(n) for n in range(6, -1, -1))  # of 2^x: within 2e-7 for |x| < 1/2


@inlined
def _exp(x: Vector) -> Vector:
    """For x <= 0."""
    power = x * _LOG2_E
    whole = power + ROUNDER
    fraction = power - (whole - ROUNDER)
    series = splat(_SERIES[0])
    for coefficient in _SERIES[1:]:
        series = fma(series, fraction, coefficient)
    return where(power < _LEAST_POWER, 0.0, series * from_bits(bits_of(whole) + 127 << 23))


@inlined
def tanh(x: Vector) -> Vector:
    decay, square = _exp(magnitude(x) * -2.0), x * x
    size = (splat(1.0) - decay) / (decay + 1.0)
    near_zero = x * fma(fma(square, 2 / 15, -1 / 3), square, 1.0)  # where `1 - decay` would cancel
    return where(square < 0.01, near_zero, where(x < 0.0, size * -1.0, size))


@inlined
def clear(state: Floats, width: int) -> None:
    state[PEAK], state[CODED] = _NO_PEAK, 0
    for at in range(MASS, VALUES + width, LANES):
        store(state + at, 0.0)


@compiled
def lift(state: Floats, width: int, peak: float) -> Vector:
    """Raises the state's peak to at least `peak`, and gives the weight of that score."""
    if peak > state[PEAK]:
        shrink = _exp(splat(state[PEAK] - peak))
        for at in range(MASS, VALUES + width, LANES):
            store(state + at, load(state + at) * shrink)
        state[PEAK] = peak
    return _exp(splat(peak - state[PEAK]))


@inlined
def merge(state: Floats, other: Floats, width: int) -> None:
    weight = lift(state, width, other[PEAK])
    state[CODED] += other[CODED]
    for at in range(MASS, VALUES + width, LANES):
        store(state + at, fma(load(other + at), weight, load(state + at)))


@inlined
def log_sum(state: Floats) -> float:
    return state[PEAK] + math.log(total(load(state + MASS)))


@inlined
def cap(scores: Floats, count: int, gain: float) -> None:
    for at in range(0, count, LANES):
        store(scores + at, tanh(load(scores + at) * gain))


@inlined
def weigh(state: Floats, width: int, scores: Floats, count: int, gain: float, first: int, stop: int) -> None:
    """Turns `count` scores, times `gain`, into weights, and adds up their mass. Only `first` to `stop` are seen."""
    peaks, is_masked = splat(_NO_PEAK), first > 0 or stop < count
    for at in range(0, count, LANES):
        score = load(scores + at) * gain
        if is_masked:
            token = lane_numbers() + at
            score = where(token < first, -math.inf, where(token < stop, score, -math.inf))
        store(scores + at, score)
        peaks = maximum(peaks, score)
    if largest(peaks) > state[PEAK]:
        lift(state, width, largest(peaks))
    peak, mass = state[PEAK], load(state + MASS)
    for at in range(0, count, LANES):
        weight = _exp(load(scores + at) - peak)
        store(scores + at, weight)
        mass += weight
    store(state + MASS, mass)
