"""Which files a chat may write: new ones, and those that are still as it read or wrote them."""

import itertools
import os
from pathlib import Path

from kvcache import files
from kvcache.errors import InputError


class Saves:
    def __init__(self, resumed: Path | None) -> None:
        self._own: set[tuple[int, ...]] = set()
        if resumed is not None and resumed.is_file():
            self.claim(resumed)

    def claim(self, path: Path) -> None:
        self._own.add(_version(path))

    def check(self, path: Path) -> None:
        if not self._free(path):
            raise InputError(f"{path} exists, and this chat did not come from it. Save to another name.")
        files.check_writable(path)

    def or_beside(self, path: Path) -> Path:
        """`path`, or if something else has written it since it was checked, the same with a number."""
        numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
        return next(filter(self._free, itertools.chain([path], numbered)))

    def _free(self, path: Path) -> bool:
        return not os.path.lexists(path) or (path.exists() and _version(path) in self._own)


def _version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
