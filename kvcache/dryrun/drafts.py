"""Blueprints with no cache behind them: for the settings asked for, and for the formats that they are compared with."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from kvcache import declines, engine
from kvcache.audit.writer import Log
from kvcache.blueprint import Blueprint
from kvcache.dryrun.machine import Machine
from kvcache.dryrun.model import Model
from kvcache.formats import FORMATS
from kvcache.kernels import refine, support
from kvcache.kernels.cuda import shapes
from kvcache.kernels.route import Route
from kvcache.settings import Settings
from kvcache.spec import LayerSpec
from kvcache.tactics.records import CPU_TAIL


def draft(model: Model, machine: Machine, asked: Settings, batch: int, log: Log | None) -> Blueprint:
    """It declines and refuses what a cache would. On another machine, the native route is taken to be installed."""
    if machine.source == "here":
        settings, made = engine.decide(asked, model.geometry.specs, batch, model.dtype, machine.device, log)
        specs, route, held = made.specs, made.name, made.held_bytes
    else:
        verdict = engine.judged(asked, machine.device.type, lambda: None, log)
        settings, route = verdict.settings, Route.name if verdict.decline else machine.device.type
        specs = model.geometry.specs(settings)
        held = _route_bytes(route, specs, batch, machine)
    return Blueprint(tuple(specs), settings, batch, model.dtype, machine.device, route, held, model.weight_bytes)


def baseline(dtype: torch.dtype) -> str:
    """The 16-bit format that a model of this dtype would use."""
    return "bf16" if dtype == torch.bfloat16 else "f16"


def alternatives(model: Model, machine: Machine, main: Blueprint) -> Iterator[Blueprint]:
    """`main` in the 16-bit format and in each quantized one that the device reads natively, with no `refine`."""
    own, native = (main.settings.k, main.settings.v), machine.device.type
    route = native if declines.unread_by(native, main.settings) else main.route
    for name in (baseline(main.dtype), *(entry.name for entry in FORMATS.values() if entry.quantized)):
        if (name, name) != own and not support.unread(route, name, name):
            settings = replace(main.settings, k=name, v=name, refine=None)
            yield _redrawn(model, machine, main, settings, route)


def refining(model: Model, machine: Machine, main: Blueprint) -> Blueprint | None:
    """`main` as it could be in place of spilling. On a CPU the exact rows would only add to the same memory."""
    if main.route != "cuda" or main.settings.refine or main.settings.tactic == CPU_TAIL:
        return None
    if any(spec.group > refine.largest_group(spec.layout) for spec in main.specs):
        return None
    return _redrawn(model, machine, main, replace(main.settings, k="int2", v="int2", refine=0.01), main.route)


def _redrawn(model: Model, machine: Machine, main: Blueprint, settings: Settings, route: str) -> Blueprint:
    specs = tuple(model.geometry.specs(settings))
    held = _route_bytes(route, specs, main.batch, machine)
    return replace(main, specs=specs, settings=settings, route=route, route_bytes=held)


def _route_bytes(route: str, specs: Sequence[LayerSpec], batch: int, machine: Machine) -> int:
    return shapes.scratch_bytes(specs, batch, machine.sms) if route == "cuda" else 0
