"""Which route serves a cache, and what is given up for it. Decided before anything is allocated."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from kvcache import formats, layered
from kvcache.errors import UnsupportedError
from kvcache.kernels import support
from kvcache.settings import Settings
from kvcache.tactics.records import CPU_TAIL, STAGED

_ALLOW = "allow_generic=True (or KVCACHE_ALLOW_GENERIC=1)"


class Decline(NamedTuple):
    what: str
    reason: str
    remedy: str

    def __str__(self) -> str:
        return f"kvcache declines {self.what}, because {self.reason}. {self.remedy}."


class RefusedError(UnsupportedError):
    """A decline that leaves nothing to run."""

    @property
    def decline(self) -> Decline:
        return self.args[0]


@dataclass(frozen=True)
class Verdict:
    settings: Settings  # those in effect
    decline: Decline | None = None  # with none, the native route runs


def unread_by(route: str, settings: Settings) -> list[str]:
    """The formats, of any layer, for which a route has no kernel."""
    return [name for name in layered.distinct(settings.k, settings.v) if support.unread(route, name, name)]


def judge(settings: Settings, route: str, trouble: Callable[[], tuple[str, str] | None]) -> Verdict:
    """`route` names the device's native route. `trouble` tries it, and gives a reason and a remedy if it fails."""
    if settings.tactic == CPU_TAIL and (unread := unread_by("cpu", settings)):
        reason = f"the CPU has no kernel for {' or '.join(unread)}"
        raise RefusedError(Decline(f"the tactic {CPU_TAIL}", reason, "Choose another tactic or format"))
    if settings.tactic == CPU_TAIL and settings.batch_invariant:
        reason = "its bits depend on which pages have spilled, and `batch_invariant` is set"
        raise RefusedError(Decline(f"the tactic {CPU_TAIL}", reason, "Choose another tactic"))
    if settings.tactic == CPU_TAIL and settings.refine:
        reason = "`refine` picks rows by their weight in the whole softmax, which that tactic splits"
        raise RefusedError(Decline(f"the tactic {CPU_TAIL}", reason, "Choose another tactic"))
    if unread := unread_by(route, settings):
        verdict = _without_kernel(settings, route, " or ".join(unread))
    elif found := trouble():
        verdict = _without_route(settings, *found)
    else:
        return Verdict(settings)
    if verdict.decline and settings.tactic in (STAGED, CPU_TAIL):
        reason = f"it needs a native route, and {verdict.decline.reason}"
        raise RefusedError(Decline(f"the tactic {settings.tactic}", reason, "Leave `tactic` at 'auto'"))
    return verdict


def _without_kernel(settings: Settings, route: str, names: str) -> Verdict:
    reason, remedy = f"the {route} route has no kernel for {names}", "Choose formats that it reads, such as int4"
    if route == "cpu" and not settings.allow_generic:
        raise RefusedError(Decline(f"{names} on the CPU", reason, f"{remedy}, or accept a slow route with {_ALLOW}"))
    what = "the native route, and unpacks bounded tiles on the same device (the slower generic route)"
    return Verdict(settings, Decline(what, reason, remedy))


def _without_route(settings: Settings, reason: str, remedy: str) -> Verdict:
    lossless = not any(formats.get(name).quantized for name in layered.distinct(settings.k, settings.v))
    if settings.allow_generic or lossless or not settings.tail:
        return Verdict(settings, Decline("the native route, and runs the slower generic route", reason, remedy))
    what = "the exact tail, and runs plain quantized attention on the slower generic route"
    return Verdict(replace(settings, tail=0), Decline(what, reason, f"{remedy}, or keep the tail with {_ALLOW}"))
