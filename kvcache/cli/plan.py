"""`kvcache plan`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from kvcache import files, pictures
from kvcache.cli import flags, terminal


def _file(text: str) -> Any:
    return typer.Option(metavar="FILE", help=text)


@flags.with_settings
def plan(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face hub name, a folder or a config.json.")],
    context: Annotated[
        str | None,
        typer.Option(metavar="TOKENS", help="Such as 131072, 128k or 1M. Default: the model's trained length."),
    ] = None,
    batch: Annotated[int, typer.Option(metavar="N", min=1, help="Rows, each of that length.")] = 1,
    device: flags.Device = None,
    dtype: flags.ModelDtype = flags.Dtype.auto,
    weights: Annotated[str, typer.Option(metavar="SIZE", help="What the weights take. auto counts them.")] = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print the answer as JSON.")] = False,
    plot: Annotated[Path | None, _file("Draw bytes and time against context, as .png, .svg or .pdf.")] = None,
    probe_all: Annotated[bool, typer.Option("--probe-all", help="Time every format, a kernel for each.")] = False,
    save_probes: Annotated[Path | None, _file("Save this machine's probe results.")] = None,
    probes: Annotated[Path | None, _file("Plan for the machine that saved these results.")] = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Tell whether a context fits, and what it costs. No weights are loaded and no cache is made."""
    if plot is not None:
        files.check_apart("--plot", plot, settings.get("audit"), model, probes, save_probes)
        pictures.check(plot)
    with terminal.console.status("Probing"):
        from kvcache import dryrun
        from kvcache.hf import loading

        loading.quieten(show_downloads=False)
        report = dryrun.plan(
            model,
            context,
            batch=batch,
            dtype=dtype.value,
            device=device,
            weights=weights,
            probes=probes,
            save_probes=save_probes,
            probe_all=probe_all,
            **settings,
        )
        if plot is not None:
            report.plot(plot)
    terminal.write(f"{json.dumps(report.as_json(), indent=2) if as_json else report}\n")
