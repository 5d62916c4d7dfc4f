"""One run of the model, on a decode step or on a chunk of a prompt."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from kvcache.hf import attention, graphs
from kvcache.hf.cache import AttachedCache


def run(model: Any, cache: AttachedCache, call: Callable[..., Any], given: dict[str, Any], mask: Tensor | None) -> Any:
    """`call` is the model's own `forward`, with the cache bound. The caller rolls the cache back if this fails.

    `given` always has `position_ids`. `mask` is on the host, and None unless the new tokens hold padding.
    """

    def forward(inputs: dict[str, Any]) -> Any:
        with attention.running(attention.Step(cache.kv, mask)):
            return call(**inputs)

    return graphs.run(model, cache, forward, given) if mask is None else forward(given)
