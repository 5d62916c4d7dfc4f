"""A report as a picture: each ratio as a bar, beside its share of the ceiling."""

from typing import TYPE_CHECKING

from kvcache.bench import text
from kvcache.bench.results import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROW_INCHES = 0.24


def draw(report: Report) -> "Figure":
    from matplotlib.figure import Figure

    rows, places = report.rows, range(len(report.rows))
    figure = Figure(figsize=(13, 1.6 + _ROW_INCHES * len(rows)), layout="constrained")
    figure.suptitle(text.hardware(report), parse_math=False)
    ratios, shares = figure.subplots(1, 2, sharey=True, width_ratios=(2, 1))
    colours = ["C0" if row.ratio >= 1 else "C1" for row in rows]
    bars = ratios.barh(places, [row.ratio - 1 for row in rows], left=1, color=colours)
    ratios.bar_label(bars, [f"{row.ratio:,.2f}x" for row in rows], padding=3, fontsize=8)
    ends = [1, *(row.ratio for row in rows)]
    ratios.set_xscale("log", base=2)
    ratios.set(xlabel="the peer's cost over ours", xlim=(min(ends) / 2, max(ends) * 2), ylim=(len(rows), -1))
    ratios.xaxis.set_major_formatter("{x:g}x")
    ratios.axvline(1, color="black", linewidth=0.8)
    ratios.set_yticks(places, [f"{row.case}, against {row.against}" for row in rows], fontsize=8)
    bars = shares.barh(places, [row.share or 0 for row in rows], color="grey")
    shares.bar_label(
        bars, [f"{row.share:.0%} {row.ceiling}" if row.share else "" for row in rows], padding=3, fontsize=8
    )
    shares.set(xlabel="share of the ceiling", xlim=(0, 1.3), xticks=(0, 0.5, 1))
    shares.xaxis.set_major_formatter("{x:.0%}")
    for axes in (ratios, shares):
        axes.grid(axis="x", alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return figure
