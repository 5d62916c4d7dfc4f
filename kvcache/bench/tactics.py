"""The cost model against the clock: steps under each tactic, with a layer's weights read before each call."""

import os
from collections.abc import Iterator
from functools import partial

import torch

from kvcache import probes
from kvcache.bench.results import LINK, Result
from kvcache.bench.rig import Rig, stepping
from kvcache.bench.timing import Contender, race
from kvcache.errors import UnsupportedError
from kvcache.placement.planner import kinds_for
from kvcache.tactics.records import RESIDENT, TACTICS, Probe

_LAYERS, _STEPS = 4, 3  # a round has several steps, so that a copy ahead can cross from one to the next
_HIDDEN = 0.1  # with more than this share spilled, the link is the limit


def probing(rig: Rig) -> Iterator[Result]:
    """All of a route's probes, once its kernels are compiled."""
    cache = rig.cache(1, 0)
    Rig(rig.case, torch.device("cpu")).cache(1, 0)
    subject, found = probes.Subject(cache.specs[0], cache.batch, cache.dtype, cache.device), list[Probe]()
    seconds = rig.wall_time([lambda: found.extend(probes.run(kind, subject) for kind in kinds_for(cache.route))])
    for probe in found:
        if probe.reason:
            raise UnsupportedError(f"The probe {probe.kind} is not modelled, as {probe.reason}.")
    yield Result(seconds, 1.0, "one second")


def step(rig: Rig) -> Iterator[Result]:
    """Times are for one layer, weights included. The prediction is of attention alone."""
    weights, tokens = rig.weights, rig.noise(1)
    make = partial(rig.cache, _LAYERS, rig.case.tokens - _STEPS, weight_bytes=weights.nbytes)
    with make(audit=os.devnull) as logged:  # with a log, it always probes
        predicted = logged.plan.choices[0].ms / 1e3
    forced = [name for name in TACTICS if name != RESIDENT]
    caches = {name: make(tactic=name) for name in ("auto", *forced)} | {RESIDENT: make(vram_cells=None)}
    rivals = {name: rig.with_weights(stepping(cache, tokens, _STEPS)) for name, cache in caches.items()}
    rivals["weights"] = Contender([rig.read_weights] * _LAYERS * _STEPS)
    times = race(rivals, rig.device_time)
    best, chosen = min(forced, key=times.__getitem__), caches["auto"].plan.choices[0].tactic
    share, cache = rig.case.spilled or 0, caches["auto"]
    read = (
        (int(share * rig.page_bytes(cache)), 0, LINK)
        if share > _HIDDEN
        else (weights.nbytes + rig.read_bytes(cache), 0, "")
    )
    yield Result(times["auto"], times[RESIDENT], "all resident", "", *read)
    yield Result(times["auto"], times[best], f"{best}, forced", f"chose {chosen}")
    yield Result(times["auto"] - times["weights"], predicted, "its prediction", "attention")
