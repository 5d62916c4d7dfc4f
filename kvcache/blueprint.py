"""A cache on paper: what it will hold and need. The real cache and the dry run both work from this."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from kvcache.errors import CapacityError
from kvcache.formats.layout import PAGE
from kvcache.kernels.refine import ledger_longs
from kvcache.settings import Settings
from kvcache.sizes import ceil_div, describe, power_of_two
from kvcache.spec import ENDLESS, LayerSpec
from kvcache.store.ring import ring_bytes
from kvcache.store.table import FIRST_CAPACITY, table_bytes
from kvcache.store.tiers import pool_slots
from kvcache.tactics import Choice, Group, Plan, Probe, Situation, shares
from kvcache.tactics.records import CPU_TAIL, STAGED
from kvcache.workspace import Workspace

_STAGED_SLAB = 1 << 20  # each slab takes a copy of its own, which should outlast its launch
_STAGED_SLOTS = 8


class Memory(NamedTuple):
    """In bytes."""

    vram: int  # all that the cache holds on its device
    host: int
    dense: int  # what a plain 16-bit cache of the same tokens would take


class Pools(NamedTuple):
    """One layer's, in bytes."""

    vram: int  # with its table
    spilled: int
    twins: int  # the exact rows of `refine`, on the host too


class Observed(NamedTuple):
    """A running layer's pages."""

    pages: int
    most_resident: int | None  # if it has spilled, those in VRAM


