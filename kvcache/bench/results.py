"""What a run finds."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

VRAM, LINK, RAM = "VRAM", "link", "RAM"
SECONDS, BYTES = "seconds", "bytes"


class Result(NamedTuple):
    """Less is better, in either unit."""

    ours: float
    peer: float
    against: str  # what the peer is
    detail: str = ""  # where a case has several results
    nbytes: int = 0  # that we read in our time, where reading is the limit
    peer_nbytes: int = 0
    ceiling: str = ""  # what those bytes come through, if not the device's own memory
    unit: str = SECONDS


class Remark(NamedTuple):
    """Why a case, or the rest of it, did not run; or a warning that came while it did."""

    kind: str
    text: str


NOT_RUN, FAILED, WARNING = "not_run", "failed", "warnings"


@dataclass(frozen=True)
class Row:
    """A result, in its place in a run. Rates are in GB/s."""

    group: str
    case: str
    against: str
    unit: str
    ours: float
    peer: float
    ratio: float  # the peer's over ours
    rate: float | None
    peer_rate: float | None
    ceiling: str | None
    share: float | None  # of that ceiling


@dataclass
class Report:
    machine: dict[str, Any]
    ceilings: dict[str, float] = field(default_factory=dict)  # GB/s
    rows: list[Row] = field(default_factory=list)
    remarks: list[tuple[str, str, Remark]] = field(default_factory=list)  # each with its group and case

    @property
    def on_gpu(self) -> bool:
        return "gpu" in self.machine

    @property
    def failed(self) -> bool:
        return any(remark.kind == FAILED for *_, remark in self.remarks)

    def add(self, group: str, case: str, found: Result | Remark) -> None:
        if isinstance(found, Remark):
            self.remarks.append((group, case, found))
            return
        ours, peer, against, detail, nbytes, peer_nbytes, ceiling, unit = found
        name, ceiling = f"{case}: {detail}" if detail else case, ceiling or (VRAM if self.on_gpu else RAM)
        if min(ours, peer) <= 0:
            self.add(group, name, Remark(NOT_RUN, "It is too small to tell from noise."))
            return
        rate, peer_rate = nbytes / ours / 1e9 or None, peer_nbytes / peer / 1e9 or None
        limit = (ceiling, rate / self.ceilings[ceiling]) if rate and ceiling in self.ceilings else (None, None)
        self.rows.append(Row(group, name, against, unit, ours, peer, peer / ours, rate, peer_rate, *limit))

    def as_json(self) -> dict[str, Any]:
        remarks: dict[str, list[dict[str, str]]] = {kind: [] for kind in (NOT_RUN, FAILED, WARNING)}
        for group, case, (kind, text) in self.remarks:
            remarks[kind].append({"group": group, "case": case, "reason": text})
        return {"machine": self.machine, "ceilings": self.ceilings, "results": list(map(vars, self.rows)), **remarks}
