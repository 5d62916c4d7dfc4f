"""What the commands' plots share."""

import io
import os
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from kvcache import files
from kvcache.audit.words import printable
from kvcache.errors import InputError, KVCacheError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_KINDS = (".png", ".svg", ".pdf")
_LONGEST_CAPTION = 60


def check(name: str | os.PathLike[str]) -> Path:
    """The file, if a picture can be drawn in it. Commands ask before a long run."""
    if find_spec("matplotlib") is None:
        raise KVCacheError("Plots need matplotlib, which is not installed. Install it, or kvcache's `plot` extra.")
    if (path := files.expanded(name)).suffix.lower() not in _KINDS:
        raise InputError(f"Cannot tell what kind of picture {path} is. End its name in .png, .svg or .pdf.")
    files.check_writable(path)
    return path


def save(name: str | os.PathLike[str], draw: Callable[[], "Figure"]) -> None:
    path, picture = check(name), io.BytesIO()
    draw().savefig(picture, format=path.suffix[1:].lower(), dpi=130)
    files.write_atomically(path, picture.getvalue())


def caption(text: str) -> str:
    """A user's text, short and printable."""
    return printable(text if len(text) <= _LONGEST_CAPTION else f"...{text[-_LONGEST_CAPTION:]}")
