"""All that `attach` changes on a model, and how `detach` takes it back."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from kvcache.errors import UnsupportedError
from kvcache.hf import attention, calls, latent, media, models, ranks
from kvcache.hf.cache import AttachedCache

_REPLACED = "_kvcache_replaced"


def attach(model: Any, **settings: Any) -> AttachedCache:
    """A fresh cache for `model`, to pass as `past_key_values`. `docs/settings.md` describes the settings.

    Calls that are not given the cache run as they did before.
    """
    cache = AttachedCache(model, ranks.own_settings(model, settings))
    if _REPLACED not in vars(model):
        changes = list(_changes(model))
        vars(model)[_REPLACED] = [(owner, name, vars(owner).get(name), value) for owner, name, value in changes]
        for owner, name, value in changes:
            vars(owner)[name] = value
    return cache


def detach(model: Any) -> None:
    """Restores `model` as it was. Its caches keep their memory until they are closed or dropped."""
    for owner, name, before, ours in vars(model).pop(_REPLACED, ()):
        if isinstance(ours, _Method):
            ours.active = False
        if vars(owner).get(name) is not ours:  # another library has wrapped it since, and keeps its wrapper
            continue
        if before is None:
            del vars(owner)[name]
        else:
            vars(owner)[name] = before


def _changes(model: Any) -> Iterator[tuple[Any, str, Any]]:
    """Each attribute to set, as (owner, name, value)."""
    for name, handler in (("forward", calls.forward), ("generate", calls.generate)):
        if hasattr(model, name):
            yield model, name, _Method(model, name, handler)
    for module in models.attention_modules(model):
        yield module, "config", attention.ConfigView(module.config)
        if latent.used_by(module):
            yield module, "expand_kv", functools.partial(attention.unless_handle, module.expand_kv)
    for module in models.early_readers(model):
        yield module, attention.READ_AGAIN, True


class _Method:
    """Stands in for a model's method, and sends the calls that bring an attached cache to `handler`.

    It is no closure, so that a deep copy of the model calls its own weights and not the original's.
    """

    def __init__(self, model: Any, name: str, handler: Callable[..., Any]) -> None:
        self._model, self._handler, self._original = model, handler, getattr(model, name)
        self._positional = list(inspect.signature(getattr(type(model), name)).parameters)[1:]
        self._keyword = models.cache_keyword(model)
        # `generate` reads the signature of `forward`. Its annotations stay behind, as they cannot be pickled.
        functools.update_wrapper(self, self._original, assigned=("__name__", "__doc__"), updated=())
        self.active = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.active:
            return self._original(*args, **kwargs)
        given = dict(zip(self._positional, args, strict=False)) | kwargs
        for keyword in models.CACHE_KEYWORDS:  # an attached cache may come as either
            if isinstance(given.get(keyword), AttachedCache):
                return self._with_cache(given.pop(keyword), given)
        if not attention.is_running():
            return self._original(*args, **kwargs)
        with attention.running(None):  # a hook has made this call in the middle of a pass
            return self._original(*args, **kwargs)

    def _with_cache(self, cache: AttachedCache, given: dict[str, Any]) -> Any:
        if not cache.serves(self._model):
            raise UnsupportedError("This cache belongs to another model. Get one for this model from kvcache.attach.")
        call = functools.partial(self._original, **{self._keyword: cache})
        with media.text_only(self._model, given) as text:
            return self._handler(self._model, cache, call, text)
