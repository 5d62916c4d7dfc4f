"""`kvcache bench`."""

import json
import signal
import sys
from contextlib import closing, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from kvcache import pictures
from kvcache.bench import catalogue
from kvcache.cli import flags, terminal

_INTERRUPTED = 130


def bench(
    groups: Annotated[
        list[str] | None,
        typer.Argument(metavar="[GROUP]...", help=f"Run the whole of these: {', '.join(catalogue.NAMES)}."),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Run every group, which takes many minutes.")] = False,
    device: flags.Device = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, and send the tables to stderr.")] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the ratios, as .png, .svg or .pdf.")] = None,
) -> None:
    """Time kvcache against its peers on this machine. With no group named, it takes about a minute."""
    from kvcache.bench import running, text
    from kvcache.bench.plot import draw
    from kvcache.bench.worker import Worker

    catalogue.check(groups or ())
    if plot is not None:
        pictures.check(plot)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # such as from `timeout`
    interrupted = False
    with closing(Worker()) as worker, redirect_stdout(sys.stderr if as_json else sys.stdout):
        with terminal.console.status("Measuring the ceilings"):
            report = running.begin(worker, device)
        terminal.write(text.opening(report))
        for name, cases in catalogue.chosen(catalogue.NAMES if everything else groups or (), report.on_gpu).items():
            try:
                for index, case in enumerate(cases, 1):
                    with terminal.console.status(f"{name}, {index} of {len(cases)}: {case}"):
                        running.measure(worker, report, name, case)
            except KeyboardInterrupt:  # what has been measured is still given
                interrupted = True
                break
            finally:
                terminal.write(text.group(report, name))
    if as_json:
        terminal.write(f"{json.dumps(report.as_json(), indent=2)}\n")
    if plot is not None:
        pictures.save(plot, partial(draw, report))
    raise typer.Exit(_INTERRUPTED if interrupted else int(report.failed))
