"""Attention over one span of unpacked tokens, by the fastest of torch's kernels that can take it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda

from kvcache.kernels.call import Scoring
from kvcache.sizes import round_up
from kvcache.stopwatch import timed

_aten = torch.ops.aten
# cuDNN is about twice as fast as the flash kernel on Hopper, but plans for 40 to 130 ms on each new
# shape. So it gets only whole tiles, which come again, and prompts long enough to repay a plan.
CUDNN_TILE, _CUDNN_PROMPT = 4096, 16384
_MATMUL_QUERIES = 32  # scores held at once by the plain kernel, for each head and key


class Partial(NamedTuple):
    """Attention over some of the keys: [rows, heads, queries, V size], and the log-sum-exp in float32."""

    out: Tensor
    lse: Tensor


@timed("merge")
def merge(total: Partial, part: Partial) -> None:
    """Folds `part` into `total`, in place. A query that saw no keys has zeros and a log-sum-exp of -inf."""
    share = (part.lse - total.lse).sigmoid_().nan_to_num_(0).unsqueeze(-1)
    total.out.mul_(1 - share).addcmul_(part.out, share)
    torch.logaddexp(total.lse, part.lse, out=total.lse)


Fused = Callable[[Tensor, Tensor, Tensor, bool, float], Partial]


def _cpu_flash(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, bias: Tensor | None = None) -> Partial:
    kernel = _aten._scaled_dot_product_flash_attention_for_cpu
    return Partial(*kernel(q, k, v, 0.0, causal, attn_mask=bias, scale=scale))


def _flash(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Partial:
    return Partial(*_aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)[:2])


def _cudnn(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Partial:
    out, lse = _aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal, scale=scale)[:2]
    return Partial(out, lse.reshape(q.shape[:3]))


def efficient(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, bias: Tensor | None = None) -> Partial:
    """For sm_75, float32 and masks. It takes no groups, so each member of a group has a call."""
    kernel, group = _aten._scaled_dot_product_efficient_attention, q.shape[1] // k.shape[1]
    if k.shape[1] == 1 and not causal and bias is None:  # calls of one head would leave most of a GPU idle
        folded = q.reshape(len(q), 1, -1, q.shape[3])
        out, lse, *_ = kernel(folded, k, v, None, True, 0.0, False, scale=scale)
        return Partial(out.reshape(*q.shape[:3], -1), lse[..., : folded.shape[2]].reshape(q.shape[:3]))
    whole = Partial(q.new_empty(*q.shape[:3], v.shape[3]), q.new_empty(q.shape[:3], dtype=torch.float32))
    bias = None if bias is None else bias.expand(*k.shape[:2], -1, -1)
    for member in range(group):
        heads = slice(None), slice(member, None, group)
        out, lse, *_ = kernel(q[heads], k, v, bias, True, 0.0, causal, scale=scale)
        whole.out[heads], whole.lse[heads] = out, lse[..., : q.shape[2]]
    return whole


def fused_kernel(q: Tensor, k: Tensor, v: Tensor, causal: bool, scoring: Scoring) -> Fused | None:
    """A kernel that takes these tensors as they are, and needs no memory for scores."""
    if scoring.softcap or not all(map(aligned, (q, k, v))):
        return None
    if q.is_cpu:
        return _cpu_flash if k.shape[3] == v.shape[3] else None
    if not q.is_cuda:
        return None
    grouped = cuda.SDPAParams(q, k, v, None, 0.0, causal, True)
    large = (q.shape[2] == CUDNN_TILE and k.shape[2] % CUDNN_TILE == 0) or q.shape[2] >= _CUDNN_PROMPT
    if large and torch.cuda.get_device_capability(q.device) >= (9, 0) and cuda.can_use_cudnn_attention(grouped):
        return _cudnn
    if cuda.can_use_flash_attention(grouped):
        return _flash
    return efficient if _fits_efficient(q, k, v, causal) else None


def _fits_efficient(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> bool:
    return cuda.can_use_efficient_attention(cuda.SDPAParams(q[:, : k.shape[1]], k, v, None, 0.0, causal, False))


def by_fused_bias(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, hidden: Tensor) -> Partial | None:
    """With a mask of [queries, keys] that is true where a key is not seen. None if no fused kernel takes it."""
    if fused_kernel(q, k, v, False, scoring) is None or (q.is_cuda and not _fits_efficient(q, k, v, False)):
        return None
    bias = q.new_zeros(len(hidden), round_up(k.shape[2], 16))[:, : k.shape[2]].masked_fill_(hidden, -torch.inf)
    part = (efficient if q.is_cuda else _cpu_flash)(q, k, v, False, scoring.scale, bias[None, None])
    blind = hidden.all(1)  # kernels differ in what they give a query that sees nothing
    return Partial(part.out.masked_fill_(blind.unsqueeze(1), 0), part.lse.masked_fill_(blind, -torch.inf))


def aligned(x: Tensor) -> bool:
    """Whether its rows are contiguous and, on a GPU, can be read 16 bytes at a time."""
    offsets = (x.storage_offset(), *x.stride()[:3], x.shape[3])
    return x.stride(3) == 1 and (x.is_cpu or all(offset * x.itemsize % 16 == 0 for offset in offsets))


def by_matmul(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, hidden: Tensor | None) -> Partial:
    """For any device, softcap and mask."""
    whole = Partial(*(q.new_empty(*q.shape[:3], *extra, dtype=torch.float32) for extra in ([v.shape[3]], [])))
    k, v = k.float(), v.float()
    for at in range(0, q.shape[2], _MATMUL_QUERIES):
        some = slice(at, at + _MATMUL_QUERIES)
        folded = q[:, :, some].float().reshape(*k.shape[:2], -1, k.shape[3])
        scores = (folded @ k.mT).mul_(scoring.scale).view(*q.shape[:2], -1, k.shape[2])
        if scoring.softcap:
            scores.div_(scoring.softcap).tanh_().mul_(scoring.softcap)
        if hidden is not None:
            scores.masked_fill_(hidden[some], -torch.inf)
        peak = scores.amax(-1, keepdim=True).nan_to_num_(neginf=0)
        total = scores.sub_(peak).exp_().sum(-1, keepdim=True)
        out = (scores.view(*k.shape[:2], -1, k.shape[2]) @ v).view(*q.shape[:2], -1, v.shape[3])
        whole.out[:, :, some] = out / total.clamp_min(1)
        whole.lse[:, :, some] = (peak + total.log()).squeeze(-1)
    return whole
