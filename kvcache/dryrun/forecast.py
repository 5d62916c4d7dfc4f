"""One blueprint on one machine, at any length."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from kvcache.blueprint import Blueprint, Memory
from kvcache.dryrun.machine import Machine, usable
from kvcache.formats.layout import PAGE
from kvcache.spec import ENDLESS
from kvcache.tactics import Plan, Probe, Situation, select


class Outcome(NamedTuple):
    situation: Situation
    plan: Plan
    memory: Memory
    spilled: int  # bytes; the rest of the host tier is for `refine`

    def ms(self, tactic: str | None = None) -> float | None:
        """Attention for one token in all layers, by the plan or under one tactic. None if it is not modelled."""
        times = [
            len(choice.layers) * candidate.ms
            for choice in self.plan.choices
            for candidate in choice.candidates
            if candidate.tactic == (tactic or choice.tactic)
        ]
        return round(sum(times), 6) if all(times) else None


@dataclass(frozen=True)
class Forecast:
    asked: Blueprint
    machine: Machine
    weights: int
    probes: tuple[Probe, ...]

    @cached_property
    def room(self) -> int | None:
        """What vram="auto" finds beside the weights, if the device's memory is known."""
        return None if self.machine.memory is None else usable(self.machine.memory) - self.weights

    @cached_property
    def budget(self) -> int | None:
        return self.room if self.asked.settings.vram is None else self.asked.settings.vram

    @cached_property
    def starts(self) -> bool:
        """Whether the budget holds an empty cache."""
        return self.budget is None or self.budget >= self.asked.least_vram

    @cached_property
    def blueprint(self) -> Blueprint:
        """With "auto" as a number. A cache that cannot start is sized with no budget, which shows what it needs."""
        return replace(self.asked, settings=replace(self.asked.settings, vram=self.budget if self.starts else None))

    def at(self, tokens: int) -> Outcome:
        situation = self.blueprint.situation(tokens, self.probes)
        plan = select(situation)
        return Outcome(situation, plan, *self.blueprint.memory(situation, plan))

    def held(self, tokens: int) -> Outcome:
        """At the length that memory is taken for, which `max_tokens` may put further on."""
        return self.at(max(tokens, self.asked.settings.max_tokens or 0))

    def memory(self, tokens: int) -> Memory:
        return self.held(tokens).memory._replace(dense=self.at(tokens).memory.dense)

    @cached_property
    def longest_resident(self) -> int | None:
        """The most tokens that a row reaches with no page on the host. None if nothing limits it."""
        if not self.starts:
            return 0
        reach, pages = self.asked.specs[0].reach, range(ENDLESS // PAGE)
        # A window's pages come and go, so each length tried is one at which a page has just been sealed.
        first = bisect_left(pages, True, key=lambda count: self._spills(reach(count) + 1))
        if first not in pages:
            return None
        last = range(reach(first) - PAGE + 1, reach(first) + 1)  # layers seal in turn over these lengths
        return last[bisect_left(last, True, key=lambda length: self._spills(length + 1))]

    def _spills(self, tokens: int) -> bool:
        return self.at(tokens).spilled > 0
