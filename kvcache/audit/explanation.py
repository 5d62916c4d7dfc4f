"""What a log says, in plain words and tables."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from kvcache import layered, tactics
from kvcache.audit import events, words
from kvcache.audit.check import Check, Margin
from kvcache.audit.digest import Digest
from kvcache.audit.reader import SKIPS
from kvcache.audit.runs import Decision, Run
from kvcache.audit.sections import BAD, GOOD, WARNING, Row, Section
from kvcache.audit.words import count, duration
from kvcache.sizes import describe

T = TypeVar("T")
_ROWS, _ROWS_ASKED_FOR = 8, 1000


def headline(run: Run) -> Section:
    lines = [_outcome(run)]
    for choice in run.choices:
        if run.shown.has_layer(choice.layers):
            lines.append(f"The latest plan gives {words.layers(choice.layers)} {choice.tactic}, as {choice.reason}.")
    return Section(f"Run {run.id}, {run.began:%Y-%m-%d %H:%M:%S %Z}", lines)


def explain(run: Run, margin: Margin) -> Iterator[Section]:
    parts: dict[str, Iterator[Section]] = {
        "decline": _declines(run),
        "start": _hardware(run),
        "settings": _settings(run),
        "probe": _probes(run),
        "plan": map(_decision, run.decisions.values()),
        "spill": _spills(run),
        "cut": _cuts(run),
        "graph": _graphs(run),
        "memory": _memory(run),
        "timing": _timings(run, margin),
        "refine": _refines(run),
        "op_timing": _op_timings(run),
        "close": _ending(run),
    }
    for name in filter(run.shown.has_name, parts):
        sections = list(parts[name])
        if run.shown.names and not sections:
            sections = [Section(name, [f"This run has no {name} event to show."])]
        yield from sections


def closing(digest: Digest, runs_shown: int) -> Iterator[Section]:
    """What concerns the whole log."""
    if runs_shown < len(digest.runs):
        advice = "Choose others with --last N or --run ID. --json lists them all."
        yield Section("Earlier runs", [f"The last {runs_shown:,} of {len(digest.runs):,} runs are shown. {advice}"])
    if digest.skipped:
        lines = [
            f"{count(skipped.lines, 'line')} {SKIPS[kind]}, first at line {skipped.first_line}."
            for kind, skipped in digest.skipped.items()
        ]
        yield Section("Skipped", lines, tone=WARNING)
    if check := digest.check:
        title = "Nothing to check" if check.empty else "Check passed" if check.passed else "Check failed"
        yield Section(title, list(_verdict(check)), tone=GOOD if check.passed else BAD)


def _verdict(check: Check) -> Iterator[str]:
    yield f"Plans: {check.replayed:,} replayed, {check.differing:,} different."
    if check.not_replayable:
        yield (
            f"Not replayable: {count(check.not_replayable, 'plan')} from another selector version than this "
            f"release's ({tactics.VERSION})."
        )
    if check.judged:
        margins = " and ".join(f"{margin} on the {route} route" for route, margin in check.margins.items())
        yield f"Predictions: {check.judged:,} judged, {check.missed:,} outside the margin of {margins}."
    else:
        yield "Predictions: none judged, as no modelled decode step was timed."
    if check.not_modelled:
        yield f"Not judged: {count(check.not_modelled, 'timing')} with a cost that is {words.NOT_MODELLED}."
    yield from check.failures
    if more := check.differing + check.missed - len(check.failures):
        yield f"And {more:,} more."


def _outcome(run: Run) -> str:
    if run.start and (not run.route or (run.declines and not run.memory and not run.choices)):
        return "It was refused before anything was allocated." if run.declines else "The log ends as it starts."
    route, tokens = f"the {run.route or 'unknown'} route", count(run.tokens, "token")
    if run.dry:
        return f"A dry run for {tokens} on {route}. No cache was allocated."
    spill = f"first spilled at {run.spills[0].tokens:,}" if run.spills else "logged no spill"
    return f"The cache ran on {route}, reached {tokens}, and {spill}."


def _value(name: str, value: Any) -> str:
    if type(value) is int and 0 <= value < 2**63 and (name in ("vram", "host") or name.endswith("_bytes")):
        return describe(value)
    if name in ("k", "v") and isinstance(value, list):
        return layered.spell(value)
    return "none" if value is None else str(value)


def _some(run: Run, items: Sequence[T], name: str, vital: Callable[[T], bool] | None = None) -> tuple[list[T], str]:
    """Few enough to read, the vital ones first to be kept, and a sentence if that is not all."""
    most = _ROWS_ASKED_FOR if run.shown.names else _ROWS
    if len(items) <= most:
        return list(items), ""
    kept = set(words.thinned([index for index, item in enumerate(items) if vital and vital(item)], most))
    kept.update(words.thinned([index for index in range(len(items)) if index not in kept], most - len(kept)))
    more = "--json has them all" if run.shown.names else f"--event {name} shows more"
    return [items[index] for index in sorted(kept)], f" These are {len(kept):,} of {len(items):,}; {more}."


def _declines(run: Run) -> Iterator[Section]:
    for decline in run.declines:
        lines = [f"kvcache declines {decline.what}, because {decline.reason}.", f"Remedy: {decline.remedy}."]
        yield Section("Declined", lines, tone=WARNING)


def _hardware(run: Run) -> Iterator[Section]:
    if run.start:
        facts = {**run.start.hardware, "kvcache": run.start.version}.items()
        named = (f"{name.removesuffix('_bytes').replace('_', ' ')} {_value(name, value)}" for name, value in facts)
        yield Section("Hardware", [", ".join(named)])


def _settings(run: Run) -> Iterator[Section]:
    asked, settings = run.start.asked if run.start else {}, run.settings
    if not settings:
        if asked:
            yield Section("Settings", ["None took effect. Asked for: " + _listed(asked)])
        return
    effective = settings.effective
    changed = [name for name in asked if name in effective and asked[name] != effective[name]]
    label = "In effect, as asked" if asked else "In effect"
    lines = [
        f"{label}: {_listed({name: value for name, value in effective.items() if name not in changed})}",
        f"Batch of {settings.batch} in {settings.dtype}. The least vram budget is {describe(settings.least_vram)}.",
    ]
    rows = [Row([name, _value(name, asked[name]), _value(name, effective[name])], WARNING) for name in changed]
    yield Section("Settings", lines, ["Changed", "Asked for", "In effect"], rows)


def _listed(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name}={_value(name, value)}" for name, value in settings.items())


def _probes(run: Run) -> Iterator[Section]:
    subjects = defaultdict(list)
    for probe in run.probes.values():
        subjects[probe.subject].append(Row([probe.kind, _fitted(probe)]))
    for subject, rows in subjects.items():
        yield Section("Probes", [f"For {subject}."], ["Probe", "Time of a call"], rows)


def _fitted(probe: events.Probe) -> str:
    if probe.reason or not (probe.fixed_ms or probe.gb_per_s):
        return f"{words.NOT_MODELLED}, as {probe.reason or 'it took no time'}"
    return duration(probe.fixed_ms) + (f" + bytes at {probe.gb_per_s:,.1f} GB/s" if probe.gb_per_s else "")


def _decision(decision: Decision) -> Section:
    choice = decision.choice
    again = f", and by {count(decision.plans - 1, 'later plan')}" if decision.plans > 1 else ""
    lines = [
        f"Chosen at {count(decision.since, 'token')} ({decision.trigger}){again}.",
        f"At {count(decision.tokens, 'token')}, a layer had {count(choice.vram_pages, 'page')} in VRAM and "
        f"{choice.host_pages:,} on the host:",
    ]
    rows = [_candidate(candidate, choice) for candidate in choice.candidates]
    title = f"Plan for {words.layers(choice.layers)}: {choice.tactic}"
    return Section(title, lines, ["Tactic", "Layer step", "Verdict"], rows, ["Layer step"])


def _candidate(candidate: tactics.Candidate, choice: tactics.Choice) -> Row:
    cells = candidate.tactic, words.cost(candidate.ms)
    if candidate.tactic == choice.tactic:
        caveat = f" ({candidate.ruled_out})" if candidate.ruled_out else ""
        return Row([*cells, f"chosen: {choice.reason}{caveat}"], GOOD)
    return Row([*cells, f"ruled out: {candidate.ruled_out}" if candidate.ruled_out else "open, but not chosen"])


def _spills(run: Run) -> Iterator[Section]:
    moments = defaultdict(list)
    for spill in run.spills:
        moments[spill.tokens, spill.pages, spill.bytes].append(spill.layer)
    some, note = _some(run, list(moments.items()), "spill")
    rows = [
        Row([words.spans(layers), f"{tokens:,}", f"{pages:,}", describe(nbytes)])
        for (tokens, pages, nbytes), layers in some
    ]
    if rows:
        columns = ["Layers", "Tokens", "Pages", "Size"]
        yield Section("Spills", [f"When each layer first had pages on the host.{note}"], columns, rows, columns[1:])


def _cuts(run: Run) -> Iterator[Section]:
    some, note = _some(run, [(cut, span) for cut in run.cuts for span in cut.inexact], "cut")
    rows = [
        Row([f"{cut.tokens:,}", f"{cut.removed:,}", str(row), f"{start:,} to {stop - 1:,}"])
        for cut, (row, start, stop) in some
    ]
    if rows:
        columns = ["Tokens left", "Removed", "Row", "No longer exact"]
        line = f"Cuts so deep that the new tail came back from its coded form.{note}"
        yield Section("Deep cuts", [line], columns, rows, columns, tone=WARNING)


def _graphs(run: Run) -> Iterator[Section]:
    if run.graphs:
        sizes = words.spans({graph.step_tokens for graph in run.graphs})
        yield Section(
            "Graphs", [f"From {count(run.graphs[0].tokens, 'token')} on, graphs replay steps of size {sizes}."]
        )


def _memory(run: Run) -> Iterator[Section]:
    some, note = _some(run, run.memory, "memory")
    rows = [Row([f"{at.tokens:,}", *map(describe, (at.vram, at.host, at.dense))]) for at in some]
    if rows:
        columns = ["Tokens", "VRAM", "Host", "16-bit cache"]
        line = f"What the cache {'would hold' if run.dry else 'held'} in each tier.{note}"
        yield Section("Memory", [line], columns, rows, columns)


def _timings(run: Run, margin: Margin) -> Iterator[Section]:
    some, note = _some(run, run.timings, "timing", margin.missed)
    if some:
        missed = sum(map(margin.missed, run.timings))
        line = f"One layer's decode step. Outside the margin of {margin}: {missed or 'none'}.{note}"
        columns = ["Layers", "Tactic", "Tokens", "Predicted", "Measured", "Ratio"]
        yield Section("Predicted and measured", [line], columns, [_timing(one, margin) for one in some], columns[2:])


def _timing(timing: events.Timing, margin: Margin) -> Row:
    ratio = f"{timing.measured_ms / timing.predicted_ms:,.2f}x" if timing.predicted_ms else "-"
    cells = words.spans(timing.layers), timing.tactic, f"{timing.tokens:,}"
    times = words.cost(timing.predicted_ms), duration(timing.measured_ms)
    return Row([*cells, *times, f"miss {ratio}"], BAD) if margin.missed(timing) else Row([*cells, *times, ratio])


def _refines(run: Run) -> Iterator[Section]:
    some, note = _some(run, run.refines, "refine")
    rows = [Row([f"{at.tokens:,}", f"{at.queries:,}", f"{at.share_read:.2%}", f"{at.exact_mass:.1%}"]) for at in some]
    if rows:
        columns = ["Tokens", "Queries", "Rows read", "Exact mass"]
        line = f"The share of the body that was read from the host, and of the softmax that was exact.{note}"
        yield Section("Refine", [line], columns, rows, columns)


def _op_timings(run: Run) -> Iterator[Section]:
    layers = [run.op_timings[layer] for layer in sorted(run.op_timings)]
    operations = list(dict.fromkeys(operation for layer in layers for operation in layer.ms))

    def row(label: str, of: Sequence[events.OpTiming]) -> Row:
        times = [sum(layer.ms.get(operation, 0) for layer in of) for operation in operations]
        return Row([label, f"{sum(layer.calls for layer in of):,}", *(f"{ms:,.2f}" for ms in (*times, sum(times)))])

    some, note = _some(run, layers, "op_timing")
    rows = [row(str(layer.layer), [layer]) for layer in some] + [row("all", layers)] * (len(layers) > 1)
    if rows:
        columns = ["Layer", "Calls", *operations, "Total"]
        yield Section("Time by operation", [f"Milliseconds, over all calls.{note}"], columns, rows, columns[1:])


def _ending(run: Run) -> Iterator[Section]:
    if run.close:
        seconds = (run.close.time - run.began).total_seconds()
        yield Section("End", [f"Closed at {count(run.close.tokens, 'token')}, after {seconds:,.1f} s."])
    elif run.route and not run.dry:
        yield Section("End", ["There is no close event: the cache is still running, or was never closed."])
