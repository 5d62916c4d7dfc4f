"""What the commands' plots share."""

import io
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from kvcache import files
from kvcache.errors import InputError, KVCacheError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_KINDS = ("png", "svg", "pdf")
_LONGEST_CAPTION = 60


def check(path: Path) -> str:
    """The kind of picture that `path` names, if it can be drawn."""
    if find_spec("matplotlib") is None:
        raise KVCacheError("Plots need matplotlib, which is not installed. Install it, or kvcache's `plot` extra.")
    if (kind := path.suffix.lower().removeprefix(".")) not in _KINDS:
        raise InputError(f"Cannot tell what kind of picture {path} is. End its name in .png, .svg or .pdf.")
    return kind


def save(path: Path, draw: Callable[[], "Figure"]) -> None:
    kind, picture = check(path), io.BytesIO()
    draw().savefig(picture, format=kind, dpi=130)
    files.write_atomically(path, picture.getvalue())


def caption(text: str) -> str:
    """A user's text, short and printable."""
    text = text if len(text) <= _LONGEST_CAPTION else f"...{text[-_LONGEST_CAPTION:]}"
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
