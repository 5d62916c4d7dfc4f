"""The events of `schema.py` with their types, which the reader holds each line to."""

from datetime import datetime
from typing import Annotated, Any

from msgspec import Meta, Struct

from kvcache import tactics

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Ms = Annotated[float, Meta(ge=0, le=1e12)]
Share = Annotated[float, Meta(ge=0, le=1)]


class Event(Struct, tag_field="event", frozen=True, gc=False):
    schema: Annotated[int, Meta(ge=1)]
    run: str
    time: Annotated[datetime, Meta(tz=True)]

    @property
    def name(self) -> str:
        return str(self.__struct_config__.tag)


class Start(Event, tag="start", frozen=True):
    version: str
    mode: str
    hardware: dict[str, Any]
    asked: dict[str, Any]


class Decline(Event, tag="decline", frozen=True):
    what: str
    reason: str
    remedy: str


class Settings(Event, tag="settings", frozen=True):
    route: str
    effective: dict[str, Any]
    batch: Count
    dtype: str
    least_vram: Count


class Probe(Event, tag="probe", frozen=True):
    kind: str
    subject: str
    fixed_ms: Ms
    gb_per_s: float
    reason: str
    points: tuple[tuple[Count, Ms], ...]


class Plan(Event, tag="plan", frozen=True):
    trigger: str
    selector: int
    situation: tactics.Situation
    plan: tactics.Plan


class Spill(Event, tag="spill", frozen=True):
    layer: Count
    tokens: Count
    pages: Count
    bytes: Count


class Cut(Event, tag="cut", frozen=True):
    tokens: Count
    removed: Count
    inexact: tuple[tuple[Count, Count, Count], ...]


class Graph(Event, tag="graph", frozen=True):
    tokens: Count
    step_tokens: Count


class Memory(Event, tag="memory", frozen=True):
    tokens: Count
    vram: Count
    host: Count
    dense: Count


class Timing(Event, tag="timing", frozen=True):
    layers: tuple[Count, ...]
    tokens: Count
    tactic: str
    predicted_ms: Ms
    measured_ms: Ms
    samples: Count


class Refine(Event, tag="refine", frozen=True):
    tokens: Count
    queries: Count
    share_read: Share
    exact_mass: Share


class OpTiming(Event, tag="op_timing", frozen=True):
    layer: Count
    tokens: Count
    calls: Count
    ms: dict[str, Ms]


class Close(Event, tag="close", frozen=True):
    tokens: Count


TYPES = {str(kind.__struct_config__.tag): kind for kind in Event.__subclasses__()}
