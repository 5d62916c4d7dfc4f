"""One layer's attention. Ours goes through `KVCache.attend`, with the append, the tail and the merge."""

from collections.abc import Iterator
from functools import partial

from torch.nn.functional import scaled_dot_product_attention

from kvcache.bench import ceilings, peers
from kvcache.bench.results import LINK, Result
from kvcache.bench.rig import Rig, stepping
from kvcache.bench.timing import Contender, race
from kvcache.kernels.call import Scoring
from kvcache.kernels.dense import fused_kernel


def decode(rig: Rig) -> Iterator[Result]:
    """Beside ragged rows, the peer gets rows of their mean length, and so reads no padding."""
    case, step = rig.case, rig.noise(rig.case.new)
    mean = sum(case.lengths) // case.batch
    dense = [rig.noise(mean, "kv") for _ in range(rig.dense_layers)]
    cache, theirs = (
        rig.cache(rig.layers, case.tokens - case.new),
        peers.contenders(step[0], dense, rig.layers, rig.device_time),
    )
    times = race({"ours": stepping(cache, step), **theirs}, rig.device_time)
    yield Result(times["ours"], *peers.fastest(times, theirs), "", rig.read_bytes(cache), rig.dense_bytes(mean))


def verify(rig: Rig) -> Iterator[Result]:
    cache = rig.cache(rig.layers, rig.case.tokens - rig.case.new)
    steps = {"drafts": stepping(cache, rig.noise(rig.case.new)), "one": stepping(cache, rig.noise(1))}
    times = race(steps, rig.device_time)
    yield Result(times["drafts"], times["one"], "our one token", nbytes=rig.read_bytes(cache))


def batch_invariant(rig: Rig) -> Iterator[Result]:
    step, make = rig.noise(1), partial(rig.cache, rig.layers, rig.case.tokens - 1)
    cache = make(batch_invariant=True)
    times = race({"on": stepping(cache, step), "off": stepping(make(), step)}, rig.device_time)
    yield Result(times["on"], times["off"], "our default", nbytes=rig.read_bytes(cache))


def host_read(rig: Rig) -> Iterator[Result]:
    cache = rig.cache(2, rig.case.tokens - 1)
    nbytes = rig.page_bytes(cache)
    copy = ceilings.pinned_copy(rig.device, nbytes)
    times = race({"ours": stepping(cache, rig.noise(1)), "copy": Contender([copy] * 2)}, rig.device_time)
    yield Result(times["ours"], times["copy"], "a pinned copy", "", nbytes, nbytes, LINK)


def python_time(rig: Rig) -> Iterator[Result]:
    step, (k, v) = rig.noise(1), rig.noise(rig.case.tokens, "kv")
    theirs = Contender([partial(scaled_dot_product_attention, step[0], k, v, enable_gqa=True)] * rig.model.layers)
    times = race(
        {"ours": stepping(rig.cache(rig.model.layers, rig.case.tokens - 1), step), "torch": theirs}, rig.host_time
    )
    yield Result(times["ours"], times["torch"], "a call of torch's attention")


def prefill(rig: Rig) -> Iterator[Result]:
    q, k, v = prompt = rig.noise(rig.case.tokens)
    scoring, cache = Scoring(rig.model.head_dim**-0.5, 0, None), rig.cache(1, 0)
    halves = [partial(cache.attend, 0, *half) for half in zip(*(x.chunk(2, 2) for x in prompt), strict=True)]
    ours = {"with encoding": stepping(cache, prompt)}
    ours["in two calls"] = Contender([lambda: [half() for half in halves]], cache.reset)
    if kernel := fused_kernel(q, k, v, True, scoring):
        ours["attention alone"] = Contender([partial(kernel, q, k, v, True, scoring.scale)])
    theirs = peers.contenders(q, [[k, v]], 1, rig.wall_time, causal=True)
    times = race(ours | theirs, rig.wall_time)
    for name in ours:
        yield Result(times[name], *peers.fastest(times, theirs), name)


def prefill_onto(rig: Rig) -> Iterator[Result]:
    """The peer has no mask, and half of the new keys: as many scores as causal attention has."""
    case, step = rig.case, rig.noise(rig.case.new)
    theirs = peers.contenders(step[0], [rig.noise(case.tokens + case.new // 2, "kv")], 1, rig.wall_time)
    times = race({"ours": stepping(rig.cache(1, case.tokens), step), **theirs}, rig.wall_time)
    yield Result(times["ours"], *peers.fastest(times, theirs))
