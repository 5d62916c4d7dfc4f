"""The transformers `Cache` that `attach` returns."""

import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache, LinearAttentionLayer

from kvcache import inputs, interrupts
from kvcache.blueprint import Memory
from kvcache.cache import KVCache
from kvcache.errors import InputError, UnsupportedError, mention
from kvcache.hf import attention, models, rope, snapshots
from kvcache.hf.chunks import CHUNK
from kvcache.hf.recurrent import Recurrent
from kvcache.hf.transcript import UNNAMED, Transcript
from kvcache.settings import Settings
from kvcache.sizes import whole
from kvcache.spec import ENDLESS
from kvcache.tactics import Plan

_NOTICEABLE = 1024  # tokens read again. Unrelated prompts share a few too, in a chat template.


@dataclass
class Run:
    """A call of `generate` that is under way."""

    whole: bool | None  # whether its prompt starts from the first token. None if the call went round our wrapper.
    chunk: int = CHUNK
    drafting: bool = False  # whether all that it generates may be dropped again
    started: bool = False
    reach: int = 0  # of the tokens so far, as `rope.Scaling` has it
    owed: np.ndarray | None = None  # a transcript that the cache had to let go of, and the next pass feeds again


class AttachedCache(Cache):
    """A `KVCache` as transformers sees it. `kv` is that cache: look at it, but change it only through this one."""

    def __init__(self, model: Any, settings: dict[str, Any]) -> None:
        settings = dict(settings)
        source = settings.pop("snapshot", None)
        Settings.parse(**settings)  # or a stray `batch` or `dtype` would pass for geometry
        geometry = models.geometry_of(model)
        self.model = weakref.ref(model)
        self._config, self._indices = models.text_config(model), models.cache_layers(model)
        self.trained_length = models.trained_length(model.config)
        self.scaling = rope.Scaling.of(self._config)
        if source is None:
            self._assemble(KVCache(**geometry, **settings), Transcript(1, model.device), [], 0)
        else:
            self._assemble(*snapshots.load(model, source, geometry, settings))

    def _assemble(self, kv: KVCache, ids: Transcript, state: list[Tensor], stretch: int) -> None:
        self.kv, self.ids, self.stretch = kv, ids, stretch
        self.run: Run | None = None
        self.graphs: Any = None  # see graphs.py
        self.after_run: Callable[[], None] | None = None  # of the model, on a step or a chunk
        # Some releases leave out the last layers, if they share keys.
        pairs = zip(DynamicCache(config=self._config).layers, self._indices, strict=False)
        # A cycle would keep the cache's memory until the garbage collector's next pass.
        super().__init__(layers=[stock if at is None else _Layer(weakref.proxy(self), at) for stock, at in pairs])
        self.recurrent = Recurrent([layer for layer in self.layers if isinstance(layer, LinearAttentionLayer)])
        self.recurrent.write(state)

    @property
    def route(self) -> str:
        """The code that attends: "cuda", "cpu" or "generic"."""
        return self.kv.route

    @property
    def plan(self) -> Plan:
        return self.kv.plan

    @property
    def length(self) -> int:
        """Tokens seen, padding and expired tokens included."""
        return self.kv.length

    @property
    def batch_size(self) -> int:
        return self.kv.batch

    @property
    def transcript(self) -> np.ndarray:
        """The ids seen, [batch, length]. A negative one stands for padding, or for a token with no id."""
        return self.ids.read(self.length)

    @property
    def epoch(self) -> int:
        """It rises whenever a recurrent layer's tensor is replaced. `kv` never is."""
        return self.recurrent.epoch

    def serves(self, model: Any) -> bool:
        return model is not None and self.model() is model

    def memory(self) -> Memory:
        return self.kv.memory()

    @property
    def forgets(self) -> bool:
        """Whether a deep cut may be refused."""
        return bool(self.recurrent) or any(spec.window < ENDLESS for spec in self.kv.specs)

    def truncate(self, length: int) -> None:
        """Keeps the first `length` tokens."""
        dropped = max(self.length - whole("length", length, error=InputError), 0)
        if length:
            self.recurrent.check_crop(dropped)
        with interrupts.deferred():
            self.kv.truncate(length)
            if length:
                self.recurrent.crop(dropped)
            else:
                self.recurrent.write([])

    def reset(self) -> None:
        """Keeps no tokens. The next call may have any batch size."""
        self.truncate(0)

    def crop(self, tokens_to_remove: int) -> None:
        """`crop(-n)` drops the newest `n` tokens, and `crop(0)` none."""
        if (count := int(tokens_to_remove)) > 0:
            raise InputError(
                f"crop takes minus the number of tokens to drop, not {count}. "
                f"To keep the first {count}, call cache.truncate({count})."
            )
        length = max(self.length + count, 0)
        try:
            self.truncate(length)
        except (InputError, UnsupportedError) as refusal:
            if not self.start_again(length, refusal.reason, "Draft fewer tokens at a time, or raise `rollback`"):
                raise
        if self.run:
            self.run.reach += count

    def start_again(self, length: int, reason: str, remedy: str) -> bool:
        """Inside `generate`, empties the cache and has the next pass feed its first `length` tokens again."""
        if self.run is None or UNNAMED in (owed := self.ids.read(length)):
            return False
        self.decline_reuse(length, reason, remedy)
        self.reset()
        self.run.owed = owed
        return True

    def decline_reuse(self, tokens: int, reason: str, remedy: str) -> None:
        """`tokens` are those known to have been of use. The warning has no figures, so that it comes once."""
        if tokens >= _NOTICEABLE:
            mention(f"Cached tokens could not be kept, and are read again; the audit log says why. {remedy}.")
        self.kv.note("decline", what="to reuse cached tokens, and reads them again", reason=reason, remedy=remedy)

    def select(self, batch_indices: Sequence[int] | Tensor) -> None:
        """Reorders, repeats or drops rows. Those from one source share its sealed pages."""
        if (rows := list(inputs.row_numbers(batch_indices, self.batch_size))) != list(range(self.batch_size)):
            with interrupts.deferred():
                self.kv.select(rows)
                self.ids = self.ids.selected(rows)
                self.recurrent.write(self.recurrent.selected(rows))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.select(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        repeats = whole("repeats", repeats, least=1, error=InputError)
        self.select(torch.arange(self.batch_size).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        """As the stock cache does, it also takes a boolean mask."""
        indices = torch.as_tensor(indices)
        self.select(indices.nonzero()[:, 0] if indices.dtype == torch.bool else indices)

    def fork(self) -> Self:
        """An independent cache that shares this one's sealed pages."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._assemble(self.kv.fork(), self.ids.selected(range(self.batch_size)), self.recurrent.read(), self.stretch)
        return twin

    def save(self, path: str | os.PathLike[str], *, metadata: dict[str, Any] | None = None) -> None:
        """Writes a snapshot for `attach(model, snapshot=path)`. `metadata` is JSON of your own, to keep with it."""
        if (model := self.model()) is None:
            raise InputError("A snapshot names its model, and this cache's is gone. Keep the model until you save.")
        snapshots.save(model, path, snapshots.Parts(self.kv, self.ids, self.recurrent.read(), self.stretch), metadata)

    def close(self) -> None:
        """Frees both tiers now. The cache cannot be used again."""
        self.kv.close()
        self.recurrent.close()
        self.graphs = None

    @contextmanager
    def running(self, run: Run) -> Iterator[None]:
        if self.run is not None and self.run.whole is not None:
            raise InputError("This cache is in use by another call of generate. Give each call a cache, or a fork().")
        try:
            self.run = run
            yield
        finally:
            self.run = None
            self.recurrent.record(None)  # transformers never ends it, and the past would grow with every later step

    @property
    def _is_user_defined(self) -> bool:
        return True

    @_is_user_defined.setter
    def _is_user_defined(self, _: bool) -> None:
        """`generate` sets it before its first pass, so it also tells of a call that went round our wrapper.

        One does in `model.generate(ids, cache=attach(model))`, where Python finds the method before `attach` runs.
        """
        self.run = self.run or Run(None)

    def activate_past_recording(self, **options: int) -> None:
        self.recurrent.record(options)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """`generation.py` says why it is 0 as `generate` begins."""
        return 0 if self.run and not self.run.started else self.length

    def __bool__(self) -> bool:
        """Phi-3's `generate` swaps a cache that is true for a stock one when RoPE changes. We see to that ourselves."""
        return self.run is None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.fork()

    def __copy__(self) -> Self:
        return self.fork()

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("An attached cache cannot be pickled. Use save(path), and attach(model, snapshot=path).")

    def __repr__(self) -> str:
        return f"AttachedCache(route={self.route!r}, {self.kv.settings})"


class _Layer(CacheLayerMixin):
    is_croppable = True
    supports_early_init = False

    def __init__(self, cache: AttachedCache, index: int) -> None:
        super().__init__()
        self._cache, self._index = cache, index

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The `KVCache` exists already."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Tensor]:
        return attention.handle(self._index, key_states), value_states

    def get_seq_length(self) -> int:
        return self._cache.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._cache.length + query_length, 0

    def get_max_length(self) -> int:
        return -1
