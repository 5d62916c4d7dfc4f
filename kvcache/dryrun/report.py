"""What a dry run answers, as data."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from kvcache import pictures
from kvcache.blueprint import Memory
from kvcache.dryrun import fit, plot, text
from kvcache.dryrun.forecast import Forecast, Outcome
from kvcache.dryrun.model import Model
from kvcache.kernels.route import Route
from kvcache.layered import Names
from kvcache.sizes import describe
from kvcache.spec import dtype_name
from kvcache.tactics import Probe

SCHEMA = 1  # of `as_json`. Raise it when a field goes or changes its meaning.


class TacticCost(NamedTuple):
    tactic: str
    ms: float | None
    ruled_out: str


class Offer(NamedTuple):
    settings: dict[str, Any]  # that differ
    vram: int
    host: int
    ms: float | None


class FormatCost(NamedTuple):
    k: Names
    v: Names
    vram: int
    host: int
    fits: bool | None
    longest_resident: int | None
    ms: float | None


@dataclass(frozen=True, repr=False)
class Report:
    """Print it to read it. Sizes are in bytes. Times are one token's attention in all layers, in milliseconds."""

    model: Model
    context: int
    forecast: Forecast
    others: tuple[Forecast, ...]  # in the formats that it is compared with
    offered: Forecast | None  # with `refine`, if this one spills and that would not

    @cached_property
    def outcome(self) -> Outcome:
        return self.forecast.at(self.context)

    @cached_property
    def verdict(self) -> fit.Fit:
        return fit.judge(self.forecast, self.context)

    @property
    def fits(self) -> bool | None:
        """None if the device's memory is not known."""
        return self.verdict.fits

    @cached_property
    def memory(self) -> Memory:
        """What `KVCache.memory()` will give."""
        return self.forecast.memory(self.context)

    @property
    def longest_resident(self) -> int | None:
        """None if nothing limits it."""
        return self.forecast.longest_resident

    @property
    def past_trained_length(self) -> bool | None:
        return None if self.model.trained_length is None else self.context > self.model.trained_length

    @property
    def tactics(self) -> list[str]:
        """The name of each layer's tactic."""
        return self.outcome.plan.tactics

    @property
    def ms(self) -> float | None:
        """None if it is not modelled."""
        return self.outcome.ms()

    @property
    def candidates(self) -> list[TacticCost]:
        """Each tactic, as if all layers ran it. What rules one out is told for the layers that spill most."""
        fullest = max(self.outcome.plan.choices, key=lambda choice: (choice.host_pages, choice.vram_pages))
        return [TacticCost(each.tactic, self.outcome.ms(each.tactic), each.ruled_out) for each in fullest.candidates]

    @cached_property
    def forecasts(self) -> list[Forecast]:
        """This one and the others, the widest format first."""
        return sorted((self.forecast, *self.others), key=lambda each: -sum(s.slot_bytes for s in each.asked.specs))

    @cached_property
    def formats(self) -> list[FormatCost]:
        return [_format_cost(each, self.context) for each in self.forecasts]

    @property
    def offer(self) -> Offer | None:
        """A way not to spill. It changes the answer, so it is never taken unasked."""
        if self.offered is None:
            return None
        settings = {name: getattr(self.offered.asked.settings, name) for name in ("k", "v", "refine")}
        return Offer(settings, *self.offered.memory(self.context)[:2], self.offered.at(self.context).ms())

    @property
    def measured(self) -> list[Probe]:
        """The probes worth saving: all of this plan's, and those of other formats that have a result."""
        others = filter(None, (*self.others, self.offered))
        return [*self.forecast.probes, *(probe for each in others for probe in each.probes if not probe.reason)]

    @property
    def notes(self) -> list[str]:
        """What was assumed, and what the figures leave out."""
        return [*self.model.notes, *self._size_notes(), *self._time_notes()]

    def _size_notes(self) -> Iterator[str]:
        forecast = self.forecast
        if self.model.weights is None:
            yield "The weights are not counted. Give their size with --weights."
        if forecast.room is not None and 0 < forecast.room < (forecast.budget or 0):
            yield f"`vram` is more than the {describe(forecast.room)} that the weights and the margin leave."

    def _time_notes(self) -> Iterator[str]:
        probes, machine = self.forecast.probes, self.forecast.machine
        if self.forecast.asked.route == Route.name:
            yield "This cache runs on the slower generic route, whose times are not modelled."
        if machine.source == "absent":
            yield "GPU times are not modelled: there is no GPU here. Use --save-probes on one, and --probes here."
            return
        for subject, reason in dict.fromkeys((probe.subject, probe.reason) for probe in probes if probe.reason):
            yield f"Some times are not modelled for [{subject}], as {reason}."
        if machine.device.type == "cpu":
            yield "This plan is for the CPU, so GPU times are not modelled. For a GPU, use --device cuda or --probes."

    def as_json(self) -> dict[str, Any]:
        model, machine, blueprint = self.model, self.forecast.machine, self.forecast.asked
        return {
            "schema": SCHEMA,
            "model": model.name,
            "geometry": model.geometry._asdict() | {"weight_bytes": model.weight_bytes},
            "attach_refuses": model.refusal or None,
            "context": self.context,
            "trained_length": model.trained_length,
            "past_trained_length": self.past_trained_length,
            "batch": blueprint.batch,
            "dtype": dtype_name(blueprint.dtype),
            "machine": {"source": machine.source, "hardware": machine.hardware},
            "route": blueprint.route,
            "settings": blueprint.settings.as_json(),
            **self.verdict._asdict(),
            "weights": model.weights,
            "memory": self.memory._asdict(),
            "workspace": blueprint.transient_bytes,
            "least_vram": blueprint.least_vram,
            "longest_resident": self.longest_resident,
            "ms": self.ms,
            "tactics": self.tactics,
            "choices": [
                {"layers": list(choice.layers), "tactic": choice.tactic, "reason": choice.reason}
                for choice in self.outcome.plan.choices
            ],
            "candidates": [each._asdict() for each in self.candidates],
            "formats": [each._asdict() for each in self.formats],
            "offer": self.offer and self.offer._asdict(),
            "notes": self.notes,
        }

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws bytes and time against context for each format. The file's suffix chooses PNG, SVG or PDF."""
        pictures.save(path, lambda: plot.draw(self))

    def __repr__(self) -> str:
        return text.render(self)


def _format_cost(forecast: Forecast, tokens: int) -> FormatCost:
    settings, memory, fits = forecast.asked.settings, forecast.memory(tokens), fit.judge(forecast, tokens).fits
    ms = forecast.at(tokens).ms()
    return FormatCost(settings.k, settings.v, memory.vram, memory.host, fits, forecast.longest_resident, ms)
