"""A report in plain words and small tables."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from kvcache.layered import spell, spell_pair
from kvcache.sizes import compared, describe
from kvcache.spec import dtype_name
from kvcache.tables import table

if TYPE_CHECKING:
    from kvcache.dryrun.report import Report

_WIDTH = 100
_VERDICTS = {True: "It fits.", False: "It does not fit.", None: "It may fit."}
_FITS = {True: "yes", False: "no", None: "unknown"}


def render(report: "Report") -> str:
    sections = (section(report) for section in (_heading, _verdict, _memory, _tactics, _offer, _formats, _notes))
    return "\n\n".join(filter(None, map("\n".join, sections)))


def _heading(report: "Report") -> Iterator[str]:
    blueprint, machine = report.forecast.asked, report.forecast.machine
    settings, dtype = blueprint.settings, dtype_name(blueprint.dtype)
    memory = "" if machine.memory is None else f" with {describe(machine.memory)}"
    source = {"here": "", "saved": ", from saved probes", "absent": " that is not here"}[machine.source]
    yield f"{report.model.name}: {report.context:,} tokens, batch {blueprint.batch}, {dtype}"
    exact = f"tail of {settings.tail}" + f", refine={settings.refine}" * bool(settings.refine)
    yield f"K {spell(settings.k)}, V {spell(settings.v)}, {exact}, on {machine.name}{memory}{source}"


def _verdict(report: "Report") -> Iterator[str]:
    if report.model.refusal:
        yield _wrap(f"kvcache.attach refuses this model, so the figures are for your own loop. {report.model.refusal}")
    yield _wrap(f"{_VERDICTS[report.fits]} {report.verdict.reason}")
    if report.model.trained_length is not None:
        side, warning = ("past", " Expect poor text with any cache.") if report.past_trained_length else ("within", "")
        yield _wrap(f"The context is {side} the model's trained length of {report.model.trained_length:,}.{warning}")
    if report.longest_resident:
        yield f"Up to {report.longest_resident:,} tokens a row stay resident."
    elif report.longest_resident is None and report.forecast.budget is not None:
        yield "A context of any length stays resident."


def _memory(report: "Report") -> Iterator[str]:
    memory, weights = report.memory, report.model.weights
    against = f"this cache is {compared(memory.vram + memory.host, memory.dense)}"
    rows = [
        ("weights", "not counted" if weights is None else describe(weights), ""),
        ("cache, vram tier", describe(memory.vram), ""),
        ("cache, host tier", describe(memory.host), ""),
        ("workspace", describe(report.forecast.asked.transient_bytes), "only during a call"),
        ("a 16-bit cache", describe(memory.dense), against),
    ]
    return table("<><", [("Memory", "size", ""), *rows])


def _tactics(report: "Report") -> Iterator[str]:
    chosen = defaultdict[tuple[str, str], int](int)
    for choice in report.outcome.plan.choices:
        chosen[choice.tactic, choice.reason] += len(choice.layers)
    rows = []
    for tactic, ms, ruled_out in report.candidates:
        obstacle = ruled_out.partition("; ")[0]
        rows.append((tactic, _ms(ms), "chosen" if tactic in report.tactics else obstacle or "not chosen"))
    yield from table("<><", [("Tactic", "attention a token", ""), *rows])
    for (tactic, reason), layers in chosen.items():
        yield _wrap(f"{layers} of {len(report.tactics)} layers run {tactic}, because {reason}.")


def _offer(report: "Report") -> Iterator[str]:
    if offer := report.offer:
        flags = " ".join(f"--{name} {value}" for name, value in offer.settings.items())
        time = (
            f" Attention would take {_ms(offer.ms)} a token, against {_ms(report.ms)}."
            if offer.ms and report.ms
            else ""
        )
        yield f"To spill nothing, add: {flags}"
        yield _wrap(
            f"That keeps {describe(offer.vram)} on the device and {describe(offer.host)} of exact rows on the host, "
            f"and each step reads a few of those.{time} It changes the output: `kvcache quality` measures how."
        )


def _formats(report: "Report") -> Iterator[str]:
    settings, bounded = report.forecast.asked.settings, report.forecast.budget is not None
    rows = [("Format", "vram", "host", "fits", "longest resident", "attention a token", "")]
    for k, v, vram, host, fits, longest, ms in report.formats:
        resident = f"{longest:,}" if longest is not None else "any" if bounded else "unknown"
        mark = "this plan" + ", alone with refine" * bool(settings.refine) if (k, v) == (settings.k, settings.v) else ""
        rows.append((spell_pair(k, v), describe(vram), describe(host), _FITS[fits], resident, _ms(ms), mark))
    yield from table("<>>>>><", rows)
    if report.forecast.machine.source == "here" and report.ms and not all(each.ms for each in report.formats):
        yield "--probe-all times the other formats too."


def _notes(report: "Report") -> Iterator[str]:
    return (_wrap(f"Note: {note}") for note in report.notes)


def _ms(ms: float | None) -> str:
    return "not modelled" if ms is None else f"{ms:,.{3 if ms < 1 else 2 if ms < 100 else 0}f} ms"


def _wrap(sentences: str) -> str:
    return textwrap.fill(sentences, _WIDTH, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False)
