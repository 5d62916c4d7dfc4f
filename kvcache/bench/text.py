"""A report as Markdown, in columns that also line up in a terminal."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from kvcache.audit.words import count, duration
from kvcache.bench.results import BYTES, FAILED, NOT_RUN, WARNING, Remark, Report, Row
from kvcache.bench.running import CEILINGS
from kvcache.sizes import describe

_KINDS = {NOT_RUN: "Not run", FAILED: "Failed", WARNING: "Warning"}


def _amount(value: float, unit: str) -> str:
    if unit == BYTES:
        return describe(int(value))
    return duration(1e3 * value) if value < 1 else f"{value:,.2f} s"


# Each column's name, whether it aligns right, and its cell.
_COLUMNS: list[tuple[str, bool, Callable[[Row], str]]] = [
    ("Case", False, lambda row: row.case),
    ("Ours", True, lambda row: _amount(row.ours, row.unit)),
    ("Peer", True, lambda row: _amount(row.peer, row.unit)),
    ("Ratio", True, lambda row: f"{row.ratio:,.2f}x"),
    ("Against", False, lambda row: row.against),
    ("Of ceiling", True, lambda row: f"{row.share:.0%} {row.ceiling}" if row.share else ""),
    ("Of peer's rate", True, lambda row: f"{row.rate / row.peer_rate:.0%}" if row.rate and row.peer_rate else ""),
]


def hardware(report: Report) -> str:
    machine = report.machine
    cpu = f"{machine['cpu']} CPU ({machine['cpu_capability']}), {count(machine['threads'], 'thread')}"
    return f"{machine.get('gpu', cpu)}, torch {machine['torch']}, kvcache {machine['kvcache']}"


def opening(report: Report) -> str:
    ceilings = ", ".join(f"{name} {rate:,.1f} GB/s" for name, rate in report.ceilings.items()) or "none"
    lines = [
        f"{hardware(report)}. Ceilings: {ceilings}.",
        "A ratio is the peer's cost over ours. The geometry is Llama-3.1-8B's unless stated.",
    ]
    return "\n".join([*lines, *_remarks(report, CEILINGS)]) + "\n"


def group(report: Report, name: str) -> str:
    rows = [row for row in report.rows if row.group == name]
    parts = [f"### {name}", "\n".join(_table(rows)), "\n".join(_remarks(report, name))]
    return "".join(f"\n{part}\n" for part in parts if part)


def _table(rows: Sequence[Row]) -> Iterator[str]:
    """With no column that is empty."""
    columns = []
    for name, right, cell in _COLUMNS:
        if any(cells := list(map(cell, rows))):
            width = max(map(len, [name, *cells]))
            rule = "-" * (width - 1) + (":" if right else "-")
            columns.append([f"{text:{'>' if right else '<'}{width}}" for text in (name, rule, *cells)])
    return (f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def _remarks(report: Report, name: str) -> Iterator[str]:
    cases: dict[Remark, list[str]] = defaultdict(list)
    for group, case, remark in report.remarks:
        if group == name:
            cases[remark].append(case)
    return (f"- {_KINDS[kind]}: {'; '.join(found)}. {text}" for (kind, text), found in cases.items())
