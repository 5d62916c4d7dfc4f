"""The five measurements. Each gives (bytes, milliseconds) points, or raises."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from kvcache.clock import Calls, mean_ms
from kvcache.kernels import routes
from kvcache.kernels.route import Route, UnavailableError
from kvcache.probes.synthetic import TURNS, Subject, SyntheticLayer
from kvcache.store.tiers import ordinary

Points = list[tuple[int, float]]
CPU = torch.device("cpu")

# The most that one call reads, and the pool that calls rotate over. Both are sized to end well within a second.
_GPU_BYTES, _CPU_BYTES, _LINK_BYTES = (128 << 20, 256 << 20), (32 << 20, 96 << 20), (16 << 20, 32 << 20)
_MOST_PAGES = 1024  # a row
_ROUNDS = 3  # the fastest counts: a result is remembered, and a busy moment should not be
_SLOW_MS = 5.0  # once a call takes this long, no larger one is tried


def _gpu_route(subject: Subject) -> Route:
    kind = routes.native(subject.device)
    if kind is None or kind.name != "cuda":
        raise UnavailableError("there is no GPU")
    return kind([subject.spec], subject.batch, subject.dtype, subject.device)


def _points(sizes: Sequence[int], unit: int, calls_for: Callable[[int], Calls], device: torch.device) -> Points:
    points: Points = []
    for size in sorted(set(sizes)):
        calls = calls_for(size)
        calls[0]()  # to warm up
        points.append((size * unit, min(mean_ms(calls, device) for _ in range(_ROUNDS))))
        if len(points) > 1 and points[-1][1] > _SLOW_MS:
            break
    return points


def _attention(subject: Subject, route: Route, limits: tuple[int, int], allowance: int, pinned: bool = False) -> Points:
    room = allowance - subject.overhead(route)
    largest, pool = (max(min(nbytes // subject.row_bytes, _MOST_PAGES * TURNS), 2) for nbytes in limits)
    pool = min(
        pool, room // (8 * subject.batch * (1 + bool(subject.spec.refine)) + (0 if pinned else subject.row_bytes))
    )
    if pool < 2:
        raise MemoryError("the budget leaves no room for it")
    largest = min(largest, pool, _MOST_PAGES)
    layer = SyntheticLayer(subject, route, route.allocate_host if pinned else ordinary(subject.device), pool)
    return _points([max(largest // share, 1) for share in (32, 4, 1)], subject.row_bytes, layer.steps, subject.device)


def gpu_attention(subject: Subject, allowance: int) -> Points:
    return _attention(subject, _gpu_route(subject), _GPU_BYTES, allowance)


def link_read(subject: Subject, allowance: int) -> Points:
    """The same kernel, over pinned pages."""
    return _attention(subject, _gpu_route(subject), _LINK_BYTES, allowance, pinned=True)


def cpu_attention(subject: Subject, allowance: int) -> Points:
    from kvcache.kernels.cpu import CpuRoute

    if subject.device != CPU:  # a GPU's budget does not cover RAM
        subject, allowance = Subject(subject.spec, subject.batch, subject.dtype, CPU), 1 << 62
    return _attention(subject, CpuRoute([subject.spec], subject.batch, subject.dtype, CPU), _CPU_BYTES, allowance)


def link_copy(subject: Subject, allowance: int) -> Points:
    source = _gpu_route(subject).allocate_host(min(_LINK_BYTES[0], allowance)).zero_()
    target = ordinary(subject.device)(len(source))

    def copies(nbytes: int) -> Calls:
        return [partial(target[:nbytes].copy_, source[:nbytes], non_blocking=True)] * TURNS

    return _points([len(source) // 16, len(source)], 1, copies, subject.device)


def round_trip(subject: Subject, allowance: int) -> Points:
    """Queries to the CPU and results back, by the wall clock."""
    _gpu_route(subject)
    shape = subject.batch, subject.spec.q_heads, subject.spec.layout.k.dim
    q = torch.zeros(shape, dtype=subject.dtype, device=subject.device)
    return _points([0], 0, lambda _: [lambda: q.copy_(q.to(CPU, copy=True))] * TURNS, CPU)
