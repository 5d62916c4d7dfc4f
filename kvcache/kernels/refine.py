"""Which rows `refine` reads again, exactly, and the memory in which a kernel works that out.

Each new token picks for itself, in each KV head, so its answer does not depend on the tokens that come with it.
Say that it sees n rows of the body, and that a row's *weight* is the most that any query head of the group gives it,
going by the codes. The *floor* is the weight `FLOOR / (share x n)`, and the weights above it fall into *levels*.
The token picks whole levels from the top down, for as long as they hold no more than `CAP x share x n` rows.

So a step makes three passes over the keys, and keeps nothing that grows with the length.
"""

from typing import NamedTuple, Self

import numpy as np

from kvcache.formats.layout import PageLayout
from kvcache.kernels.call import most_quads
from kvcache.spec import DECODE_TOKENS, LayerSpec

FLOOR = 0.055  # fitted, so that real text has about `share` of its rows above the floor
CAP = 2
LEVELS, LEVELS_AN_OCTAVE = 32, 4  # weights sum to 1, so the top level can never pass the cap
MOST_MEMBERS = 16  # query heads in a group

# What a launch does: a whole step, or else find the floors, count the rows of each level, and attend.
WHOLE, MEASURING, COUNTING, REFINING = range(4)

# A layer's *ledger* is its tally, in int64, and then a *survey* for each row, KV head and new token. That is 32-bit
# words: for each member of the group its floor as a score, for each its coded mass in floors, and each level's count.
READ, OFFERED, EXACT_MASS, QUERIES, TALLY_LONGS = range(5)
FLOORS, CODED, COUNTS, SURVEY_WORDS = 0, MOST_MEMBERS, 2 * MOST_MEMBERS, 2 * MOST_MEMBERS + LEVELS
MASS_UNIT = 1 << 20


def largest_group(layout: PageLayout) -> int:
    """A group picks together, so one block of the CUDA kernel must hold it."""
    return min(4 * most_quads(layout), MOST_MEMBERS)


def stages(spec: LayerSpec) -> tuple[int, ...]:
    """The launches of a decode step."""
    return (MEASURING, COUNTING, REFINING) if spec.refine else (WHOLE,)


def ledger_longs(spec: LayerSpec, batch: int) -> int:
    return TALLY_LONGS + batch * spec.kv_heads * DECODE_TOKENS * SURVEY_WORDS // 2 if spec.refine else 0


class Refined(NamedTuple):
    """Means over the queries that saw a body."""

    queries: int
    share_read: float  # of the body's rows
    exact_mass: float  # the share of the softmax that fell on sinks, the tail and rows that were read

    @classmethod
    def of(cls, tally: np.ndarray) -> Self:
        queries = int(tally[QUERIES])
        if not queries:
            return cls(0, 0.0, 0.0)
        return cls(queries, float(tally[READ] / tally[OFFERED]), float(tally[EXACT_MASS] / MASS_UNIT / queries))
