"""A report as a picture: KL against the bytes in VRAM, with a point for each row."""

from typing import TYPE_CHECKING

from kvcache import pictures
from kvcache.sizes import describe

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from kvcache.quality.report import Report

_MIB = 1 << 20
_LEAST_KL = 1e-7  # about float32's rounding. A log axis has no place for 0.
_MARKERS = "osD^v"


def draw(report: "Report") -> "Figure":
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 4.8), layout="constrained")
    axes = figure.subplots()
    for index, row in enumerate(report.rows):
        size, colour = row.vram_bytes / _MIB, f"C{index}"
        mean, p99 = (max(kl, _LEAST_KL) for kl in (row.scores.mean_kl, row.scores.p99_kl))
        marker = _MARKERS[index // 10 % len(_MARKERS)]  # there are ten colours
        host = f" (+ {describe(row.host_bytes)} on the host)" if row.host_bytes else ""
        axes.plot(size, mean, marker, color=colour, label=pictures.caption(row.label) + host, zorder=3)
        axes.plot([size, size], [mean, p99], color=colour, lw=1, marker="_", markevery=[1])
    axes.axvline(report.dense_bytes / _MIB, color="grey", linestyle=":", label="a plain 16-bit cache")
    axes.set(yscale="log", ylabel="KL: the mean, and up to the 99th percentile", xlabel="MiB in VRAM", xlim=(0, None))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.suptitle(f"{pictures.caption(report.model)}, {report.tokens:,} tokens", parse_math=False, usetex=False)
    return figure
