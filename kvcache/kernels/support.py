"""The one table of what each native route reads. Dispatch, probes and plans all ask it."""

from kvcache.formats import FORMATS, canonical

CUDA_ONLY = frozenset(name for name in FORMATS if name.startswith(("q6_0", "turbo", "kvarn")))
NATIVE_FORMATS = {"cuda": frozenset(FORMATS), "cpu": frozenset(FORMATS) - CUDA_ONLY}


def unread(route: str, k: str, v: str) -> list[str]:
    """The formats of a pair for which a route has no kernel. The generic route reads them all."""
    readable = NATIVE_FORMATS.get(route, frozenset(FORMATS))
    return [name for name in dict.fromkeys((k, v)) if canonical(name) not in readable]
