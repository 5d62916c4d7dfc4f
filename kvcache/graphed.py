"""A decode step that captures itself in a CUDA graph, and is replayed from then on."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kvcache import capture, replays
from kvcache.declines import Decline
from kvcache.errors import InputError, KVCacheError, summary
from kvcache.stack import Stack

_aten = torch.ops.aten
_ON_DEVICE = "A step can be captured if it reads no tensor on the host, and copies none from it"
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)
_COPYING = (_aten.copy_, _aten._to_copy, _aten.to)


class _Watch(TorchDispatchMode):
    """Notes the first operation whose result the host needs. A capture that met it would fail, and less gently."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self.found = device, ""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        given, made = ([x for x in tree_leaves(tree) if isinstance(x, Tensor)] for tree in ((args, kwargs), result))
        by_value = operation.overloadpacket not in _COPYING  # a scalar on the host goes into the launch
        devices = {x.device for x in given if x.ndim or x.device == self._device or not by_value}
        devices |= {x.device for x in made}
        crosses = len(devices) > 1 and any(x.numel() for x in given) and not _queued_upload(operation, args)
        if self._device in devices and (crosses or _needs_values(operation, args, kwargs or {})):
            self.found = self.found or str(operation.overloadpacket)
        return result


def _queued_upload(operation: Any, args: Any) -> bool:
    """A graph can hold a copy from pinned memory that nothing waits for, as staging makes."""
    return operation is _aten.copy_.default and args[2:] == (True,) and args[1].is_pinned()


def _needs_values(operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if operation.overloadpacket in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if operation in (_aten.is_nonzero.default, _aten.where.default):  # under inference mode, these arrive whole
        return True
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return not tags.isdisjoint(operation.tags) and kwargs.get("output_size") is None


class _Graph(NamedTuple):
    replay: Callable[[], None]
    result: Any
    calls: list[tuple[int, int, bool]]  # each one's layer and tokens, and whether it stores them
    arrangement: int


class Graphed:
    """Call it in place of `step`. The first call runs eagerly, and the second captures."""

    def __init__(self, stack: Callable[[], Stack], step: Callable[[], Any], tokens: int) -> None:
        self._stack, self._step, self._tokens = stack, step, tokens
        self._made_for: object = None
        self._capturable = False
        self._graph: _Graph | None = None

    @torch.no_grad()
    def __call__(self) -> Any:
        stack = self._stack()
        if self._made_for is not stack.identity:
            return self._rehearse(stack)
        engine = stack.engines[0]
        if not self._capturable or (engine.recorder and engine.recorder.wants_eager(self._tokens)):
            return self._step()
        stack.prepare(self._tokens)
        engine.planner.clear_lanes()
        if self._graph is None or self._graph.arrangement != engine.planner.arrangement:
            self._capture(stack)
        if self._graph is None:
            return self._step()
        with stack.atomic(None) if stack.between_steps else nullcontext():
            for index, tokens, keep in self._graph.calls:
                if keep:
                    stack.begin(index, tokens)
                    stack.layers[index].count(tokens)
                else:
                    stack.layers[index].store.note_overwritten(tokens)
            self._graph.replay()
        if engine.recorder:
            engine.recorder.replayed(self._tokens)
        return tree_map_only(Tensor, Tensor.clone, self._graph.result)

    def _rehearse(self, stack: Stack) -> Any:
        device = stack.layers[0].store.device
        self._graph, self._capturable = None, False
        if not capture.wanted(device):
            self._made_for = stack.identity
            return self._step()
        several = ("the layers are on several devices", "Use one device") if len(stack.engines) > 1 else None
        if found := several or replays.obstacle(stack, self._tokens):
            self._made_for = stack.identity
            stack.decline(refusal(*found))
            return self._step()
        stack.prepare(self._tokens)
        stack.graphs = graphs = stack.graphs or capture.KINDS[device.type](device)
        watch = _Watch(device)
        with watch:
            result = graphs.rehearse(self._step)
        self._made_for = stack.identity
        if watch.found:
            stack.decline(refusal(f"the step needs values on the host, in {watch.found}", _ON_DEVICE))
        else:
            self._capturable = True
        return result

    def _capture(self, stack: Stack) -> None:
        assert stack.graphs
        engine = stack.engines[0]
        stack.recording = calls = list[tuple[int, int, bool]]()

        def step() -> Any:
            try:
                return self._step()
            finally:
                engine.planner.clear_lanes()  # CUDA rejects a capture that leaves a side stream at work

        # The casts of weights that autocast remembers are freed with its block, and a graph would still read them.
        remembers = torch.is_autocast_cache_enabled()
        try:
            torch.set_autocast_cache_enabled(False)
            replay, result = stack.graphs.capture(step)
        except (KVCacheError, RuntimeError) as error:
            self._graph, self._capturable = None, False
            stack.decline(refusal(f"the capture failed ({summary(error)})", _ON_DEVICE))
            return
        finally:
            torch.set_autocast_cache_enabled(remembers)
            stack.recording = None
            engine.planner.clear_lanes()
        if (most := max((tokens for _, tokens, _ in calls), default=0)) > self._tokens:
            raise InputError(f"The step has {most} tokens, and not {self._tokens}. Pass tokens={most} to graphed().")
        self._graph = _Graph(replay, result, calls, engine.planner.arrangement)
        if engine.log:
            engine.log.once("graph", self._tokens, tokens=stack.length, step_tokens=self._tokens)


def refusal(reason: str, remedy: str) -> Decline:
    return Decline("a CUDA graph, and runs each step eagerly, which is slower", reason, remedy)
