"""A quantized, tiered KV cache with an exact precision tail, for long-context decoding."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kvcache.errors import (
    CapacityError,
    InputError,
    KVCacheError,
    KVCacheWarning,
    SettingsError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from kvcache import formats, probes
    from kvcache.cache import KVCache
    from kvcache.dryrun import plan
    from kvcache.hf import attach, detach
    from kvcache.snapshot import Snapshot

__version__ = "0.1.0"
__all__ = [
    "CapacityError",
    "InputError",
    "KVCache",
    "KVCacheError",
    "KVCacheWarning",
    "SettingsError",
    "Snapshot",
    "UnsupportedError",
    "attach",
    "detach",
    "formats",
    "plan",
    "probes",
]

# Importing torch takes seconds, and transformers is optional, so these load on first use.
_HOMES = {"KVCache": "cache", "Snapshot": "snapshot", "attach": "hf", "detach": "hf", "plan": "dryrun"}
_SUBPACKAGES = ("formats", "probes")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"kvcache.{_HOMES[name]}"), name)
    if name in _SUBPACKAGES:
        return import_module(f"kvcache.{name}")
    raise AttributeError(f"module 'kvcache' has no attribute {name!r}")
