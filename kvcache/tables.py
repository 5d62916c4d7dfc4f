"""Plain text in columns."""

from collections.abc import Iterator, Sequence


def table(alignments: str, rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """`alignments` has a < or a > for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, alignments, widths, strict=True)
        yield "   ".join(f"{cell:{alignment}{width}}" for cell, alignment, width in cells).rstrip()
