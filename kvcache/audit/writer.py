"""Writes events through structlog, with no global configuration. Nothing that goes wrong here stops decoding."""

import errno
import os
import sys
import uuid
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import structlog

from kvcache import files, tactics
from kvcache.audit.schema import EVENTS, SCHEMA
from kvcache.errors import CapacityError, SettingsError, mention, summary
from kvcache.tactics import Plan, Probe, Situation

_FULL = (errno.ENOSPC, errno.EDQUOT)
_LOG_SUFFIXES = (".jsonl", ".log")
_LONGEST_LINE = 1 << 16


class _File:
    """Each line is one append, so several caches or processes can share a file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = files.expanded(path).absolute()
        try:
            self._path.open("ab").close()
            foreign = self._foreign()
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) not in _FULL:
                raise SettingsError(
                    f"The audit log cannot be written ({summary(error)}). Name a file in a folder that you can write."
                ) from None
        else:
            if foreign:
                raise SettingsError(f"{path} exists and is not a log, so events would spoil it. Name another file.")

    def info(self, line: str) -> None:
        with self._path.open("ab", buffering=0) as file:
            data = b"\n" * self._torn() + line.encode() + b"\n"
            if file.write(data) < len(data):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _foreign(self) -> bool:
        """Whether it holds something else, going by its name and its first line. /dev/stderr may lead to any file."""
        path = self._path
        if path.suffix in _LOG_SUFFIXES or path.is_relative_to("/dev") or not path.is_file():
            return False
        with path.open("rb") as file:
            line = file.readline(_LONGEST_LINE)
        return bool(line) and b'"event":' not in line

    def _torn(self) -> bool:
        """Whether a crash or a full disk left half a line, which would swallow the next event too."""
        if not self._path.is_file() or not self._path.stat().st_size:
            return False
        with self._path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read(1) != b"\n"


def _json_lines(sink: Any) -> Any:
    def event_first(logger: Any, method: str, fields: Any) -> dict[str, Any]:
        return {"event": fields["event"], **fields}

    processors: list[Any] = [event_first, structlog.processors.JSONRenderer()]
    return structlog.wrap_logger(sink, processors, structlog.BoundLogger, dict).bind()


class Log:
    """One run. `destination` is a path or a structlog logger; None is standard error."""

    def __init__(self, destination: Any) -> None:
        if isinstance(destination, str | os.PathLike):
            self._logger = _json_lines(_File(destination))
        else:
            self._logger = _json_lines(structlog.PrintLogger(sys.stderr)) if destination is None else destination
        self._run = uuid.uuid4().hex[:12]
        self._said: set[tuple[str, object]] = set()
        self._probes: set[Probe] = set()

    def write(self, event: str, **fields: Any) -> None:
        assert tuple(fields) == EVENTS[event], event
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        try:
            self._logger.info(event, schema=SCHEMA, run=self._run, time=time, **fields)
        except Exception as error:
            mention(f"The audit log is missing events ({summary(error)}). Decoding goes on. Check its disk or logger.")

    def once(self, event: str, key: object, **fields: Any) -> None:
        """However often a caller tries again."""
        if (event, key) not in self._said:
            self._said.add((event, key))
            self.write(event, **fields)

    def shortage(self, error: CapacityError) -> None:
        reason = error.reason[:1].lower() + error.reason[1:]
        self.once("decline", error.remedy, what="to take more memory", reason=reason, remedy=error.remedy)

    def plan(self, trigger: str, situation: Situation, plan: Plan) -> None:
        for probe in situation.probes:
            if probe not in self._probes:
                self._probes.add(probe)
                self.write("probe", **asdict(probe))
        self.write("plan", trigger=trigger, selector=tactics.VERSION, situation=asdict(situation), plan=asdict(plan))
