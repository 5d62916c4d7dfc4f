"""A cache's layers, on one device or several, and what is done to all of them at once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import torch
from torch import Tensor

from kvcache import interrupts
from kvcache.blueprint import Memory
from kvcache.capture import CudaGraphs
from kvcache.declines import Decline
from kvcache.engine import Engine
from kvcache.errors import CapacityError, InputError, SettingsError, mention, summary
from kvcache.geometry import Geometry, checked_device, checked_dtype
from kvcache.kernels.refine import TALLY_LONGS, Refined
from kvcache.layer import Layer
from kvcache.settings import Settings
from kvcache.sizes import whole
from kvcache.spec import DECODE_TOKENS
from kvcache.store.layer import Mark
from kvcache.tactics import Plan

_UNWATCHED = nullcontext()


class Recipe(NamedTuple):
    """All that makes a cache, but for its batch size."""

    asked: Settings
    shape: Geometry
    dtype: torch.dtype
    devices: tuple[torch.device, ...]  # one for each layer
    weight_bytes: int

    @classmethod
    def of(cls, shape: Geometry, dtype: torch.dtype, device: Any, weight_bytes: int, settings: dict[str, Any]) -> Self:
        """From a user's arguments."""
        asked, dtype = Settings.parse(**settings), checked_dtype(dtype)
        layers = len(shape.specs(asked))
        named = list(device) if isinstance(device, list | tuple) else [device] * layers
        if len(named) != layers:
            raise SettingsError(f"device has {len(named)} entries for {layers} layers. Give one for each, or one.")
        return cls(asked, shape, dtype, tuple(map(_place, named)), whole("weight_bytes", weight_bytes))

    @property
    def members(self) -> list[list[int]]:
        """The layers of each device."""
        found = defaultdict(list)
        for layer, device in enumerate(self.devices):
            found[device].append(layer)
        return list(found.values())

    def engine(self, layers: list[int], batch: int, replacing: Engine | None) -> Engine:
        """Each device has the whole `vram` budget, and its layers' share of `host`."""
        host = self.asked.host and self.asked.host * len(layers) // len(self.devices)
        return Engine(
            replace(self.asked, host=host),
            lambda settings: [spec for index, spec in enumerate(self.shape.specs(settings)) if index in layers],
            batch,
            self.dtype,
            checked_device(self.devices[layers[0]]),
            self.weight_bytes,
            replacing,
        )


def _place(device: Any) -> torch.device:
    """Numbered CPUs stay apart, so that the CPU runs the code for several devices too."""
    found = checked_device(device)
    return torch.device(device) if found.type == "cpu" and device is not None else found


class _Step(NamedTuple):
    """An `atomic` block."""

    tokens: int | None  # that each layer may take, in any number of calls. None allows one call.
    marks: dict[int, Mark]


