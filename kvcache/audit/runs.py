"""Gathers events into runs. Plans are most of a log's bytes, so only what they decided is kept."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime

from kvcache.audit import events
from kvcache.tactics import Choice


@dataclass(frozen=True)
class Filter:
    """What to show. An empty set is everything."""

    layers: frozenset[int] = frozenset()
    names: frozenset[str] = frozenset()

    def has_layer(self, layers: Iterable[int]) -> bool:
        return not self.layers or not self.layers.isdisjoint(layers)

    def has_name(self, name: str) -> bool:
        return not self.names or name in self.names

    def concerns(self, event: events.Event) -> bool:
        """Whether it is about a chosen layer, or about the whole cache."""
        match event:
            case events.Spill() | events.OpTiming():
                return self.has_layer([event.layer])
            case events.Timing():
                return self.has_layer(event.layers)
        return True


@dataclass
class Decision:
    """All the plans that gave one tactic to one group of layers."""

    trigger: str  # of the first
    since: int  # tokens, at the first
    tokens: int  # at the latest
    choice: Choice  # the latest
    plans: int


@dataclass
class Run:
    id: str
    began: datetime
    shown: Filter
    route: str | None = None
    tokens: int = 0  # the longest that it got
    start: events.Start | None = None
    settings: events.Settings | None = None
    close: events.Close | None = None
    declines: list[events.Decline] = field(default_factory=list)
    probes: dict[tuple[str, str], events.Probe] = field(default_factory=dict)  # the latest of each
    decisions: dict[tuple[tuple[int, ...], str], Decision] = field(default_factory=dict)  # the latest last
    choices: tuple[Choice, ...] = ()  # of the latest plan, for every layer
    spills: list[events.Spill] = field(default_factory=list)
    cuts: list[events.Cut] = field(default_factory=list)
    graphs: list[events.Graph] = field(default_factory=list)
    memory: list[events.Memory] = field(default_factory=list)
    timings: list[events.Timing] = field(default_factory=list)
    refines: list[events.Refine] = field(default_factory=list)
    op_timings: dict[int, events.OpTiming] = field(default_factory=dict)  # running totals, so the latest of a layer

    @property
    def dry(self) -> bool:
        return self.start is not None and self.start.mode == "plan"

    def add(self, event: events.Event) -> None:
        if not self.shown.concerns(event):
            return
        self.tokens = max(self.tokens, getattr(event, "tokens", 0))
        match event:
            case events.Start():
                self.start = event
            case events.Decline():
                self.declines.append(event)
            case events.Settings():
                self.settings, self.route = event, event.route
            case events.Probe():
                self.probes[event.kind, event.subject] = event
            case events.Plan():
                self._add_plan(event)
            case events.Spill():
                self.spills.append(event)
            case events.Cut():
                self.cuts.append(event)
            case events.Graph():
                self.graphs.append(event)
            case events.Memory():
                self.memory.append(event)
            case events.Timing():
                self.timings.append(event)
            case events.Refine():
                self.refines.append(event)
            case events.OpTiming():
                self.op_timings[event.layer] = event
            case events.Close():
                self.close = event

    def _add_plan(self, event: events.Plan) -> None:
        tokens = event.situation.tokens
        self.route, self.choices, self.tokens = event.situation.route, event.plan.choices, max(self.tokens, tokens)
        for choice in self.choices:
            if self.shown.has_layer(choice.layers):
                key = choice.layers, choice.tactic
                old = self.decisions.pop(key, Decision(event.trigger, tokens, tokens, choice, 0))
                self.decisions[key] = Decision(old.trigger, old.since, tokens, choice, old.plans + 1)
