"""How much of a prompt a cache holds already. Transcripts in, numbers out."""

from typing import NamedTuple

import numpy as np

from kvcache.hf.transcript import PADDING, UNNAMED


class Match(NamedTuple):
    rows: list[int]  # for each row of the prompt, the cached row that it carries on from
    length: int  # the cached columns to keep


def shared(one: np.ndarray, other: np.ndarray) -> int:
    """The length of two rows' common prefix."""
    length = min(len(one), len(other))
    differing = np.flatnonzero((one[:length] != other[:length]) | (one[:length] == UNNAMED))
    return int(differing[0]) if len(differing) else length


def match(cached: np.ndarray, prompt: np.ndarray, padding_counts: bool) -> Match:
    """Padding is never stored, so it may lie anywhere in either, unless recurrent layers have stepped through it."""

    def columns(row: np.ndarray) -> np.ndarray:
        return np.flatnonzero((row != PADDING) | padding_counts)

    candidates = [(row[at], np.append(at, len(row))) for row in cached for at in [columns(row)]]
    rows, length = [], cached.shape[1]
    for row in prompt:
        wanted = row[columns(row)]
        found = [(count, int(stops[count])) for held, stops in candidates for count in [shared(held, wanted)]]
        rows.append(found.index(best := max(found)))
        length = min(length, best[1])
    return Match(rows, length if (cached[rows, :length] != PADDING).any() else 0)


def remainder(prompt: np.ndarray, kept: np.ndarray) -> tuple[int, np.ndarray]:
    """The column from which to feed the prompt, and the prompt with the tokens in `kept` turned into padding."""
    real = prompt != PADDING
    left = real & (real.cumsum(1) > np.count_nonzero(kept != PADDING, axis=1, keepdims=True))
    return min(kept.shape[1], int(left.any(0).argmax())), np.where(left, prompt, PADDING)
