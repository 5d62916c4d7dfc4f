"""An attached model's decode steps, replayed from CUDA graphs: one for each shape of input."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as modules
from torch.utils._pytree import tree_flatten, tree_unflatten

from kvcache import capture, graphed
from kvcache.cache import KVCache
from kvcache.hf import ranks
from kvcache.hf.cache import AttachedCache
from kvcache.spec import DECODE_TOKENS

Forward = Callable[[dict[str, Any]], Any]
_PLAIN = (bool, int, float, str, type(None))
_HOLDERS = (OrderedDict, dict, list)
_CACHE = "the cache"  # stands for it in a stored output, which must not keep it alive


class _Step:
    """The model on inputs that stay in place."""

    def __init__(self, kv: KVCache, leaves: list[Any], layout: Any, tokens: int) -> None:
        with torch.inference_mode(False):  # or they could not be written outside that mode
            self._leaves = [torch.empty_like(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        inputs = tree_unflatten(self._leaves, layout)
        self._forward = lent = list[Forward]()  # only during a call, as it holds the cache
        self._graphed = kv.graphed(lambda: lent[0](dict(inputs)), tokens)

    def __call__(self, forward: Forward, leaves: list[Any]) -> Any:
        for place, leaf in zip(self._leaves, leaves, strict=True):
            if isinstance(leaf, Tensor):
                place.copy_(leaf)
        try:
            self._forward[:] = [forward]
            return self._graphed()
        finally:
            self._forward.clear()


class _Steps:
    def __init__(self) -> None:
        self.by_inputs: dict[object, _Step] = {}
        self.model_state: object = None
        self.obstacle: tuple[str, str] | None = None
        self._checked: tuple[object, int] = None, 0

    def follow(self, model: Any, cache: AttachedCache) -> None:
        """Drops the graphs if the model has changed. It cannot within a call of `generate`."""
        if cache.run is None or cache.run is not self._checked[0] or cache.epoch != self._checked[1]:
            self._checked = cache.run, cache.epoch
            state = cache.epoch, cache.batch_size, _state(model)  # graphs of another batch size would hold memory
            if state != self.model_state:
                self.by_inputs, self.model_state, self.obstacle = {}, state, _obstacle(model)


def run(model: Any, cache: AttachedCache, forward: Forward, given: dict[str, Any]) -> Any:
    """`forward(given)`, which holds no padding. It is replayed if it is a decode step on a GPU."""
    kv, tokens = cache.kv, given["position_ids"].shape[-1]
    if not capture.wanted(kv.device) or tokens > DECODE_TOKENS or not kv.length:
        return forward(given)
    steps = cache.graphs = cache.graphs or _Steps()
    steps.follow(model, cache)
    leaves, layout = tree_flatten(given)
    if found := steps.obstacle or _passing_obstacle(cache, leaves):
        kv.decline(graphed.refusal(*found))
        return forward(given)

    def without_cache(inputs: dict[str, Any]) -> Any:
        return _swapped(forward(inputs), cache, _CACHE)

    kinds = tuple((leaf.shape, leaf.dtype, leaf.device) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
    autocast = torch.is_autocast_enabled(kv.device.type) and torch.get_autocast_dtype(kv.device.type)
    key = tuple(given), kinds, autocast, getattr(model.config, "_experts_implementation", None)
    if key not in steps.by_inputs:
        steps.by_inputs[key] = _Step(kv, leaves, layout, tokens)
    return _swapped(steps.by_inputs[key](without_cache, leaves), _CACHE, cache)


def _swapped(output: Any, old: object, new: object) -> Any:
    leaves, layout = tree_flatten(output)
    return tree_unflatten([new if leaf is old else leaf for leaf in leaves], layout)


def _hooks(model: Any) -> list[Any]:
    """transformers' own only gather outputs, which a replay fills in too."""
    tables = [modules._global_forward_hooks, modules._global_forward_pre_hooks]
    for part in list(model.modules())[1:]:  # the model's own run around the step
        tables += part._forward_hooks, part._forward_pre_hooks
    hooks = (hook for table in tables for hook in table.values())
    return [hook for hook in hooks if not str(getattr(hook, "__module__", "")).startswith("transformers.")]


def _state(model: Any) -> list[object]:
    """What a graph has baked in: modules, hooks, the weights' addresses, and switches such as a LoRA adapter's.

    A plain call pays for it at each step.
    """
    parts = [model]
    for part in parts:
        parts += [child for child in part._modules.values() if child is not None]
    state: list[object] = [*modules._global_forward_hooks, *modules._global_forward_pre_hooks]
    for part in parts:
        for value in vars(part).values():
            kind = type(value)
            if kind in _HOLDERS:
                if value:
                    state += map(_token, value if kind is list else value.values())
            elif kind in _PLAIN:
                state.append(value)
            elif kind is Tensor:
                state.append(value.data_ptr())
    return state


def _token(item: object) -> object:
    """Stands for it, and does not keep it alive."""
    return item.data_ptr() if isinstance(item, Tensor) else item if type(item) in _PLAIN else id(item)


def _obstacle(model: Any) -> tuple[str, str] | None:
    if _hooks(model):
        return "the model has forward hooks, which a replay would not call", "Remove them"
    if ranks.is_split(model):
        return "the ranks of a tensor-parallel model talk in every layer", "Use one GPU, if the model fits"
    return None


def _passing_obstacle(cache: AttachedCache, leaves: list[Any]) -> tuple[str, str] | None:
    if torch.is_grad_enabled():
        return "gradients are on", "Decode under torch.no_grad()"
    if cache.recurrent.recording:
        return "recurrent layers keep their past for drafts in Python", "Decode without drafts"
    if not all(isinstance(leaf, (Tensor, *_PLAIN)) for leaf in leaves):
        return "the call has an argument that is neither a tensor nor a number", "Leave it out"
    return None
