"""A report as a picture: bytes and time against context, with a line for each format."""

import math
from typing import TYPE_CHECKING, Any

from kvcache import layered, pictures
from kvcache.audit.words import short_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from kvcache.dryrun.report import Report

_STEPS = 48
_SHORTEST = 4096
_GIB = 1 << 30


def draw(report: "Report") -> "Figure":
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11.5, 4.8), layout="constrained")
    sizes, times = figure.subplots(1, 2)
    longest = max(2 * report.context, _SHORTEST)
    _curves(report, sizes, times, [longest * step // _STEPS for step in range(1, _STEPS + 1)])
    sizes.set(title="Cache size, both tiers", ylabel="GiB")
    times.set(title="Attention a token, all layers", ylabel="milliseconds")
    if not times.lines:
        times.text(0.25, 0.5, "Times are not modelled", ha="center", color="grey", transform=times.transAxes)
        times.set_yticks([])
    _budget(report, sizes)
    for axes in (sizes, times):
        _frame(axes, report.context, longest)
    figure.legend(*sizes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.suptitle(_title(report), parse_math=False, usetex=False)
    return figure


def _curves(report: "Report", sizes: "Axes", times: "Axes", lengths: list[int]) -> None:
    for index, forecast in enumerate(report.forecasts):
        settings, outcomes = forecast.asked.settings, [forecast.at(tokens) for tokens in lengths]
        own, label = forecast is report.forecast, layered.spell_pair(settings.k, settings.v)
        style: dict[str, Any] = {"color": "black", "lw": 2.6} if own else {"color": f"C{index}", "lw": 1.4}
        totals = [(outcome.memory.vram + outcome.memory.host) / _GIB for outcome in outcomes]
        sizes.plot(lengths, totals, label=f"{label} (this plan)" if own else label, **style)
        if any(costs := [outcome.ms() for outcome in outcomes]):
            times.plot(lengths, [ms or math.nan for ms in costs], **style)


def _budget(report: "Report", sizes: "Axes") -> None:
    """Drawn only where a format reaches it, or it would flatten the curves."""
    blueprint = report.forecast.blueprint
    if (budget := blueprint.settings.vram) is not None:
        room = (budget - blueprint.transient_bytes) / _GIB
        if room < sizes.get_ylim()[1]:
            sizes.axhline(room, color="grey", linestyle="--", label="spills above this")


def _frame(axes: "Axes", context: int, longest: int) -> None:
    axes.axvline(context, color="grey", linestyle=":", label="this context")
    ticks = [longest * quarter // 4 for quarter in range(5)]
    axes.set_xticks(ticks, [short_count(tick) for tick in ticks])
    axes.set(xlabel="context, in tokens a row", xlim=(0, longest), ylim=(0, None))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _title(report: "Report") -> str:
    name, machine = map(pictures.caption, (report.model.name, report.forecast.machine.name))
    return f"{name} on {machine}, batch {report.forecast.asked.batch}"
