"""What the cache should answer, worked out apart from it: float64 attention over the values that each query sees."""

import torch

from kvcache import KVCache

SMALL = {"layers": 1, "q_heads": 4, "kv_heads": 2, "head_dim": 64, "dtype": torch.float16}
# Rounding an output to bf16 alone costs up to 2^-8 of each value, and prefill rounds its weights too.
TOLERANCE = {torch.float32: 5e-3, torch.float16: 5e-3, torch.bfloat16: 8e-3}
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
    group = q.shape[-3] // k.shape[-3]
    q, k, v = q.double().cpu(), *(x.double().cpu().repeat_interleave(group, -3) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if seen is not None:
        scores = scores.masked_fill(~seen, -torch.inf)
    lse = scores.logsumexp(-1)
    if sink_logits is not None:
        lse = torch.logaddexp(lse, sink_logits.double().cpu()[:, None])
    return (scores - lse[..., None]).exp() @ v, lse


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
                want, want_lse = self._expected(row, q[row].cpu()[:, keep], starts[row], before[row], after, scoring)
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

    def _expected(self, row, q, start, before, after, scoring):
        spec, true = self.spec, self.true[row]
        key = torch.arange(true[0].shape[1])
        query = key[start:, None]
        reader = query if q.shape[1] <= 16 else torch.full_like(query, start)  # a prefill reads as its first query
        seen = (key <= query) & ((key > query - spec.window) | (key < spec.sinks))
        sealed = seen & (key >= spec.sinks) & (key // 128 * 128 + 127 < reader - spec.tail)
        coded = [x.clone() for x in after]
        for values, earlier in zip(coded, before, strict=True):  # a window may have moved past them since
            values[:, :start] = torch.where(values[:, :start].isnan(), earlier, values[:, :start])
        if q.shape[1] > 16 or self.cache.route == "generic":  # tiles hold the route's dtype
            coded = [x.to(self.cache._stack.engines[0].route.tile_dtype).float() for x in coded]
        k, v = (torch.cat([exact, lossy.nan_to_num()], 1) for exact, lossy in zip(true, coded, strict=True))
        return attention(q, k, v, torch.cat([seen & ~sealed, sealed], 1), **scoring)
