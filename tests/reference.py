"""What the cache should answer, worked out apart from it: float64 attention over the values that each query sees."""

import math
from itertools import product

import torch

from kvcache import KVCache

SMALL = {"layers": 1, "q_heads": 4, "kv_heads": 2, "head_dim": 64, "dtype": torch.float16}
# Rounding an output to bf16 alone costs up to 2^-8 of each value, and prefill rounds its weights too.
TOLERANCE = {torch.float32: 5e-3, torch.float16: 5e-3, torch.bfloat16: 8e-3}
ROUNDING = 2e-3  # of a kernel's scores, in nats
# Probe results in the range of an H100's, as (fixed milliseconds, GB/s).
H100 = {
    "gpu_attention": (0.008, 2700),
    "link_read": (0.008, 50),
    "link_copy": (0.005, 47),
    "cpu_attention": (0.05, 24),
    "round_trip": (0.03, 0),
}


def tokens(cache, count, layer=0):
    """Random q, k and v. Keys have a mean, and channels of unequal size, as real ones do."""
    spec = cache.specs[layer]
    k_dim, v_dim = spec.layout.k.dim, spec.layout.v.dim
    q = torch.randn(cache.batch, spec.q_heads, count, k_dim) * 1.5
    k = torch.randn(cache.batch, spec.kv_heads, count, k_dim) * torch.linspace(0.5, 1.5, k_dim)
    k += torch.arange(k_dim).sin()
    v = torch.randn(cache.batch, spec.kv_heads, count, v_dim)
    return [x.to(cache.device, cache.dtype) for x in (q, k, v)]


