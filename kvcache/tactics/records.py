"""What the selector takes and gives. `dataclasses.asdict` writes each as JSON, and `from_json` reads it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

RESIDENT, IN_PLACE, STAGED, CPU_TAIL = TACTICS = (
    "gpu_resident",
    "position_window",
    "position_window_staged",
    "cpu_fa_tail",
)


def _known(cls: Any, data: Mapping[str, Any], **converted: Any) -> dict[str, Any]:
    """A later release may add fields."""
    return {field.name: data[field.name] for field in fields(cls) if field.name in data} | converted


@dataclass(frozen=True)
class Probe:
    """A measured line: milliseconds for a number of bytes."""

    kind: str  # gpu_attention, cpu_attention, link_read, link_copy or round_trip
    subject: str  # the geometry and formats that it ran on
    fixed_ms: float = 0.0
    gb_per_s: float = 0.0
    reason: str = ""  # why it is not modelled, if it is not
    points: tuple[tuple[int, float], ...] = ()  # the (bytes, milliseconds) that were fitted

    def ms(self, nbytes: int) -> float:
        """0.0 means "not modelled"."""
        if self.reason:
            return 0.0
        return self.fixed_ms + (nbytes / self.gb_per_s / 1e6 if self.gb_per_s else 0.0)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(**_known(cls, data, points=tuple(map(tuple, data.get("points", ())))))


@dataclass(frozen=True)
class Group:
    """Layers that are alike. Pages are counted for one layer, over all rows."""

    layers: tuple[int, ...]
    subject: str  # names its probes
    slot_bytes: int  # one page of every KV head
    pages: int  # sealed, at the situation's length
    most_pages: int | None = None  # what a window can ever hold
    most_resident: int | None = None  # set by `vram_cells`, or seen in a cache that has spilled
    fetched_bytes: int = 0  # of each page's exact rows, what `refine` reads in a step

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(**_known(cls, data, layers=tuple(data["layers"])))


@dataclass(frozen=True)
class Situation:
    route: str
    tokens: int
    tactic: str  # "auto", or the one that is forced
    page_vram: int | None  # the budget, less the exact tail and the workspace. None is "auto".
    weight_bytes: int  # what the model reads between one layer's attention and the next's
    groups: tuple[Group, ...]
    probes: tuple[Probe, ...] = ()

    def probe(self, kind: str, group: Group) -> Probe:
        found = (probe for probe in self.probes if (probe.kind, probe.subject) == (kind, group.subject))
        return next(found, Probe(kind, group.subject, reason="it was not probed"))

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        groups, probes = map(Group.from_json, data["groups"]), map(Probe.from_json, data["probes"])
        return cls(**_known(cls, data, groups=tuple(groups), probes=tuple(probes)))


@dataclass(frozen=True)
class Candidate:
    tactic: str
    ms: float  # one layer's decode step; 0.0 is "not modelled"
    ruled_out: str = ""  # why "auto" cannot choose it


@dataclass(frozen=True)
class Choice:
    """For each layer of a group."""

    layers: tuple[int, ...]
    tactic: str
    reason: str
    ms: float
    vram_bytes: int | None  # its share of the budget, for pages
    vram_pages: int
    host_pages: int
    candidates: tuple[Candidate, ...]

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        candidates = tuple(Candidate(**_known(Candidate, candidate)) for candidate in data["candidates"])
        return cls(**_known(cls, data, layers=tuple(data["layers"]), candidates=candidates))


@dataclass(frozen=True)
class Plan:
    choices: tuple[Choice, ...]  # one for each group
    lane_bytes: int  # each of the two staging buffers, which the budget sets aside

    @property
    def by_layer(self) -> list[Choice]:
        found = {layer: choice for choice in self.choices for layer in choice.layers}
        return [found[layer] for layer in sorted(found)]

    @property
    def tactics(self) -> list[str]:
        """The name of each layer's tactic."""
        return [choice.tactic for choice in self.by_layer]

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(tuple(map(Choice.from_json, data["choices"])), data["lane_bytes"])
