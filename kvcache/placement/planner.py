"""Keeps a cache's plan up to date, and its layers running it."""

from collections.abc import Sequence

from kvcache import probes
from kvcache.audit.writer import Log
from kvcache.blueprint import Blueprint, Observed
from kvcache.kernels.route import Route
from kvcache.layer import Layer
from kvcache.placement import staged
from kvcache.placement.split import SplitDecoder
from kvcache.tactics import Plan, Probe, Situation, select
from kvcache.tactics.records import CPU_TAIL, STAGED

# It plans again when the pages have grown by this factor, or halved. Only a spilled cache has a choice to make.
_GROWTH = {False: 2.0, True: 1.25}
_DECIDING = ("gpu_attention", "link_read", "link_copy")


def gather(blueprint: Blueprint, kinds: Sequence[str], allowance: int | None) -> list[Probe]:
    """These probes for each kind of layer."""
    subjects = (probes.Subject(spec, blueprint.batch, blueprint.dtype, blueprint.device) for spec in blueprint.specs)
    distinct = {subject.name: subject for subject in subjects}.values()
    return [probes.run(kind, subject, allowance) for subject in distinct for kind in kinds]


def kinds_for(route: str) -> tuple[str, ...]:
    """The probes that cost every tactic of a route."""
    return probes.KINDS if route == "cuda" else ("cpu_attention",) if route == "cpu" else ()


class Planner:
    """It is made before the layers, since they are built to its first plan."""

    def __init__(self, blueprint: Blueprint, log: Log | None, allowance: int | None) -> None:
        self._blueprint, self._log = blueprint, log
        self._layers: Sequence[Layer] = ()
        self._lanes: list[staged.Lane] = []
        self._passengers: list[staged.Passenger] = []
        self.arrangement = 0  # counts changes to the work of a step, which a graph must be captured again for
        self._probes: list[Probe] = []
        self._pages, self._spilled = 0, False
        self.plan = self._plan("start", allowance)
        blueprint.check_lanes(self.plan)

    def start(self, layers: Sequence[Layer], route: Route) -> None:
        self._layers, self._lanes = layers, staged.make_lanes(self.plan.lane_bytes, self._blueprint.device)
        if self._blueprint.settings.tactic == CPU_TAIL:
            for layer in layers:
                layer.decode = SplitDecoder(layer.store, route)
        elif STAGED in self.plan.tactics:
            self._restage()

    def situation(self) -> Situation:
        """As the cache is now."""
        observed = []
        for layer in self._layers:
            body = layer.store.body
            if body.host_pages:
                observed.append(Observed(body.pages, body.pages - body.host_pages))
            else:
                observed.append(Observed(body.pages - layer.store.pages_ahead, None))
        tokens = max((layer.store.seen for layer in self._layers), default=0)
        return self._blueprint.situation(tokens, self._probes, observed)

    def review(self) -> None:
        """After pages have changed."""
        self._replan()
        self.arrangement += sum(passenger.follow() for passenger in self._passengers)

    def clear_lanes(self) -> None:
        """Before a graph uses them."""
        for lane in self._lanes:
            lane.clear()

    def _replan(self) -> None:
        """Plans again if the cache has spilled for the first time, or changed much in size."""
        bodies = [layer.store.body for layer in self._layers]
        pages, spilled = sum(body.pages for body in bodies), any(body.host_pages for body in bodies)
        if spilled and not self._spilled:
            trigger = "first spill"
        elif pages > self._pages and pages >= _GROWTH[self._spilled] * self._pages:
            trigger = "growth"
        elif 2 * pages < self._pages:
            trigger = "cut"
        else:
            return
        # Between calls, the workspace is free for probes.
        allowance = None if self._blueprint.settings.vram is None else self._blueprint.transient_bytes
        before, self.plan = self.plan, self._plan(trigger, allowance, spilled)
        self._pages, self._spilled = pages, spilled
        if [name == STAGED for name in before.tactics] != [name == STAGED for name in self.plan.tactics]:
            self._restage()

    def _plan(self, trigger: str, allowance: int | None, spilled: bool = False) -> Plan:
        blueprint = self._blueprint
        blueprint.check_budget()
        if self._log is not None:
            self._probes = gather(blueprint, kinds_for(blueprint.route), allowance)
        elif spilled and self._lanes and blueprint.settings.tactic == "auto":
            self._probes = gather(blueprint, _DECIDING, allowance)
        situation = self.situation()
        plan = select(situation)
        if self._log is not None:
            self._log.plan(trigger, situation, plan)
        return plan

    def _restage(self) -> None:
        chosen = []
        for layer, tactic in zip(self._layers, self.plan.tactics, strict=True):
            layer.store.body.mirror, layer.decode = {}, layer.native
            layer.store.body.publish()
            if tactic == STAGED and layer.native:
                chosen.append((layer, layer.native))
        self._passengers = staged.board([layer.store.body for layer, _ in chosen], self._lanes)
        for index, (layer, decode) in enumerate(chosen):
            layer.decode = staged.around(decode, self._passengers, index)
        self.arrangement += 1
