"""The process that measures. A crash, a hang or a broken CUDA context costs one job, and a new process takes over."""

import multiprocessing
import os
import pkgutil
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from kvcache.bench.results import FAILED, NOT_RUN, Remark
from kvcache.errors import KVCacheError, summary

PATIENCE = 600.0  # seconds of silence. Compiling a model for transformers' static cache takes minutes.


def _serve(pipe: Connection, folder: str) -> None:
    tempfile.tempdir = folder  # the parent removes it, however this process ends
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the parent reports it
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # stdout is for results
    with suppress(EOFError, BrokenPipeError):  # the parent has gone
        while True:
            job, arguments = pipe.recv()
            for found in _attempt(job, arguments):
                pipe.send(found)
            pipe.send(None)


def _attempt(job: str, arguments: tuple[Any, ...]) -> Iterator[Any]:
    try:
        yield from pkgutil.resolve_name(job)(*arguments)
    except KVCacheError as error:
        yield Remark(NOT_RUN, str(error))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[-3:]
        where = ", ".join(f"{os.path.basename(frame.filename)}:{frame.lineno}" for frame in frames)
        yield Remark(FAILED, f"{type(error).__name__}: {summary(error)} ({where})")


class Worker:
    def __init__(self) -> None:
        self._running: tuple[BaseProcess, Connection] | None = None
        self._undo = ExitStack()

    def run(self, job: str, *arguments: Any) -> Iterator[Any]:
        """What the generator function named "module:name" yields. If it ends early, a `Remark` says why."""
        (process, pipe), last = self._running or self._start(), None
        try:
            pipe.send((job, arguments))
            while pipe.poll(PATIENCE):
                if (found := pipe.recv()) is None:
                    if isinstance(last, Remark) and last.kind == FAILED:
                        self.close()
                    return
                yield (last := found)
            reason = f"It gave no result in {PATIENCE:g} seconds."
        except (EOFError, OSError):
            process.join()
            reason = f"Its process ended with status {process.exitcode}."
        self.close()
        yield Remark(FAILED, reason)

    def close(self) -> None:
        self._running = None
        self._undo.close()

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")
        folder = self._undo.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, folder))
        with theirs:
            process.start()
        for step in (ours.close, process.join, process.kill):  # last first
            self._undo.callback(step)
        self._running = process, ours
        return self._running
