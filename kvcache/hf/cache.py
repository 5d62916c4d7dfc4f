"""The transformers `Cache` that `attach` returns."""

import weakref
from functools import partial
from typing import Any, NoReturn

import numpy as np
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache

from kvcache.blueprint import Memory
from kvcache.cache import KVCache
from kvcache.errors import InputError, UnsupportedError
from kvcache.hf import attention, models, transcript
from kvcache.settings import Settings
from kvcache.tactics import Plan


class AttachedCache(Cache):
    """A `KVCache` as transformers sees it. `kv` is that cache; a first call with another batch size replaces it."""

    def __init__(self, model: Any, settings: dict[str, Any]) -> None:
        Settings.parse(**settings)  # or a stray `batch` or `dtype` would pass for geometry
        geometry = models.geometry_of(model)
        self._make = partial(KVCache, **geometry, **settings)
        self.kv = self._make(batch=1)
        self.model = weakref.ref(model)
        self.sliding_window = min(filter(None, geometry["sliding_window"]), default=None)
        self._transcript = transcript.empty(1)
        # A cycle would keep the cache's memory until the garbage collector's next pass.
        stock, indices = DynamicCache(config=model.config).layers, models.cache_layers(model)
        pairs = zip(stock, indices, strict=False)  # some releases leave out the last layers, if they share keys
        super().__init__(layers=[own if at is None else _Layer(weakref.proxy(self), at) for own, at in pairs])
        self.epoch = 0  # rises whenever `kv`, or a recurrent layer's tensor, is replaced

    def advanced(self, tokens: int) -> None:
        """Follows a step that was replayed. The stock recurrent layers keep no count on the host, so all is done."""

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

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
        """The tokens seen. It follows `kv.length`, so a cut or a rollback has nothing more to undo."""
        return self._transcript[:, : self.kv.length]

    @transcript.setter
    def transcript(self, tokens: np.ndarray) -> None:
        self._transcript = tokens

    def memory(self) -> Memory:
        return self.kv.memory()

    def reset(self) -> None:
        """Keeps no tokens. The next call may have any batch size."""
        self.kv.reset()

    def crop(self, tokens_to_remove: int) -> None:
        """`crop(-n)` drops the newest `n` tokens, and `crop(0)` none."""
        if (count := int(tokens_to_remove)) > 0:
            raise InputError(
                f"crop takes minus the number of tokens to drop, not {count}. "
                f"To keep the first {count}, call cache.kv.truncate({count})."
            )
        self.kv.truncate(max(self.length + count, 0))

    def close(self) -> None:
        """Frees both tiers now. The cache cannot be used again."""
        self.kv.close()

    def fit(self, batch: int) -> None:
        """Gives an empty cache this many rows."""
        if batch != self.kv.batch and not self.length:
            self.kv.close()  # first, as the budget has no room for two
            try:
                self.kv = self._make(batch=batch)
            except BaseException:
                self.kv = self._make(batch=1)
                raise
            finally:
                self.epoch += 1
                self._transcript = transcript.empty(self.kv.batch)
        transcript.check_batch(self._transcript, batch)

    def reorder_cache(self, beam_idx: Tensor) -> NoReturn:
        refuse_rows("Beam search")

    def batch_repeat_interleave(self, repeats: int) -> NoReturn:
        refuse_rows("batch_repeat_interleave")

    def batch_select_indices(self, indices: Tensor) -> NoReturn:
        refuse_rows("batch_select_indices")

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            "An attached cache cannot be copied or pickled. To reuse a prefix, crop back to it; "
            "for a second cache, call kvcache.attach again."
        )

    def __repr__(self) -> str:
        return f"AttachedCache(route={self.route!r}, {self.kv.settings})"


def refuse_rows(what: str) -> NoReturn:
    raise UnsupportedError(
        f"{what} is not supported, as kvcache cannot reorder or repeat its rows. "
        "Use greedy decoding or sampling (num_beams=1) with the whole batch from the start, or transformers' own cache."
    )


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
