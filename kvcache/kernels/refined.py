"""The generic route's decode step with `refine`: the three passes of refine.py, a tile at a time, in torch."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from kvcache.formats.layout import PAGE
from kvcache.kernels import dense, tiled
from kvcache.kernels import refine as rule
from kvcache.kernels.call import Scoring
from kvcache.kernels.dense import Partial
from kvcache.spec import LayerSpec
from kvcache.store.tokens import Span, narrow


class Past(NamedTuple):
    """What one row's queries see of the store. They all have the same body."""

    unsealed: Callable[[], Iterable[Span]]
    coded: Callable[[], Iterable[Span]]
    exact: Callable[[int, Tensor], Span]  # from a position on, the rows that a [KV heads, tokens] mask marks


class _Queries:
    """Scores are [KV heads, group, queries, keys]."""

    def __init__(self, spec: LayerSpec, q: Tensor, first: int, scoring: Scoring) -> None:
        self._q, self._scoring = q[0].float().unflatten(0, (spec.kv_heads, -1)), scoring
        positions = torch.arange(first, first + q.shape[2], device=q.device).unsqueeze(1)
        self._starts = (positions - spec.window + 1).clamp_min(spec.sinks)
        self.rows = (spec.body_pages(first) * PAGE - self._starts).clamp_min(0)  # [queries, 1]

    def scores(self, span: Span) -> Tensor:
        scores = _product(self._q, span.k[0].float().mT).mul_(self._scoring.scale)
        if self._scoring.softcap:
            scores.div_(self._scoring.softcap).tanh_().mul_(self._scoring.softcap)
        keys = torch.arange(span.start, span.start + span.k.shape[2], device=scores.device)
        return scores.masked_fill_(keys < self._starts, -torch.inf)


def _product(x: Tensor, y: Tensor) -> Tensor:
    return (x.flatten(1, 2) @ y).unflatten(1, x.shape[1:3])


def _levels(scores: Tensor, floors: Tensor) -> Tensor:
    """[KV heads, queries, keys]. The level above the floor is 1 here, and 0 is all that lies below it."""
    octaves = (scores - floors).amax(1).div_(math.log(2)).nan_to_num_(-1)
    return octaves.mul_(rule.LEVELS_AN_OCTAVE).floor_().clamp_(-1, rule.LEVELS - 1).long().add_(1)


def attend(
    tiling: tiled.Tiling,
    q: Tensor,
    own: Span,
    past: Past,
    scoring: Scoring,
    out: Tensor,
    lse: Tensor | None,
    ledger: Tensor,
) -> None:
    spec = tiling.spec
    total = Partial(torch.empty_like(out, dtype=torch.float32), out.new_empty(out.shape[:3], dtype=torch.float32))
    tiled.attend(tiling, q, own, past.unsealed, scoring, *total)
    grouped = Partial(*(x[0].unflatten(0, (spec.kv_heads, -1)) for x in total))
    queries = _Queries(spec, q, own.start, scoring)

    estimate = grouped.lse
    for span in past.coded():
        estimate = torch.logaddexp(estimate, queries.scores(span).logsumexp(-1))
    floors = estimate.unsqueeze(-1) + (rule.FLOOR / spec.refine / queries.rows.clamp_min(1)).log()

    counts = ledger.new_zeros(spec.kv_heads, q.shape[2], 1 + rule.LEVELS)
    for span in past.coded():
        levels = _levels(queries.scores(span), floors)
        counts.scatter_add_(2, levels, counts.new_ones(()).expand_as(levels))
    caps = [[math.ceil(rule.CAP * spec.refine * rows)] for (rows,) in queries.rows.tolist()]
    lowest = 1 + (counts[..., 1:].flip(2).cumsum(2) > counts.new_tensor(caps)).sum(2, keepdim=True)

    coded = torch.full_like(estimate, -torch.inf)  # the log-sum-exp of the rows that are not read
    for span in past.coded():
        scores = queries.scores(span)
        picked = (_levels(scores, floors) >= lowest).unsqueeze(1)
        exact = past.exact(span.start, picked.any(2)[:, 0])
        part = _partial(scores.masked_fill_(picked, -torch.inf), span)
        coded = torch.logaddexp(coded, part.lse)
        dense.merge(grouped, part)
        dense.merge(grouped, _partial(queries.scores(exact).masked_fill_(~picked, -torch.inf), exact))
        ledger[rule.READ] += picked.sum()

    counted = queries.rows[:, 0] > 0
    exact_mass = (coded - grouped.lse).exp_().neg_().add_(1).nan_to_num_(0) * counted
    ledger[rule.EXACT_MASS] += (exact_mass * rule.MASS_UNIT).long().sum()
    ledger[rule.QUERIES] += spec.q_heads * counted.sum()
    ledger[rule.OFFERED] += spec.kv_heads * queries.rows.sum()
    out.copy_(narrow(total.out, out.dtype))
    if lse is not None:
        lse.copy_(total.lse)


def _partial(scores: Tensor, span: Span) -> Partial:
    """It spends the scores."""
    lse = scores.logsumexp(-1, keepdim=True)
    return Partial(_product(scores.sub_(lse.nan_to_num(neginf=0)).exp_(), span.v[0].float()), lse[..., 0])
