"""Runs a probe at most once a process, fits its line, and never lets it end a run."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
import torch

from kvcache import declines, geometry, layered
from kvcache.errors import KVCacheError, summary
from kvcache.kernels import support
from kvcache.probes import measures
from kvcache.probes.synthetic import Subject
from kvcache.settings import Settings
from kvcache.sizes import whole
from kvcache.store.tiers import spare_bytes
from kvcache.tactics import Probe

_MEASURES = {
    measure.__name__: measure
    for measure in (
        measures.gpu_attention,
        measures.link_read,
        measures.link_copy,
        measures.cpu_attention,
        measures.round_trip,
    )
}
KINDS = tuple(_MEASURES)
_READERS = {"gpu_attention": "cuda", "link_read": "cuda", "cpu_attention": "cpu"}
_LEAST_FIXED = 0.1  # of the shortest time measured
_remembered: dict[tuple[str, str, torch.device], Probe] = {}


def cpu_attention_capable(k: str | Sequence[str], v: str | Sequence[str]) -> bool:
    """Whether the CPU has a kernel for all of these formats."""
    try:
        return not declines.unread_by("cpu", Settings(layered.parse(k), layered.parse(v)))
    except KVCacheError:
        return False


def run(kind: str, subject: Subject, allowance: int | None = None) -> Probe:
    """`allowance` bounds the bytes that it takes on the subject's device. By default that is the free memory."""
    key, layout = (kind, subject.name, subject.device), subject.spec.layout
    if key in _remembered:
        return _remembered[key]
    reader = _READERS.get(kind, "generic")
    if unread := support.unread(reader, layout.k.format.name, layout.v.format.name):
        return Probe(kind, subject.name, reason=f"the {reader} route has no kernel for {' or '.join(unread)}")
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            points = _MEASURES[kind](subject, spare_bytes(subject.device) if allowance is None else allowance)
    except Exception as error:  # not remembered: memory may be free next time
        return Probe(kind, subject.name, reason=summary(error))
    return _remembered.setdefault(key, _fit(kind, subject.name, points))


def _fit(kind: str, subject: str, points: measures.Points) -> Probe:
    """The line of least relative error. Where noise hides the slope, it has none."""
    nbytes, ms = np.array(points).T
    slope, fixed = np.polyfit(nbytes, ms, 1, w=1 / ms) if len(points) > 1 else (0, 0)
    if slope <= 0:
        slope, fixed = 0, ms.mean()
    elif fixed < (least := ms.min() * _LEAST_FIXED):  # a call with no pages must not cost 0.0
        slope, fixed = (ms[-1] - least) / nbytes[-1], least
    rate = 1e-6 / slope if slope else 0
    rounded = tuple((size, round(time, 6)) for size, time in points)
    return Probe(kind, subject, round(float(fixed), 6), float(f"{rate:.6g}"), points=rounded)


def attention_ms(
    *,
    device: torch.device | str,
    k: str | Sequence[str] = Settings.k,
    v: str | Sequence[str] = Settings.v,
    q_heads: int,
    kv_heads: int,
    head_dim: int,
    tokens: int,
    batch: int = 1,
    dtype: torch.dtype = torch.bfloat16,
) -> float:
    """One layer's decode step at this length, on the device's native route. 0.0 if that is not modelled.

    With a format for each layer, it is the mean over the layers.
    """
    try:
        settings = Settings.parse(k=k, v=v)
        layers = max((len(side) for side in (settings.k, settings.v) if not isinstance(side, str)), default=1)
        specs = geometry.Geometry(layers, q_heads, kv_heads, head_dim).specs(settings)
        shared = whole("batch", batch, 1), geometry.checked_dtype(dtype), geometry.checked_device(device)
        pages = specs[0].stored_pages(whole("tokens", tokens, 1))
    except KVCacheError:
        return 0.0
    kind = "cpu_attention" if shared[2].type == "cpu" else "gpu_attention"
    times = [run(kind, subject).ms(pages * subject.row_bytes) for subject in (Subject(spec, *shared) for spec in specs)]
    return fmean(times) if all(times) else 0.0
