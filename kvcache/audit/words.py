"""How numbers and a log's text are written for people."""

from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise
from typing import TypeVar

T = TypeVar("T")
NOT_MODELLED = "not modelled"


def printable(text: str) -> str:
    """`text` on one line, with whatever could steer a terminal or reorder a page spelled out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def short_count(number: int) -> str:
    """Such as "128k", where that is exact."""
    units = ("M", 20), ("k", 10)
    return next(
        (f"{number >> bits}{unit}" for unit, bits in units if number and not number % (1 << bits)), f"{number:,}"
    )


def duration(ms: float) -> str:
    if ms < 1:
        return f"{1000 * ms:.{1 if ms < 0.1 else 0}f} us"
    return f"{ms:,.{2 if ms < 100 else 0}f} ms"


def cost(ms: float) -> str:
    return duration(ms) if ms > 0 else NOT_MODELLED


def spans(numbers: Iterable[int]) -> str:
    """Such as "0-3, 8". Layers that alternate are "0, 2 ... 30"."""
    ordered = sorted(set(numbers))
    steps = {after - before for before, after in pairwise(ordered)}
    if len(ordered) > 4 and len(steps) == 1 and steps != {1}:
        return f"{ordered[0]}, {ordered[1]} ... {ordered[-1]}"
    found = []
    for _, pairs in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in pairs)
        found.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ", ".join(found)


def layers(numbers: Sequence[int]) -> str:
    return f"layer{'' if len(numbers) == 1 else 's'} {spans(numbers)}"


def thinned(items: Sequence[T], most: int) -> Sequence[T]:
    """Evenly spaced, with the first and the last."""
    if len(items) <= most:
        return items
    return [items[index * (len(items) - 1) // max(most - 1, 1)] for index in range(most)]
