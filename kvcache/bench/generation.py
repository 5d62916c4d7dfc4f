"""Greedy tokens through `model.generate`, with random weights. Each rival has the device to itself in turn."""

import gc
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from kvcache.bench import upkeep
from kvcache.bench.results import LINK, Result
from kvcache.bench.rig import Rig
from kvcache.bench.timing import Contender, race
from kvcache.formats.layout import PAGE
from kvcache.hf import rivals, stand_ins

STEPS = PAGE  # so that ours seals once
PEER_STEPS = 16  # theirs are all alike


def _set_up(rig: Rig) -> tuple[Any, stand_ins.Prompt]:
    dense = rig.model.layers * rig.dense_bytes(rig.case.tokens)
    rig.require(rig.model.weight_bytes + dense * (not rig.case.spilled))
    if rig.case.spilled:  # torch pins the offloaded cache in powers of two, and holds old and new copies
        rig.require(3 * dense, torch.device("cpu"))
    return stand_ins.model(rig.model, rig.dtype, rig.device), stand_ins.Prompt.of(rig.mask, rig.model, rig.device)


def generate(rig: Rig) -> Iterator[Result]:
    """The mean time of a token, prefill aside."""
    (model, prompt), case, layers = _set_up(rig), rig.case, rig.model.layers
    with stand_ins.attached(model, prompt, case.keywords) as cache:
        rig.check(cache.kv)
        ours = rivals.mean_step(partial(rivals.generate, model, prompt, cache), STEPS)
        pages, nbytes = layers * rig.page_bytes(cache.kv), rig.model.weight_bytes + layers * rig.read_bytes(cache.kv)
    del cache
    dense = layers * rig.dense_bytes(case.tokens)
    read = (pages, dense, LINK) if case.spilled else (nbytes, rig.model.weight_bytes + dense, "")
    for name in case.peers:
        gc.collect()
        torch.cuda.empty_cache()
        against, loop = rivals.PEERS[name]
        yield Result(ours, rivals.mean_step(partial(loop, model, prompt), PEER_STEPS), against, "", *read)


def slowest_token(rig: Rig) -> Iterator[Result]:
    model, prompt = _set_up(rig)

    def run() -> list[float]:
        with stand_ins.attached(model, prompt, rig.case.keywords) as cache:
            rig.check(cache.kv)
            timer = rivals.Timer(upkeep.STEPS, every=1)
            rivals.generate(model, prompt, cache, timer)
        return [stop - start for start, stop in pairwise(timer.times)]

    yield upkeep.slowest(run)


def prompt(rig: Rig) -> Iterator[Result]:
    """The time to the first token, with the prompt really computed."""
    model, text = _set_up(rig)
    with stand_ins.attached(model, None, rig.case.keywords) as cache:
        rig.check(cache.kv)
        first = partial(stand_ins.generate, model, text, max_new_tokens=1)
        both = {"ours": Contender([partial(first, cache)], cache.reset), "stock": Contender([partial(first, None)])}
        times = race(both, rig.wall_time)
    yield Result(times["ours"], times["stock"], "DynamicCache")