@dataclass(frozen=True)
class Blueprint:
    specs: tuple[LayerSpec, ...]
    settings: Settings  # those in effect
    batch: int
    dtype: torch.dtype
    device: torch.device
    route: str
    route_bytes: int  # what the route holds on the device
    weight_bytes: int  # what the model reads between one layer's attention and the next's

    @cached_property
    def workspaces(self) -> list[Workspace]:
        return [Workspace.of(spec, self.device) for spec in self.specs]

    @cached_property
    def transient_bytes(self) -> int:
        """What a call, or a probe between calls, may allocate."""
        return max(workspace.nbytes for workspace in self.workspaces)

    @cached_property
    def first_table_bytes(self) -> int:
        return self.table_bytes(FIRST_CAPACITY)

    def table_bytes(self, capacity: int) -> int:
        return table_bytes(capacity, self.batch, bool(self.settings.refine))

    @cached_property
    def fixed_bytes(self) -> int:
        """Held whatever the length: the route's scratch memory, and each layer's ring, lengths and ledger."""
        counters = 8 * self.batch * (2 if self.settings.tactic == CPU_TAIL else 1)  # that tactic adds borders
        rings = sum(ring_bytes(spec, self.batch, self.dtype) + counters for spec in self.specs)
        return self.route_bytes + rings + sum(8 * ledger_longs(spec, self.batch) for spec in self.specs)

    @cached_property
    def least_vram(self) -> int:
        """The budget at which every page is on the host."""
        return self.fixed_bytes + len(self.specs) * self.first_table_bytes + self.transient_bytes

    def check_budget(self) -> None:
        budget, least, workspace = self.settings.vram, self.least_vram, self.transient_bytes + self.route_bytes
        if budget is not None and budget < least:
            raise CapacityError(
                f"vram={describe(budget)} is too small: this cache needs {describe(least)} ({least} bytes) before its "
                f"first page, of which {describe(least - workspace)} holds the exact tail and {describe(workspace)} is "
                "workspace",
                "Raise `vram`, or lower `tail`, `rollback` or the batch size",
            )

    @cached_property
    def most_resident(self) -> int | None:
        """The pages that `vram_cells` allows a layer."""
        return None if self.settings.vram_cells is None else self.settings.vram_cells // PAGE * self.batch

    @cached_property
    def host_shares(self) -> list[int | None]:
        groups = tuple(
            replace(group, slot_bytes=group.slot_bytes + self.specs[group.layers[0]].twin_bytes(self.dtype.itemsize))
            for group in self.situation(0).groups
        )
        divided = zip(groups, shares.divide(self.settings.host, groups), strict=True)
        by_layer = {layer: share for group, share in divided for layer in group.layers}
        return [by_layer[layer] for layer in range(len(self.specs))]

    def situation(self, tokens: int, probes: Sequence[Probe] = (), observed: Sequence[Observed] = ()) -> Situation:
        """The selector's input: for a running cache as `observed`, or else for rows of `tokens`."""
        self.check_budget()
        observed = observed or [Observed(spec.stored_pages(tokens) * self.batch, None) for spec in self.specs]
        alike = defaultdict(list)
        for layer, key in enumerate(zip(self.specs, observed, strict=True)):
            alike[key].append(layer)
        groups = tuple(self._group(spec, seen, layers) for (spec, seen), layers in alike.items())
        page_vram = None if self.settings.vram is None else self.settings.vram - self.least_vram
        return Situation(self.route, tokens, self.settings.tactic, page_vram, self.weight_bytes, groups, tuple(probes))

    def _group(self, spec: LayerSpec, seen: Observed, layers: list[int]) -> Group:
        most = None if spec.window == ENDLESS else spec.window_pages * self.batch
        resident = self.most_resident if seen.most_resident is None else seen.most_resident
        subject = spec.subject(self.batch, self.dtype)
        fetched = round(spec.refine * spec.twin_bytes(self.dtype.itemsize))
        return Group(tuple(layers), subject, spec.slot_bytes, seen.pages, most, resident, fetched)

    @staticmethod
    def host_granule(spec: LayerSpec, plan: Plan) -> int:
        """The host tier grows by multiples of this many slots."""
        return min(ceil_div(_STAGED_SLAB, spec.slot_bytes), _STAGED_SLOTS) if plan.lane_bytes else 1

    def dense_bytes(self, spec: LayerSpec, tokens: int) -> int:
        return 2 * self.batch * min(tokens, spec.window) * spec.kv_heads * (spec.layout.k.dim + spec.layout.v.dim)

    def check_lanes(self, plan: Plan) -> None:
        if self.settings.tactic == STAGED and not plan.lane_bytes:
            least = self.least_vram + shares.LANES * max(spec.slot_bytes for spec in self.specs)
            raise CapacityError(
                f"The budget has no room for the buffers of {STAGED}", f"Raise `vram` to {describe(least)}"
            )

    def memory(self, situation: Situation, plan: Plan) -> tuple[Memory, int]:
        """What `KVCache.memory()` gives once the rows have the situation's length, or would need to.

        With it comes the part of `host` that has spilled. The rest is the exact rows of `refine`.
        """
        held = [
            self.layer_bytes(layer, situation.tokens, group, choice, plan)
            for group, choice in zip(situation.groups, plan.choices, strict=True)
            for layer in group.layers
        ]
        vram, spilled, twins = map(sum, zip(*held, strict=True))
        dense = sum(self.dense_bytes(spec, situation.tokens) for spec in self.specs)
        return Memory(self.fixed_bytes + shares.LANES * plan.lane_bytes + vram, spilled + twins, dense), spilled

    def layer_bytes(self, layer: int, tokens: int, group: Group, choice: Choice, plan: Plan) -> Pools:
        """Those on the host pass the layer's share only if they must."""
        spec, share = self.specs[layer], self.host_shares[layer]
        span = max(spec.sealed_pages(tokens) - spec.oldest_page(tokens), FIRST_CAPACITY)
        table = self.table_bytes(power_of_two(span))
        held = spec.held_pages(tokens) * self.batch
        limits = [pool_slots(held), group.most_resident]
        if choice.vram_bytes is not None:
            limits.append(max(choice.vram_bytes + self.first_table_bytes - table, 0) // spec.slot_bytes)
        near = min(limit for limit in limits if limit is not None)
        far = pool_slots(max(held - near, 0), self.host_granule(spec, plan))
        twin = spec.twin_bytes(self.dtype.itemsize)
        twins = pool_slots(held) * twin
        if share is not None:
            twins = twin and max(min(twins, share // twin * twin), held * twin)
            far = max(min(far, (share - twins) // spec.slot_bytes), held - near)
        return Pools(table + near * spec.slot_bytes, far * spec.slot_bytes, twins)
