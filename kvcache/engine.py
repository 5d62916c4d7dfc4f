"""Builds a cache's parts in order: decide, plan, allocate."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch

from kvcache import declines
from kvcache.audit import opening
from kvcache.audit.recorder import Recorder
from kvcache.audit.writer import Log
from kvcache.blueprint import Blueprint, Memory
from kvcache.errors import CapacityError, announce
from kvcache.kernels import routes
from kvcache.kernels.route import Route, UnavailableError
from kvcache.layer import Layer
from kvcache.placement.planner import Planner
from kvcache.settings import Settings, switched_on
from kvcache.sizes import ceil_div, describe
from kvcache.spec import LayerSpec
from kvcache.store import rows
from kvcache.store.body import Body
from kvcache.store.layer import LayerStore
from kvcache.store.table import upload
from kvcache.store.tiers import Tier, ordinary, spare_bytes
from kvcache.tactics import Plan, shares
from kvcache.tactics.records import RESIDENT

SpecsFor = Callable[[Settings], Sequence[LayerSpec]]
_CPU = torch.device("cpu")


def decide(
    asked: Settings, specs_for: SpecsFor, batch: int, dtype: torch.dtype, device: torch.device, log: Log | None
) -> tuple[Settings, Route]:
    """The settings in effect and the route. What is declined is announced once, and logged."""
    kind, made = routes.native(device), list[Route]()

    def trouble() -> tuple[str, str] | None:
        if kind is None:
            return f"there is no native kernel for {device.type}", "Use a CUDA device or the CPU"
        try:
            made.append(kind(specs_for(asked), batch, dtype, device))
        except UnavailableError as error:
            return error.reason, error.remedy
        return None

    verdict = judged(asked, kind.name if kind else Route.name, trouble, log)
    return verdict.settings, Route(specs_for(verdict.settings), batch, dtype, device) if verdict.decline else made[0]


def judged(
    asked: Settings, route: str, trouble: Callable[[], tuple[str, str] | None], log: Log | None
) -> declines.Verdict:
    try:
        verdict = declines.judge(asked, route, trouble)
    except declines.RefusedError as refusal:
        if log:
            log.write("decline", **refusal.decline._asdict())
        raise
    if decline := verdict.decline:
        if log:
            log.write("decline", **decline._asdict())
        if not asked.allow_generic:
            announce(str(decline))
    return verdict


class Engine:
    """The layers of one device. It is made within the budget of any that it is `replacing`."""

    def __init__(
        self,
        asked: Settings,
        specs_for: SpecsFor,
        batch: int,
        dtype: torch.dtype,
        device: torch.device,
        weight_bytes: int,
        replacing: "Engine | None" = None,
    ) -> None:
        specs_for(asked)  # a bad geometry fails before the log is touched
        op_timing = switched_on("KVCACHE_OP_TIMING")
        log = Log(asked.audit) if asked.audit is not None or op_timing else None
        if log:
            opening.log_start(log, "cache", opening.hardware(device), asked)
        settings, self.route = decide(asked, specs_for, batch, dtype, device, log)
        self.blueprint = blueprint = Blueprint(
            tuple(self.route.specs),
            settings,
            batch,
            dtype,
            device,
            self.route.name,
            self.route.held_bytes,
            weight_bytes,
        )
        if log:
            opening.log_settings(log, blueprint)
        self.log = log
        try:
            self._allocate(replacing)
        except CapacityError as error:
            if log:
                log.shortage(error)
            raise
        self.memory = partial(_memory, blueprint, self.layers, self.planner.plan.lane_bytes)
        self.recorder = Recorder(log, self.layers, self.planner, self.memory, op_timing) if log else None
        self.close = weakref.finalize(self, self.recorder.close if self.recorder else lambda: None)
        self._last = max(reversed(self.layers), key=lambda layer: layer.spec.window).store.body
        self._reviewed = 0

    def _allocate(self, replacing: "Engine | None") -> None:
        blueprint = self.blueprint
        _check_reservation(blueprint)
        allowance = blueprint.settings.vram and (
            replacing.blueprint.transient_bytes if replacing else blueprint.settings.vram
        )
        self.planner = Planner(blueprint, self.log, allowance)
        if replacing:
            replacing._make_room(blueprint, self.planner.plan)
        try:
            bodies = weakref.WeakSet[Body]()  # their tiers hold it, and a cycle would keep their memory
            self.layers = [self._layer(index, self.planner.plan, bodies) for index in range(len(blueprint.specs))]
            bodies.update(layer.store.body for layer in self.layers)
            self.planner.start(self.layers, self.route)
        except MemoryError as error:
            reason = f"There is no memory for the exact tail: {error}"
            raise CapacityError(reason, "Free some, or lower `tail` or the batch size") from None

    def reserve(self) -> None:
        """Allocates for `max_tokens`."""
        tokens = self.blueprint.settings.max_tokens or 0
        try:
            for layer in self.layers:
                layer.store.reserve(tokens)
        except CapacityError as error:
            raise CapacityError(f"max_tokens={tokens} does not fit. {error.reason}", error.remedy) from None
        if self.recorder:
            self.recorder.log_state()
        self.review()

    def reordering(self, order: Sequence[int]) -> Callable[[], None]:
        """Allocates what it takes to reorder the rows. The function that it returns cannot fail."""
        largest = max(field.nbytes for layer in self.layers for field in layer.store.ring.fields)
        on_device = torch.empty(len(order), dtype=torch.int64, device=self.blueprint.device)
        upload(on_device, order)
        scratch = on_device.new_empty(min(largest, self.blueprint.transient_bytes // 2) // 8).view(torch.uint8)

        def move() -> None:
            for layer in self.layers:
                rows.reorder(layer.store, order, on_device, scratch)

        return move

    def copy_rows(self, source: "Engine", order: Sequence[int]) -> None:
        for new, old in zip(self.layers, source.layers, strict=True):
            rows.copy(old.store, order, new.store)

    def _make_room(self, new: Blueprint, plan: Plan) -> None:
        """Spills until the pages fit the new shares, with both engines' exact tails beside them for a moment."""
        mine, shares_now = self.blueprint, [choice.vram_bytes for choice in plan.by_layer]
        tables = [new.table_bytes(layer.store.body.table.capacity) for layer in self.layers]
        limits = [
            None if share is None else share + new.first_table_bytes - table
            for share, table in zip(shares_now, tables, strict=True)
        ]
        held = mine.fixed_bytes + shares.LANES * self.planner.plan.lane_bytes
        held += sum(layer.store.body.table.nbytes for layer in self.layers)
        excess, room = max(held - new.transient_bytes, 0), sum(filter(None, limits))
        for layer, limit in zip(self.layers, limits, strict=True):
            bounds = [] if new.most_resident is None else [new.most_resident * layer.spec.slot_bytes]
            bounds += [] if limit is None else [limit - (ceil_div(excess * limit, room) if room > 0 else excess)]
            if bounds and not layer.store.body.shrink(min(bounds)):
                raise CapacityError(
                    f"vram={describe(mine.settings.vram or 0)} cannot hold the exact tails of {mine.batch} and of "
                    f"{new.batch} rows at once, as a change of batch size needs",
                    "Raise `vram`, or make the cache with the batch size that it will have",
                )

    def review(self) -> None:
        """After the last call of a step, if pages have changed: logs spills, and plans again when it is time."""
        if self._last.version != self._reviewed:
            self.refresh()

    def refresh(self) -> None:
        if self.recorder:
            self.recorder.review()
        self.planner.review()
        self._reviewed = self._last.version

    def _layer(self, index: int, plan: Plan, bodies: Iterable[Body]) -> Layer:
        blueprint, settings = self.blueprint, self.blueprint.settings
        spec, share = blueprint.specs[index], plan.by_layer[index].vram_bytes
        # Layers grow in turn, so under "auto" each leaves free memory for those that have yet to.
        fair = spec.slot_bytes / sum(other.slot_bytes for other in blueprint.specs[index:])
        near = Tier(
            blueprint.device,
            ordinary(blueprint.device),
            limit=None if share is None else share + blueprint.first_table_bytes,
            most_slots=blueprint.most_resident,
            keep_free=blueprint.transient_bytes,
            share_of_free=fair,
        )
        twins = Tier(
            _CPU,
            self.route.allocate_host,
            blueprint.host_shares[index],
            unspent=None if settings.host is None else partial(_unspent, settings.host, bodies),
            # Such a layer's share is one window, but forks and `retain` keep pages that have left it.
            overdraws=any(other.window > spec.window for other in blueprint.specs),
        )
        far = replace(twins, granule=blueprint.host_granule(spec, plan))
        if settings.tactic == RESIDENT:
            far = Tier(_CPU, far.allocate, limit=0, spent=f"tactic={RESIDENT!r} allows no pages")
        workspace = blueprint.workspaces[index]
        store = LayerStore(spec, blueprint.batch, blueprint.dtype, workspace.tile, near, far, twins, self.route.codec)
        return Layer(store, self.route, workspace)


