"""torch's fused attention in 16 bits, on dense K and V of a fixed length. It appends nothing."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle, islice

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from kvcache.bench.timing import Clock, Contender
from kvcache.errors import UnsupportedError

_KERNELS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
_NEAR = 1.5  # a form that is slower than the best by more than this has lost already


def _attend(kernel: SDPBackend, causal: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(kernel):
        return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])


def contenders(
    q: Tensor, layers: Sequence[Sequence[Tensor]], calls: int, clock: Clock, causal: bool = False
) -> dict[str, Contender]:
    """Each kernel that may be the fastest, with the queries as they are, or with each group folded into rows."""
    forms, kv_heads = {"": q}, layers[0][0].shape[1]
    if not causal and kv_heads < q.shape[1]:
        forms[", folded"] = q.view(len(q), kv_heads, -1, q.shape[3])
    found, heats = {}, {}
    for form, queries in forms.items():
        for name, kernel in _KERNELS.items():
            each = [partial(_attend, kernel, causal, queries, *kv) for kv in islice(cycle(layers), calls)]
            with suppress(RuntimeError):  # the kernel does not take this device, dtype or shape
                each[0]()
                heats[f"torch {name}{form}"] = min(clock(each[:2]) for _ in range(1 if causal else 2))
                found[f"torch {name}{form}"] = Contender(each)
    if not found:
        raise UnsupportedError("None of torch's fused kernels, the peers, takes this shape on this device.")
    return {name: found[name] for name in found if heats[name] <= _NEAR * min(heats.values())}


def fastest(times: dict[str, float], peers: dict[str, Contender]) -> tuple[float, str]:
    return min((times[name], name) for name in peers)
