"""Padding is never stored. This remembers where it was, so that a cut can be counted in real tokens."""

from collections.abc import Iterator

import numpy as np


def stretches(flags: np.ndarray) -> Iterator[slice]:
    """The runs of true values."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return map(slice, edges[::2], edges[1::2])


Gaps = tuple[tuple[int, int], ...]  # a row's padding, as the start and the stop of each run of columns


def with_more(gaps: Gaps, first_column: int, real: np.ndarray) -> Gaps:
    return (*gaps, *((first_column + run.start, first_column + run.stop) for run in stretches(~real)))


def before(gaps: Gaps, columns: int) -> Gaps:
    return tuple((start, min(stop, columns)) for start, stop in gaps if start < columns)


def real_tokens(gaps: Gaps, columns: int) -> int:
    """How many of the first `columns` tokens are real."""
    return columns - sum(stop - start for start, stop in before(gaps, columns))
