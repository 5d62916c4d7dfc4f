"""The small files that commands read and write."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kvcache.errors import InputError

_LARGEST = 16 << 20  # so that weights, named by mistake, are not read


def expanded(name: str | os.PathLike[str]) -> Path:
    """A shell leaves the `~` in `--flag=~/name` as it is. `Path.expanduser` would raise on `~name`."""
    return Path(os.path.expanduser(name))


def read_object(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if not data.strip():
        raise InputError(f"{path} is empty. It should hold a JSON object.")
    if len(data) > _LARGEST:
        raise InputError(f"{path} is too large to be the JSON file that is meant. Check the name.")
    try:
        found = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Check that it is whole, and saved as UTF-8.") from None
    if not isinstance(found, dict):
        raise InputError(f"{path} should hold a JSON object, in braces, and holds {json.dumps(found):.40}.")
    return found


def write_atomically(path: Path, data: bytes | Iterable[bytes | memoryview]) -> None:
    """A reader sees the old file or the new one, whole."""
    target = Path(os.path.realpath(path))
    if os.path.exists(target) and not target.is_file():
        raise InputError(f"Cannot write {path}: it is not an ordinary file.")
    draft = target.with_name(f".kvcache-{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            try:
                if target.exists():
                    shutil.copymode(target, draft)  # a private file stays private
                file.writelines([data] if isinstance(data, bytes) else data)
                file.flush()
                os.fsync(file.fileno())
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def check_writable(path: Path) -> None:
    """For the start of a run whose end writes `path`."""
    if os.path.isdir(path):
        raise InputError(f"Cannot write {path}: it is a folder. Name a file.")
    if not (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK | os.X_OK)):
        raise InputError(f"Cannot write {path}: {path.parent} is not a folder that can be written to.")


def check_apart(name: str, output: object, *others: object) -> None:
    """Refuses to write to a file that has another use in the same command. What is not a path is passed over."""
    if isinstance(output, str | os.PathLike):
        for other in others:
            if isinstance(other, str | os.PathLike) and _same(expanded(output), expanded(other)):
                raise InputError(f"{name} names {output}, which this command also uses, and would spoil. Name another.")


def _same(one: Path, other: Path) -> bool:
    if os.path.exists(one) and os.path.exists(other):
        return one.samefile(other)
    return os.path.realpath(one) == os.path.realpath(other)
