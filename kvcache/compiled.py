"""A cache under `torch.compile`: `attend` and `append` are operators that it does not look into."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, ParamSpec, TypeVar

import torch
from torch import Tensor

if TYPE_CHECKING:
    from kvcache.cache import KVCache

P = ParamSpec("P")
R = TypeVar("R")

_caches: "weakref.WeakValueDictionary[int, KVCache]" = weakref.WeakValueDictionary()
_numbers = itertools.count()
# A call seals and spills in Python, so inductor must leave it out of its own CUDA graphs.
_operator = functools.partial(
    torch.library.custom_op, mutates_args=("ticket", "positions"), tags=(torch.Tag.cudagraph_unsafe,)
)


@torch.inference_mode(False)
def ticket(cache: "KVCache") -> Tensor:
    """Names a cache to the operators. Being a tensor, it orders their calls, and one compilation serves any cache."""
    _caches[number := next(_numbers)] = cache
    return torch.tensor(number, device="cpu")


@_operator("kvcache::attend")
def attend(
    ticket: Tensor,
    positions: Tensor,
    layer: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    softcap: float | None,
    sink_logits: Tensor | None,
    store: bool,
) -> tuple[Tensor, Tensor]:
    cache = _caches[int(ticket)]
    options = {"mask": mask, "scale": scale, "softcap": softcap, "sink_logits": sink_logits, "store": store}
    out, lse = cache.attend(layer, q, k, v, return_lse=True, **options)
    _update(positions, cache)
    return out.contiguous(), lse.contiguous()


@attend.register_fake
def _(
    ticket: Tensor, positions: Tensor, layer: int, q: Tensor, k: Tensor, v: Tensor, *_: object
) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:3], v.shape[3]), q.new_empty(q.shape[:3], dtype=torch.float32)


@_operator("kvcache::append")
def append(ticket: Tensor, positions: Tensor, layer: int, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    cache = _caches[int(ticket)]
    cache.append(layer, k, v, mask=mask)
    _update(positions, cache)


def _update(positions: Tensor, cache: "KVCache") -> None:
    """The compiler may pass a copy of what an operator changes, and write that copy back afterwards."""
    if positions.data_ptr() != cache.positions.data_ptr():
        positions.copy_(cache.positions)


def outside(method: Callable[P, R]) -> Callable[P, R]:
    """Makes a graph break. `torch.compiler.disable` alone would import the compiler, which takes a second."""

    @functools.wraps(method)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        return (torch.compiler.disable(method) if torch.compiler.is_compiling() else method)(*args, **kwargs)

    return run
