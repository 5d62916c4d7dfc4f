"""Whether a cache fits beside the weights, and what to do if it does not."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from kvcache.dryrun.forecast import Forecast, Outcome
from kvcache.dryrun.machine import usable
from kvcache.errors import CapacityError
from kvcache.sizes import describe
from kvcache.store.tiers import MARGIN
from kvcache.tactics.records import RESIDENT

_SHRINK = "choose narrower formats, set a `window`, or lower the context or the batch size"


class Fit(NamedTuple):
    fits: bool | None  # None if the device's memory is not known
    reason: str


def judge(forecast: Forecast, tokens: int) -> Fit:
    outcome = forecast.held(tokens)
    for check in (_start, _budgets, _memory):
        for problem in check(forecast, outcome):
            return Fit(False, problem)
    if forecast.machine.memory is None:
        least = describe(math.ceil(_on_device(forecast, outcome) / (1 - MARGIN)))
        return Fit(None, f"The device's memory is not known. With a margin for activations, this takes {least} of it.")
    rows = outcome.memory.host - outcome.spilled
    refining = f" The exact rows of `refine` take {describe(rows)} on the host." * bool(rows)
    return Fit(True, _placement(forecast, tokens, outcome.spilled) + refining)


def _placement(forecast: Forecast, tokens: int, spilled: int) -> str:
    if not spilled:
        return "Every page stays resident."
    if not forecast.at(tokens).spilled:
        return f"Every page stays resident, and `max_tokens` reserves {describe(spilled)} on the host."
    return f"The oldest pages spill to the host, which holds {describe(spilled)}."


def _host_need(outcome: Outcome) -> str:
    if outcome.spilled == outcome.memory.host:
        return f"{describe(outcome.spilled)} would spill"
    return f"{describe(outcome.memory.host)} would be held with the exact rows of `refine`"


def _on_device(forecast: Forecast, outcome: Outcome) -> int:
    """At the peak. On a CPU, the host tier is in the same memory."""
    shared = outcome.memory.host if forecast.machine.device.type == "cpu" else 0
    return forecast.weights + outcome.memory.vram + forecast.asked.transient_bytes + shared


def _start(forecast: Forecast, outcome: Outcome) -> Iterator[str]:
    if forecast.starts:
        return
    budget, least = forecast.asked.settings.vram, describe(forecast.asked.least_vram)
    if budget is None:
        yield (
            f"The weights take {describe(forecast.weights)} and an empty cache {least}, but the device has "
            f"{describe(usable(forecast.machine.memory or 0))} after its margin. Use a smaller or quantized model, a "
            "smaller batch or a larger device. The figures below are for a device that is large enough."
        )
    else:
        yield (
            f"vram={describe(budget)} is too small for the exact tail and the workspace. Raise `vram` to {least}, or "
            "lower `tail`, `rollback` or the batch size. The figures below are for a budget that is large enough."
        )


def _budgets(forecast: Forecast, outcome: Outcome) -> Iterator[str]:
    blueprint, memory = forecast.blueprint, outcome.memory
    settings, peak = blueprint.settings, memory.vram + blueprint.transient_bytes
    try:
        blueprint.check_lanes(outcome.plan)
    except CapacityError as error:
        yield str(error)
    if settings.vram is not None and peak > settings.vram:
        yield f"At this length the page tables outgrow the budget. Raise `vram` to {describe(peak)}."
    if settings.tactic == RESIDENT and outcome.spilled:
        yield (
            f"tactic={RESIDENT!r} keeps every page on the device, and {describe(outcome.spilled)} of them have no "
            f"room. Leave `tactic` at 'auto' so that they spill, raise `vram`, {_SHRINK}."
        )
    for group, choice in zip(outcome.situation.groups, outcome.plan.choices, strict=True):
        first = max(group.layers, key=lambda layer: blueprint.specs[layer].lead)  # to seal a page
        share, tokens = blueprint.host_shares[first], outcome.situation.tokens
        if share is not None and sum(blueprint.layer_bytes(first, tokens, group, choice, outcome.plan)[1:]) > share:
            yield (
                f"The host tier is full: {_host_need(outcome)}, and host={describe(settings.host or 0)}. "
                f"Raise `host` or `vram`, {_SHRINK}."
            )


def _memory(forecast: Forecast, outcome: Outcome) -> Iterator[str]:
    """The cache keeps its margin only where a budget is "auto"."""
    machine, settings, spilled = forecast.machine, forecast.asked.settings, outcome.memory.host
    if machine.memory is None or machine.ram is None:
        return
    on_cpu, needed = machine.device.type == "cpu", _on_device(forecast, outcome)
    ram = usable(machine.ram) if settings.host is None else machine.ram
    has = ram if on_cpu and spilled else machine.memory
    if needed > has:
        can_spill = not on_cpu and (forecast.room or 0) >= forecast.asked.least_vram
        remedy = "Leave `vram` at 'auto' so that pages spill in time" if can_spill else "Use a smaller model"
        yield (
            f"The weights and the cache take {describe(needed)}, and the device has {describe(has)} for them. "
            f"{remedy}, {_SHRINK}."
        )
    if spilled > ram:
        yield f"{_host_need(outcome)}, and the host has {describe(ram)} for it. Add RAM, {_SHRINK}."