class Stack:
    def __init__(self, recipe: Recipe, batch: int, replacing: "Stack | None" = None) -> None:
        self.recipe, self.batch = recipe, batch
        members = recipe.members
        before = replacing.engines if replacing else [None] * len(members)
        self.engines: list[Engine] = [
            recipe.engine(layers, batch, old) for layers, old in zip(members, before, strict=True)
        ]
        placed = {
            index: (engine, place)
            for engine, layers in zip(self.engines, members, strict=True)
            for place, index in enumerate(layers)
        }
        self.places = [placed[index] for index in sorted(placed)]  # each layer's engine, and its number there
        self.layers: list[Layer] = [engine.layers[place] for engine, place in self.places]
        self.identity = object()  # stands for its addresses, and does not keep it alive
        self.graphs: CudaGraphs | None = None
        self.recording: list[tuple[int, int, bool]] | None = None  # the calls of a capture whose replays are counted
        self._step: _Step | None = None

    @property
    def between_steps(self) -> bool:
        return self._step is None

    @property
    def length(self) -> int:
        return max([layer.store.seen for layer in self.layers])

    @property
    def plan(self) -> Plan:
        choices = []
        for engine, layers in zip(self.engines, self.recipe.members, strict=True):
            engine.refresh()
            for choice in engine.planner.plan.choices:
                choices.append(replace(choice, layers=tuple(layers[place] for place in choice.layers)))
        return Plan(tuple(choices), max(engine.planner.plan.lane_bytes for engine in self.engines))

    def memory(self) -> Memory:
        return Memory(*map(sum, zip(*(engine.memory() for engine in self.engines), strict=True)))

    def refined(self) -> Refined:
        tallies = [layer.ledger[:TALLY_LONGS].tolist() for layer in self.layers if layer.ledger is not None]
        return Refined.of(np.sum([[0] * TALLY_LONGS, *tallies], 0))

    def attend(self, index: int, tokens: int, keep: bool, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        """The arguments are those of `Layer.attend`."""
        (engine, place), layer = self.places[index], self.layers[index]
        mark = self.begin(index, tokens, keep)
        try:
            with engine.recorder.call(place, "attend", tokens * keep) if engine.recorder else _UNWATCHED:
                result = layer.attend(*arguments) if keep else layer.peek(*arguments)
                if result is None:
                    result = layer.attend(*arguments)
                    layer.store.restore(mark)
            engine.review()
        except BaseException as error:
            self.fail(index, mark, error)
        return result

    def append(self, index: int, k: Tensor, v: Tensor, real: np.ndarray | None) -> None:
        (engine, place), tokens = self.places[index], k.shape[2]
        mark = self.begin(index, tokens)
        try:
            with engine.recorder.call(place, "append", tokens) if engine.recorder else _UNWATCHED:
                self.layers[index].append(k, v, real)
            engine.review()
        except BaseException as error:
            self.fail(index, mark, error)

    def ready(self, tokens: int) -> bool:
        """Whether every layer can decode this many tokens with no sealing."""
        return all(layer.store.ready(tokens) for layer in self.layers)

    def prepare(self, tokens: int) -> None:
        for index, layer in enumerate(self.layers):
            if layer.store.ready(tokens):
                continue
            if not self._step or index not in self._step.marks:  # going back may need what has left the window since
                layer.store.expire()
            mark = layer.store.mark(0)
            try:
                layer.prepare(tokens)
            except BaseException as error:
                self.fail(index, mark, error)
        for engine in self.engines:
            engine.review()

    def truncate(self, length: int) -> None:
        self.check_between_steps("truncate")
        with self.explained():
            cuts = {layer: layer.recall(length) for layer in self.layers if layer.store.seen > length}
        waiting, before = list(cuts), self.length
        try:
            with interrupts.deferred():
                while waiting:
                    waiting[-1].store.cut(cuts[waiting[-1]])
                    waiting.pop()
        finally:  # once begun, finish: the layers must agree
            for layer in waiting:
                layer.store.cut(cuts[layer])
        for layer in self.layers:
            layer.store.retain(False)
        for engine in self.engines:
            if engine.recorder:
                engine.recorder.cut(before, [cuts[layer] for layer in engine.layers if layer in cuts])

    def retain(self) -> None:
        for layer in self.layers:
            layer.store.retain(True)

    def reorder(self, order: Sequence[int]) -> None:
        if list(order) == list(range(self.batch)):
            return
        with self.explained():
            moves = [engine.reordering(order) for engine in self.engines]
        with interrupts.deferred():
            for move in moves:
                move()

    def with_rows(self, order: Sequence[int], replacing: bool) -> "Stack":
        """A new stack that shares the pages of these rows. If it is `replacing` this one, they share a budget."""
        with self.explained():
            new = Stack(self.recipe, len(order), self if replacing else None)
            for target, source in zip(new.engines, self.engines, strict=True):
                target.copy_rows(source, order)
        return new

    def inherit(self, old: "Stack") -> None:
        """Ends the stack that it was made to replace."""
        old.close()
        for mine, theirs in zip(self.layers, old.layers, strict=True):
            mine.store.body.inherit(theirs.store.body)

    def reserve(self) -> None:
        for engine in self.engines:
            engine.reserve()

    def decline(self, decline: Decline) -> None:
        """Tells of a slower way, once."""
        if log := self.engines[0].log:
            log.once("decline", decline, **decline._asdict())
        mention(str(decline))

    def close(self) -> None:
        for engine in self.engines:
            engine.close()

    @contextmanager
    def atomic(self, tokens: int | None) -> Iterator[None]:
        if self._step:
            raise InputError("atomic() is in progress already. Leave it before you enter it again.")
        self._step = step = _Step(tokens, {})
        try:
            yield
        except BaseException:
            with interrupts.deferred():
                for index, mark in step.marks.items():
                    self.layers[index].store.restore(mark)
            raise
        finally:
            self._step = None

    def check_between_steps(self, what: str) -> None:
        if self._step:
            raise InputError(f"Cannot {what} inside atomic(), as it could not be undone. Do it before or after.")

    def begin(self, index: int, tokens: int, lasting: bool = True) -> Mark:
        """Before a layer's call: the state that `fail` goes back to."""
        store, step = self.layers[index].store, self._step
        first = step.marks.get(index) if step else None
        if step and step.tokens is None and first:
            raise InputError(f"Layer {index} has had its call in this atomic() step. Start a new step.")
        if step and step.tokens is not None and (store.seen - first.seen if first else 0) + tokens > step.tokens:
            raise InputError(f"Layer {index} would pass the {step.tokens} tokens of this atomic() step. Allow more.")
        try:
            mark = store.mark(tokens)
            if step and lasting and not first:
                whole = step.tokens in (None, tokens)
                step.marks[index] = mark if whole else store.mark(max(step.tokens or 0, DECODE_TOKENS + 1))
        except torch.OutOfMemoryError as error:
            self._raise(error)
        return mark

    def fail(self, index: int, mark: Mark, error: BaseException) -> NoReturn:
        with interrupts.deferred():
            self.layers[index].store.restore(mark)
            if self._step and self._step.marks.get(index) is mark:
                del self._step.marks[index]
        self._raise(error)

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Around work that changes nothing, but may run out of memory."""
        try:
            yield
        except BaseException as error:
            self._raise(error)

    def _raise(self, error: BaseException) -> NoReturn:
        if isinstance(error, MemoryError | torch.OutOfMemoryError):
            reason = f"The device ran out of memory ({summary(error)})"
            shortage = CapacityError(reason, "Set `vram` lower, so that pages spill sooner")
            shortage.__cause__, error = error, shortage
        if isinstance(error, CapacityError) and (log := self.engines[0].log):
            log.shortage(error)
        raise error