def attention(q, k, v, seen=None, scale=None, softcap=None, sink_logits=None):
    """The output and the log-sum-exp, for [..., heads, tokens, size] tensors. `seen` is [queries, keys]."""
    weights, lse = softmax(q, k, seen, scale, softcap, sink_logits)
    return weights @ v.double().cpu().repeat_interleave(q.shape[-3] // k.shape[-3], -3), lse


def softmax(q, k, seen=None, scale=None, softcap=None, sink_logits=None):
    q, k = q.double().cpu(), k.double().cpu().repeat_interleave(q.shape[-3] // k.shape[-3], -3)
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if seen is not None:
        scores = scores.masked_fill(~seen, -torch.inf)
    lse = scores.logsumexp(-1)
    if sink_logits is not None:
        lse = torch.logaddexp(lse, sink_logits.double().cpu()[:, None])
    return (scores - lse[..., None]).exp(), lse


def picks(weights, share):
    """The rule of `refine` for one query and KV head. `weights` are the estimates, [group, rows of the body]."""
    heaviest, rows = weights.amax(0), weights.shape[1]
    bar = 0.055 / (share * max(rows, 1))
    while (heaviest >= bar).sum() > math.ceil(2 * share * rows):
        bar *= 2**0.25
    return heaviest >= bar


def error(got, want):
    """Relative, in the worst row. NaN counts as infinite."""
    got, want = got.double().cpu(), want.double().cpu()
    return ((got - want).norm(dim=-1) / want.norm(dim=-1)).nan_to_num(torch.inf).max().item()


class Checked:
    """A one-layer cache whose every `attend` is compared with the reference.

    It keeps the true tokens, and restates the rule for which of them a query sees exactly. Only the
    values of sealed tokens come from the cache, so kernel error is apart from format error.
    """

    def __init__(self, device, **options):
        self.cache = KVCache(**SMALL | options, device=device)
        self.spec = spec = self.cache.specs[0]
        none = [torch.zeros(spec.kv_heads, 0, side.dim) for side in (spec.layout.k, spec.layout.v)]
        self.true = [none] * self.cache.batch
        self.picked, self.exact_mass = [], []  # by `refine`: (rows read, rows of the body), and each query's share

    def feed(self, count, **options):
        return self.attend(*tokens(self.cache, count), **options)

    def attend(self, q, k, v, mask=None, **scoring):
        before = self._stored()
        out, lse = self.cache.attend(0, q, k, v, mask=mask, return_lse=True, **scoring)
        starts = [len(true[0][0]) for true in self.true]
        real = torch.ones(len(q), q.shape[2], dtype=torch.bool) if mask is None else mask.bool().cpu()
        for row, keep in enumerate(real):
            new = [x[row].cpu()[:, keep].float() for x in (k, v)]
            self.true[row] = [torch.cat(pair, 1) for pair in zip(self.true[row], new, strict=True)]
        for row, (keep, after) in enumerate(zip(real, self._stored(), strict=True)):
            got, got_lse = out[row].cpu(), lse[row].cpu()
            assert not got[:, ~keep].any()
            if keep.any():
                given = q[row].cpu()[:, keep], starts[row], before[row], after, scoring
                want, want_lse = self._expected(row, *given, got[:, keep])
                assert error(got[:, keep], want) < TOLERANCE[q.dtype]
                torch.testing.assert_close(got_lse[:, keep].double(), want_lse, atol=TOLERANCE[q.dtype] * 3, rtol=1e-5)
        return out

    def _stored(self):
        """For each row, K and V by position, as `read` gives them, with NaN where it gives none."""
        rows, read = [], [x.cpu() for x in self.cache.read(0)]
        for row, true in enumerate(self.true):
            at = torch.arange(true[0].shape[1])
            seen = (at < self.spec.sinks) | (at >= len(at) - self.spec.window)
            rows.append([torch.full_like(x, torch.nan) for x in true])
            for target, source in zip(rows[-1], read, strict=True):
                target[:, seen] = source[row, :, source.shape[2] - int(seen.sum()) :]
        return rows

    def _expected(self, row, q, start, before, after, scoring, got):
        spec, true = self.spec, self.true[row]
        key = torch.arange(true[0].shape[1])
        query = key[start:, None]
        reader = query if q.shape[1] <= 16 else torch.full_like(query, start)  # a prefill reads as its first query
        seen = (key <= query) & ((key > query - spec.window) | (key < spec.sinks))
        sealed = seen & (key >= spec.sinks) & (key // 128 * 128 + 127 < reader - spec.tail)
        coded = [x.clone() for x in after]
        for values, earlier in zip(coded, before, strict=True):  # a window may have moved past them since
            values[:, :start] = torch.where(values[:, :start].isnan(), earlier, values[:, :start])
        if spec.refine and q.shape[1] <= 16:
            return self._refined(q, true, [x.nan_to_num() for x in coded], seen, sealed, scoring, got)
        if spec.refine:
            coded = true
        if q.shape[1] > 16 or self.cache.route == "generic":  # tiles hold the route's dtype
            coded = [x.to(self.cache._stack.engines[0].route.tile_dtype).float() for x in coded]
        k, v = (torch.cat([exact, lossy.nan_to_num()], 1) for exact, lossy in zip(true, coded, strict=True))
        return attention(q, k, v, torch.cat([seen & ~sealed, sealed], 1), **scoring)

    def _refined(self, q, true, coded, seen, sealed, scoring, got):
        """A kernel's scores are rounded, so it may pick a row that is at the bar or not. The nearest choice counts."""
        spec, out, lse = self.spec, torch.zeros_like(got).double(), torch.zeros(got.shape[:2]).double()
        for head, token in product(range(spec.kv_heads), range(q.shape[1])):
            group, body = slice(head * spec.group, (head + 1) * spec.group), sealed[token]
            own = {name: x[group] if torch.is_tensor(x) else x for name, x in scoring.items()}
            query = q[group, token, None]
            k, v = (torch.where(body[:, None], b[head], a[head])[None] for a, b in zip(true, coded, strict=True))
            estimates = softmax(query, k, seen[token], **own)[0][:, 0, body]
            fewest, most = (picks(estimates * math.exp(slack), spec.refine) for slack in (-ROUNDING, ROUNDING))
            doubtful, answers = (fewest != most).nonzero()[:, 0], []
            mixes = product([False, True], repeat=len(doubtful)) if 1 < len(doubtful) <= 5 else ()
            for picked in (fewest, most, *(fewest.index_put((doubtful,), torch.tensor(mix)) for mix in mixes)):
                lossy = body.masked_scatter(body, ~picked)
                k, v = (torch.where(lossy[:, None], b[head], a[head])[None] for a, b in zip(true, coded, strict=True))
                weights, total = softmax(query, k, seen[token], **own)
                answer = (weights @ v.double())[:, 0]
                answers.append((error(got[group, token], answer), answer, total[:, 0], picked, weights[:, 0, lossy]))
            _, out[group, token], lse[group, token], picked, left = min(answers, key=lambda answer: answer[0])
            if body.any():
                self.picked.append((int(picked.sum()), len(picked)))
                self.exact_mass += (1 - left.sum(1)).tolist()
        return out, lse
