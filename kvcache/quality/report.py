"""What a measurement found, as data, as a table and as a picture."""

import os
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvcache import pictures
from kvcache.quality import plot
from kvcache.quality.scores import Scores
from kvcache.settings import Settings
from kvcache.sizes import describe
from kvcache.tables import table

SCHEMA = 1  # of `as_json`. Raise it when a field goes or changes its meaning.


class Row(NamedTuple):
    label: str
    settings: Settings  # those in effect
    route: str
    bits: float  # a value, in sealed pages
    vram_bytes: int  # all that the cache held on its device at the end
    host_bytes: int
    scores: Scores


@dataclass(frozen=True, repr=False)
class Report:
    model: str
    dtype: str
    tokens: int
    scored: int
    exact_perplexity: float
    dense_bytes: int  # what a plain 16-bit cache would take
    rows: tuple[Row, ...]

    def as_json(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **vars(self), "rows": list(map(_as_json, self.rows))}

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws KL against VRAM. The file's suffix chooses PNG, SVG or PDF."""
        pictures.save(path, lambda: plot.draw(self))

    def __repr__(self) -> str:
        heading = "Settings", "bits", "vram", "host", "mean KL", "99th pct", "top-1", "perplexity"
        exact = "exact", "", "", "", "", "", "", f"{self.exact_perplexity:.3f}"
        return "\n".join(
            [
                f"{self.model}, {self.dtype}: {self.tokens:,} tokens, of which the last {self.scored:,} are scored",
                "",
                *table("<>>>>>>>", [heading, exact, *map(_cells, self.rows)]),
                "",
                "Bits are for a value in a sealed page. vram and host are all that a cache holds, with its tail.",
                f"A plain 16-bit cache takes {describe(self.dense_bytes)}.",
            ]
        )


def _as_json(row: Row) -> dict[str, Any]:
    fields = row._asdict()
    del fields["scores"]
    return fields | {"settings": row.settings.as_json()} | row.scores._asdict()


def _cells(row: Row) -> tuple[str, ...]:
    mean, p99, top1, perplexity = row.scores
    figures = f"{mean:.6f}", f"{p99:.6f}", f"{top1:.1%}", f"{perplexity:.3f}"
    return row.label, f"{row.bits:.2f}", describe(row.vram_bytes), describe(row.host_bytes), *figures
