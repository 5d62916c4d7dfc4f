"""All that is done to a whole cache beside a plain step, and how its cost grows."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import safetensors.torch
import torch

from kvcache.bench import peaks
from kvcache.bench.results import BYTES, Result
from kvcache.bench.rig import Rig, stepping
from kvcache.bench.timing import Contender, race, wait
from kvcache.cache import KVCache
from kvcache.formats.layout import PAGE
from kvcache.spec import DECODE_TOKENS

STEPS = 1000
GROWTH = 10
_WARM_UP = 3  # steps in which a graph is rehearsed and captured


def slowest(run: Callable[[], Sequence[float]]) -> Result:
    """`run` times the same steps each time. A step counts at its faster of two runs, which leaves out the system's
    own pauses and keeps those that the step causes."""
    times = list(map(min, zip(run(), run(), strict=True)))
    return Result(max(times), statistics.median(times), f"our median of {len(times):,}")


def slowest_step(rig: Rig) -> Iterator[Result]:
    """Attention alone through every layer, replayed from a graph on a GPU."""
    tokens = rig.noise(1)

    def run() -> list[float]:
        with rig.cache(rig.model.layers, rig.case.tokens) as cache:
            calls = stepping(cache, tokens).calls
            step = cache.graphed(lambda: [call() for call in calls][-1])
            return [rig.wall_time([step]) for _ in range(_WARM_UP + STEPS)][_WARM_UP:]

    yield slowest(run)


def _beams(batch: int) -> list[int]:
    """Each row takes the place of the next, and the first is also kept."""
    return [0, *range(batch - 1)]


def _operations(rig: Rig, cache: KVCache, folder: str) -> dict[str, Contender]:
    """Each leaves the cache at the length that it had."""
    length, path = cache.length, Path(folder, "ours.safetensors")

    def append(tokens: list[torch.Tensor]) -> None:
        for layer in range(len(cache.specs)):
            cache.append(layer, *tokens)

    def through(count: int) -> Contender:
        each = stepping(cache, rig.noise(count))
        return each._replace(calls=[lambda: [call() for call in each.calls]])

    def cut(count: int) -> Contender:
        return Contender([partial(cache.truncate, length - count)], partial(append, rig.noise(count, "kv")))

    return {
        "a step": through(1),
        "a short prefill": through(2 * DECODE_TOKENS),
        "sealing a page": Contender([partial(append, rig.noise(PAGE, "kv"))], partial(cache.truncate, length)),
        "truncate, deep": cut(min(4 * PAGE, length)),
        "truncate": cut(DECODE_TOKENS),
        "fork": Contender([lambda: cache.fork().close()]),
        "save": Contender([partial(cache.save, path)]),
        "load": Contender([lambda: KVCache.load(path, device=rig.device).close()]),
        "select": Contender([partial(cache.select, _beams(cache.batch))]),  # last, as the rows then share their pages
    }


def upkeep(rig: Rig) -> Iterator[Result]:
    """Against the same on 16-bit tensors, as transformers' cache holds them. A cut is free there."""
    rig.require(3 * rig.model.layers * rig.dense_bytes(rig.case.tokens))
    dense = {
        f"{side}{layer}": rig.noise(rig.case.tokens, side)[0] for side in "kv" for layer in range(rig.model.layers)
    }
    order = torch.tensor(_beams(rig.case.batch), device=rig.device)
    with TemporaryDirectory() as folder, rig.cache(rig.model.layers, rig.case.tokens - 1) as cache:
        ours, path = _operations(rig, cache, folder), Path(folder, "dense.safetensors")

        def load() -> object:  # on a CPU, load_file only maps the file
            return [x.to(rig.device, copy=True) for x in safetensors.torch.load_file(path).values()]

        theirs: dict[str, tuple[str, Callable[[], object]]] = {
            "fork": ("16-bit clone", lambda: [x.clone() for x in dense.values()]),
            "save": ("16-bit safetensors", partial(safetensors.torch.save_file, dense, path)),
            "load": ("16-bit safetensors", load),
            "select": ("16-bit index_select", lambda: [x.index_select(0, order) for x in dense.values()]),
        }
        step = ours.pop("a step")
        del ours["a short prefill"]
        for name, operation in ours.items():
            against, peer = (theirs[name][0], Contender([theirs[name][1]])) if name in theirs else ("our step", step)
            times = race({"ours": operation, "peer": peer}, rig.wall_time)
            yield Result(times["ours"], times["peer"], against, name)


class _Filled:
    """A cache, and what it took to fill it, save it and load it again."""

    def __init__(self, rig: Rig, folder: str) -> None:
        with peaks.added(rig.device) as peak:
            start = time.perf_counter()
            cache = rig.cache(rig.model.layers, rig.case.tokens - 1)
            wait(rig.device)
            self.seconds, self.held = time.perf_counter() - start, sum(cache.memory()[:2])
            self.operations = _operations(rig, cache, folder)
            rig.wall_time([*self.operations["save"].calls, *self.operations["load"].calls])
            self.peak = peak()


def ten_times(rig: Rig) -> Iterator[Result]:
    """The two sizes take turns at each operation. Filling, and the peak of memory, come once for each."""
    against, larger = f"{GROWTH} times the usual", Rig(replace(rig.case, tokens=GROWTH * rig.case.tokens), rig.device)
    rig.require(rig.model.layers * rig.dense_bytes(larger.case.tokens))
    rig.cache(1, 4 * PAGE).close()  # so that compiling is not counted
    with TemporaryDirectory() as one, TemporaryDirectory() as other:
        usual, large = _Filled(rig, one), _Filled(larger, other)
        yield Result(large.seconds, GROWTH * usual.seconds, against, "filling")
        yield Result(large.held, GROWTH * usual.held, against, "memory held", unit=BYTES)
        yield Result(large.peak, GROWTH * usual.peak, against, "peak memory", unit=BYTES)
        for name, operation in usual.operations.items():
            times = race({"usual": operation, "large": large.operations[name]}, rig.wall_time)
            yield Result(times["large"], GROWTH * times["usual"], against, name)
