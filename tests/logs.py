"""A structlog logger that keeps its events."""

import structlog
from structlog.testing import LogCapture

ENVELOPE = ("event", "schema", "run", "time")  # the fields that every event has


class Events:
    def __init__(self):
        capture = LogCapture()
        self.logger, self.all = structlog.wrap_logger(None, [capture]), capture.entries

    def named(self, name):
        return [event for event in self.all if event["event"] == name]
