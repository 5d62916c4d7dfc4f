"""What reaches the terminal. Results go to stdout and all else to stderr, and text is never markup or control."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TimeRemainingColumn
from rich.text import Text

console = Console(stderr=True, markup=False, emoji=False, highlight=False)

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}
_CONTROLS[ord("\r")] = ""


def inert(text: str) -> str:
    """`text` with its control characters spelled out, so that a terminal shows them and does not obey them."""
    return text.translate(_CONTROLS)


def write(text: str) -> None:
    encoding = sys.stdout.encoding
    print(inert(text).encode(encoding, "replace").decode(encoding), end="", flush=True)


def say(label: str, message: str, colour: str) -> None:
    console.print(Text.assemble((f"{label}: ", f"bold {colour}"), inert(message)), soft_wrap=True)


def remark(message: str) -> None:
    console.print(inert(message), style="dim", soft_wrap=True)


def warn(message: object) -> None:
    say("Warning", str(message), "yellow")


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Shows warnings as sentences, with no source line."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: warn(message)
        yield


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the tokens done. The bar is gone once all are, so that text can follow it."""
    if not console.is_interactive:
        yield _progress_lines(label, total)
        return
    columns = label, BarColumn(), "{task.completed:,} of {task.total:,} tokens", TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done: bar.update(task, completed=done) if done < total else bar.stop()


def _progress_lines(label: str, total: int) -> Callable[[int], None]:
    """For a log file, which cannot redraw: a line for each tenth, at most."""
    shown = 0

    def advance(done: int) -> None:
        nonlocal shown
        if shown < (tenths := 10 * done // total) < 10:
            shown = tenths
            console.print(f"{label}: {done:,} of {total:,} tokens")

    return advance