def _unspent(host: int, bodies: Iterable[Body]) -> int:
    return host - sum(body.host_bytes for body in bodies)


def _memory(blueprint: Blueprint, layers: Sequence[Layer], lane_bytes: int) -> Memory:
    vram = blueprint.fixed_bytes + shares.LANES * lane_bytes + sum(layer.store.body.vram.held for layer in layers)
    dense = sum(blueprint.dense_bytes(layer.spec, layer.store.seen) for layer in layers)
    return Memory(vram, sum(layer.store.body.host_bytes for layer in layers), dense)


def _check_reservation(blueprint: Blueprint) -> None:
    """Refuses a `max_tokens` that free memory cannot hold. Allocating would not show it: RAM is promised lazily."""
    tokens = blueprint.settings.max_tokens or 0
    slots = [(spec, blueprint.batch * spec.held_pages(tokens)) for spec in blueprint.specs]
    twins = sum(count * spec.twin_bytes(blueprint.dtype.itemsize) for spec, count in slots)
    needed = twins + sum(count * spec.slot_bytes for spec, count in slots)
    if twins and twins > (free := spare_bytes(_CPU)):
        raise CapacityError(
            f"max_tokens={tokens} takes {describe(twins)} of exact rows, but {describe(max(free, 0))} of RAM is free",
            "Lower it, or leave out `refine`",
        )
    if needed and needed > (free := sum(spare_bytes(tier) for tier in {blueprint.device, _CPU})):
        raise CapacityError(
            f"max_tokens={tokens} takes {describe(needed)} of pages, but {describe(max(free, 0))} of memory is free",
            "Lower it, or choose narrower formats",
        )
