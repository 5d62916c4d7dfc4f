"""`kvcache audit`."""

import io
import math
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from kvcache import files
from kvcache.audit.schema import EVENTS
from kvcache.cli import terminal
from kvcache.errors import InputError, unknown

_DOCTYPE = b"<!doctype html>"
_SPOOL_BYTES = 8 << 20
_WIDEST_PERCENT = 1e9


def _percent(text: str) -> float:
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent <= _WIDEST_PERCENT or (0 < percent < 1 and "%" not in text):  # 0.15 may be meant as 15%
        raise typer.BadParameter(f"give a percentage, such as 15%, not {text!r}.")
    return percent


def audit(
    log: Annotated[Path, typer.Argument(metavar="LOG", help="An audit log, as written by --audit or audit=.")],
    layer: Annotated[
        list[int] | None, typer.Option(metavar="N", min=0, help="Show only this layer. Repeatable.")
    ] = None,
    event: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help=f"Show only this event: {', '.join(EVENTS)}. Repeatable.")
    ] = None,
    run: Annotated[list[str] | None, typer.Option(metavar="ID", help="Read only this run. Repeatable.")] = None,
    last: Annotated[int, typer.Option(metavar="N", min=1, help="Explain this many of the latest runs.")] = 20,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document, with every event.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a page with plots.")] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Fail if a plan does not replay, or a prediction missed the margin.")
    ] = False,
    margin: Annotated[
        float | None,
        typer.Option(
            metavar="PERCENT", parser=_percent, help="How far a prediction may miss. Default: the route's own."
        ),
    ] = None,
) -> None:
    """Explain an audit log: what was chosen, why, and how the predictions held."""
    from kvcache.audit import digest, report
    from kvcache.audit.check import Check
    from kvcache.audit.export import Export
    from kvcache.audit.runs import Filter

    for name in set(event or ()) - EVENTS.keys():
        raise unknown("event", name, EVENTS)
    log, html = files.expanded(log), html and files.expanded(html)
    if html:
        _check_replaceable(html, log)
    shown, checker = Filter(frozenset(layer or ()), frozenset(event or ())), Check(margin) if check else None
    if as_json:
        with tempfile.SpooledTemporaryFile(_SPOOL_BYTES, "w+", encoding="ascii") as spool:
            export = Export(spool)
            found = digest.read(log, shown, run or (), checker, export.add)
            export.write(found, sys.stdout)
    else:
        found = digest.read(log, shown, run or (), checker)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        report.show(found, last, margin)
    if html:
        from kvcache.audit import page

        files.write_atomically(html, page.render(log.name, found, last, margin).encode(errors="backslashreplace"))
        terminal.say("Wrote", str(html), "green")
    if checker and not checker.passed:
        raise typer.Exit(1)


def _check_replaceable(html: Path, log: Path) -> None:
    files.check_apart("--html", html, log)
    files.check_writable(html)
    if html.is_file():
        with html.open("rb") as file:
            if file.read(len(_DOCTYPE)).lower() not in (b"", _DOCTYPE):
                raise InputError(f"{html} exists and is not an HTML page. Name another file, or remove it.")
