"""The value of `k` or `v`: one format's name, or one for each layer."""

import re
from collections.abc import Sequence
from itertools import groupby

from kvcache import formats

Names = str | tuple[str, ...]

_REPEATED = re.compile(r"(.+?)\s*x\s*([1-9]\d{0,3})\s*", re.IGNORECASE)


def parse(value: object) -> Names:
    """From a name, a list of names, or text such as "int5,int4,int4" or "int5,int4x2"."""
    if isinstance(value, list | tuple):
        return tuple(formats.get(name).name for name in value)
    text = str(value)
    if "," not in text and not _REPEATED.fullmatch(text):
        return formats.get(text).name
    return tuple(name for part in text.split(",") for name in _expanded(part))


def _expanded(part: str) -> list[str]:
    name, count = match.groups() if (match := _REPEATED.fullmatch(part)) else (part, 1)
    return [formats.get(name).name] * int(count)


def spell(names: str | Sequence[object]) -> str:
    """Short text that `parse` reads back."""
    if isinstance(names, str):
        return names
    runs = ((name, len(list(run))) for name, run in groupby(names))
    return ",".join(f"{name}x{count}" if count > 1 else str(name) for name, count in runs)


def spell_pair(k: Names, v: Names) -> str:
    return spell(k) if k == v else f"{spell(k)}/{spell(v)}"


def distinct(*sides: Names) -> list[str]:
    return list(dict.fromkeys(name for side in sides for name in ([side] if isinstance(side, str) else side)))
