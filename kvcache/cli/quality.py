"""`kvcache quality`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from kvcache import files, pictures
from kvcache.cli import flags, terminal
from kvcache.cli.generate import explaining_memory
from kvcache.cli.text import read
from kvcache.sizes import parse_tokens

_CONTEXT = 8192
_OTHERS = ("f16", "q8_0", "q4_0", "int3")  # the first shows what rounding alone does


@flags.with_settings
def quality(
    model: flags.Model,
    text: Annotated[Path, typer.Option(metavar="FILE", help="A UTF-8 text like those that the model will read.")],
    also: flags.Also = None,
    context: Annotated[
        str | None,
        typer.Option(metavar="TOKENS", help="Read at most this many. Default: 8k, or the trained length if less."),
    ] = None,
    device: flags.Device = None,
    dtype: flags.ModelDtype = flags.Dtype.auto,
    as_json: Annotated[bool, typer.Option("--json", help="Print the answer as JSON.")] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw KL against VRAM: .png, .svg or .pdf.")] = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Measure how far a cache moves a model's predictions. With no --also, common formats are measured beside it."""
    candidates, source = flags.candidates(settings, also or _OTHERS), read(text)
    files.check_apart("--audit", settings.get("audit"), text, plot)
    if plot is not None:
        files.check_apart("--plot", plot, text)
        pictures.check(plot)
    with terminal.console.status("Starting"):
        from kvcache.hf import loading
        from kvcache.quality import run

    most = None if context is None else parse_tokens("context", context)
    loading.quieten(show_downloads=terminal.console.is_interactive)
    checkpoint = loading.Checkpoint(model)
    trained = checkpoint.trained_length
    ids = checkpoint.encode(source, raw=True)[: most or min(trained, _CONTEXT)]
    run.check_length(len(ids), candidates.values())
    if len(ids) > trained:
        terminal.warn(f"{len(ids):,} tokens are past the {trained:,} that this model was trained on. Lower --context.")
    with explaining_memory("Its exact cache is there too: lower --context, or set --vram"):
        network = checkpoint.load(device, dtype.value)
        with terminal.progress("Reading", len(ids) - 1) as on_step:
            report = run.measure(network, ids, candidates, on_step)
    terminal.write(f"{json.dumps(report.as_json(), indent=2) if as_json else report}\n")
    if plot is not None:
        report.plot(plot)
