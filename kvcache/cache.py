"""`KVCache`: the public face, which joins the store and the routes."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal, NoReturn, Self, TypeVar, overload

import torch
from torch import Tensor

from kvcache import capture, compiled, geometry, inputs, interrupts, replays, snapshot
from kvcache.blueprint import Memory
from kvcache.declines import Decline
from kvcache.errors import CapacityError, InputError, UnsupportedError
from kvcache.geometry import PerLayer
from kvcache.graphed import Graphed
from kvcache.inputs import Expected
from kvcache.kernels.refine import Refined
from kvcache.layer import Layer
from kvcache.sizes import whole
from kvcache.snapshot import Snapshot
from kvcache.stack import Recipe, Stack
from kvcache.tactics import Plan

T = TypeVar("T")
Device = torch.device | str | int | None


class KVCache:
    """A KV cache for your own decode loop. Tensors are [batch, heads, tokens, head size].

    Each size, and `device`, is one for all layers or one for each. `sliding_window` is a model's own rule for a layer.
    `weight_bytes` is what the model reads between one layer's attention and the next's; staging hides behind it.
    `docs/settings.md` describes the settings. A call that fails changes nothing.
    """

    def __init__(
        self,
        *,
        layers: int,
        q_heads: PerLayer,
        kv_heads: PerLayer,
        head_dim: PerLayer,
        v_head_dim: PerLayer | None = None,
        sliding_window: int | Sequence[int | None] | None = None,
        weight_bytes: int = 0,
        batch: int = 1,
        dtype: torch.dtype = torch.bfloat16,
        device: Device | Sequence[Device] = None,
        **settings: Any,
    ) -> None:
        shape = geometry.Geometry(layers, q_heads, kv_heads, head_dim, v_head_dim, sliding_window)
        stack = Stack(Recipe.of(shape, dtype, device, weight_bytes, settings), whole("batch", batch, least=1))
        stack.reserve()
        self._take(stack)

    def _take(self, stack: Stack) -> None:
        blueprints = [engine.blueprint for engine in stack.engines]
        self.batch, self.dtype, self.device = stack.batch, stack.recipe.dtype, blueprints[0].device
        self.settings = replace(blueprints[0].settings, host=stack.recipe.asked.host)  # those in effect
        self.specs = tuple(layer.spec for layer in stack.layers)
        self.route = blueprints[0].route  # the code that attends: "cuda", "cpu" or "generic"
        self.least_vram = max(blueprint.least_vram for blueprint in blueprints)  # the smallest `vram` that it accepts
        self._stack: Stack | None = stack
        self._layers = stack.layers
        self._expected = [Expected(layer.store) for layer in stack.layers]
        self._positions, self._ticket = stack.layers[-1].store.lengths, compiled.ticket(self)
        self._promised: int | None = None  # once it is in a user's graph, the tokens that may be there uncounted

    @classmethod
    def _of(cls, stack: Stack) -> Self:
        stack.reserve()
        cache = cls.__new__(cls)
        cache._take(stack)
        return cache

    @property
    @compiled.outside
    def plan(self) -> Plan:
        """The plan in force. Its `tactics` names each layer's."""
        return self._counted().plan

    @property
    @compiled.outside
    def length(self) -> int:
        """Tokens seen, padding and expired tokens included. In mid-step, by the layer that is furthest on."""
        return self._counted().length

    @property
    def positions(self) -> Tensor:
        """Each row's next position, on the device at a fixed address. It advances with the last layer. Read only."""
        self._open()
        return self._positions

    @overload
    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **options: Any
    ) -> Tensor: ...

    @overload
    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Any
    ) -> tuple[Tensor, Tensor]: ...

    def attend(  # type: ignore[misc]
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        mask: Tensor | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        sink_logits: Tensor | None = None,
        return_lse: bool = False,
        store: bool = True,
    ) -> Tensor | tuple[Tensor, Tensor | None]:
        """Appends `k` and `v`, then returns causal attention for `q`. It carries no gradient.

        `mask` is [batch, tokens] and 0 on padding, whose output is zeros. `sink_logits` has one more
        logit for each query head's softmax. `return_lse` adds the float32 log-sum-exp, [batch, heads, tokens].
        With `store=False` nothing is kept: of several layers that share keys, all but the last pass it.
        """
        if torch.compiler.is_compiling():
            given = q.detach(), k.detach(), v.detach(), mask, scale, softcap, sink_logits, store
            out, lse = compiled.attend(self._ticket, self._positions, layer, *given)
            return (out, lse) if return_lse else out
        target, expected = self._layer(layer), self._expected[layer]
        tokens = expected.tokens(q=q, k=k, v=v)
        scoring, stack = expected.scoring(scale, softcap, sink_logits), self._open()
        if capture.in_progress(expected.device):
            self._note_capture(layer, tokens, mask, store)
            result = target.launch(q, k, v, scoring, return_lse, store)
        else:
            if self._promised is not None:
                self._counted()
            real = None if mask is None else expected.real_tokens(mask, target.store.seen, tokens)
            result = stack.attend(layer, tokens, store, q, k, v, real, scoring, return_lse)
        return (result[0], result[1]) if return_lse else result[0]

    def append(self, layer: int, k: Tensor, v: Tensor, *, mask: Tensor | None = None) -> None:
        """Stores tokens without attending. With no queries to go by, their keys are coded a little less well."""
        if torch.compiler.is_compiling():
            return compiled.append(self._ticket, self._positions, layer, k.detach(), v.detach(), mask)
        target, expected, stack = self._layer(layer), self._expected[layer], self._counted()
        tokens = expected.tokens(k=k, v=v)
        stack.append(layer, k, v, None if mask is None else expected.real_tokens(mask, target.store.seen, tokens))

    @compiled.outside
    def read(self, layer: int) -> tuple[Tensor, Tensor]:
        """K and V as the newest query sees them, in float32. A row that sees fewer tokens has zeros on the left."""
        self._counted()
        return self._layer(layer).read()

    @compiled.outside
    def prepare(self, n: int = 1) -> None:
        """Seals, spills and grows for the next `n` tokens. `attend` does it too, but the replay of a graph cannot."""
        n = whole("n", n, least=1, error=InputError)
        if self._promised is None or not self._outside_capture().ready(self._promised + n):
            self._counted().prepare(n)
        if self._promised is not None:
            self._promised += n

    def graphed(self, step: Callable[[], T], tokens: int = 1) -> Callable[[], T]:
        """`step`, replayed from a CUDA graph where it can be. Its inputs must be tensors that stay in place."""
        return Graphed(self._counted, step, whole("tokens", tokens, least=1, error=InputError))

    @compiled.outside
    def truncate(self, length: int) -> None:
        """Keeps the first `length` tokens. After a cut of up to `rollback`, it is as if the rest had never come."""
        length, stack = whole("length", length, error=InputError), self._counted()
        if length > stack.length:
            raise InputError(f"Cannot keep {length} tokens of {stack.length}. Give a length no greater than that.")
        stack.truncate(length)

    def reset(self) -> None:
        """Keeps no tokens. The memory stays, for the next sequence."""
        self.truncate(0)

    @compiled.outside
    def retain(self) -> None:
        """Until the next `truncate`, windows keep all that a cut back to the present length would need."""
        self._counted().retain()

    @compiled.outside
    def select(self, batch_indices: Sequence[int] | Tensor) -> None:
        """Row i becomes what row `batch_indices[i]` was. Rows may repeat or go, and they share their sealed pages."""
        order, stack = inputs.row_numbers(batch_indices, self.batch), self._counted()
        stack.check_between_steps("select")
        if len(order) == self.batch:
            return stack.reorder(order)
        if self._promised is not None:
            raise UnsupportedError(
                "A CUDA graph holds this cache's addresses, so its batch size cannot change. Select from a fork()."
            )
        new = stack.with_rows(order, replacing=True)
        with interrupts.deferred():
            new.inherit(stack)
            self._take(new)
        with suppress(CapacityError):  # the rows are there now, and `max_tokens` is no upper limit
            new.reserve()

    @compiled.outside
    def fork(self) -> Self:
        """An independent cache with the same tokens and settings. The two share their sealed pages."""
        return self._of(self._counted().with_rows(range(self.batch), replacing=False))

    def __deepcopy__(self, memo: object = None) -> Self:
        return self.fork()

    __copy__ = __deepcopy__

    @compiled.outside
    def atomic(self, tokens: int | None = None) -> AbstractContextManager[None]:
        """One step through the layers. If it fails or is interrupted, all of them go back.

        Each layer is called at most once, or any number of times for up to `tokens` in all.
        """
        return self._open().atomic(None if tokens is None else whole("tokens", tokens, least=1, error=InputError))

    @compiled.outside
    def save(
        self, path: str | os.PathLike[str], *, tensors: Mapping[str, Tensor] | None = None, metadata: Any = None
    ) -> None:
        """Writes a snapshot, atomically. `tensors` and `metadata` are your own, and `Snapshot` gives them back."""
        stack = self._counted()
        with stack.explained():
            snapshot.save(stack, path, tensors or {}, metadata)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str] | Snapshot,
        *,
        device: Device | Sequence[Device] = None,
        weight_bytes: int = 0,
        **settings: Any,
    ) -> Self:
        """The cache that was saved. Budgets, the tactic and the log are not saved, so give them again."""
        saved = path if isinstance(path, Snapshot) else Snapshot(path)
        return cls._of(saved.stack(device, weight_bytes, settings))

    def decline(self, decline: Decline) -> None:
        """Tells the user and the log of a slower way that its caller has taken, once."""
        self._open().decline(decline)

    def note(self, event: str, **fields: Any) -> None:
        """Writes an event to the audit log, if there is one."""
        if log := self._open().engines[0].log:
            log.write(event, **fields)

    @compiled.outside
    def memory(self) -> Memory:
        return self._counted().memory() if self._stack else Memory(0, 0, 0)

    @compiled.outside
    def refined(self) -> Refined:
        """What `refine` has read since the cache was made. It waits for the device."""
        return self._counted().refined()

    def close(self) -> None:
        """Ends the audit log and frees both tiers now. The cache cannot be used again."""
        if self._stack:
            self._stack.close()
        self._stack, self._layers = None, []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("A KVCache cannot be pickled. Write it with save(), and read it with KVCache.load().")

    def _open(self) -> Stack:
        if self._stack is None:
            raise InputError("The cache is closed. Make a new one.")
        return self._stack

    def _outside_capture(self) -> Stack:
        if capture.in_progress(self.device):
            raise UnsupportedError("A CUDA graph can capture only `attend` and `positions`. Do the rest outside it.")
        return self._open()

    def _counted(self) -> Stack:
        """With any replays of a user's graph taken into account."""
        stack = self._outside_capture()
        if self._promised is not None:
            self._promised = 0
            replays.catch_up(stack)
        return stack

    def _layer(self, index: int) -> Layer:
        if isinstance(index, (int, Integral)) and 0 <= index < len(self._layers):
            return self._layers[index]
        raise InputError(f"layer must be an int from 0 to {len(self._open().layers) - 1}, not {index!r}.")

    def _note_capture(self, layer: int, tokens: int, mask: Tensor | None, store: bool) -> None:
        stack = self._open()
        replays.check(stack, tokens, mask)
        if stack.recording is not None:
            stack.recording.append((layer, tokens, store))
        else:
            self._promised = self._promised or 0
