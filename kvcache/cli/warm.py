"""`kvcache warm`."""

import time
from typing import Annotated, Any

import typer

from kvcache.cli import flags, terminal
from kvcache.errors import InputError
from kvcache.spec import dtype_name


def _size(text: str) -> Any:
    return typer.Option(metavar="N", min=1, help=text, rich_help_panel="A geometry, in place of MODEL")


@flags.with_settings
def warm(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="A Hugging Face hub name, a folder or a config.json.")
    ] = None,
    also: flags.Also = None,
    device: flags.Device = None,
    dtype: flags.ModelDtype = flags.Dtype.auto,
    q_heads: Annotated[int | None, _size("Query heads.")] = None,
    kv_heads: Annotated[int | None, _size("KV heads.")] = None,
    head_dim: Annotated[int | None, _size("The head size.")] = None,
    v_head_dim: Annotated[int | None, _size("V's head size, if it has its own.")] = None,
    layers: Annotated[int | None, _size("Needed only with a format for each layer.")] = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Compile kernels now, so that later runs on this machine find them on disk. No weights are loaded."""
    sizes = {"q_heads": q_heads, "kv_heads": kv_heads, "head_dim": head_dim, "v_head_dim": v_head_dim, "layers": layers}
    given = {name: size for name, size in sizes.items() if size is not None}
    if (model is None) != bool(given):
        raise InputError("Give either MODEL, or --q-heads, --kv-heads and --head-dim.")
    candidates = flags.candidates(settings, also or ())
    with terminal.console.status("Starting"):
        from kvcache import geometry, warming
        from kvcache.dryrun.machine import Machine
        from kvcache.dryrun.run import find_model

        if model is not None:
            from kvcache.hf import loading

            loading.quieten(show_downloads=False)
        machine = Machine.find(geometry.checked_device(device), None)
        found = find_model({"layers": 1} | given if model is None else model, dtype.value, machine)
    for label, each in candidates.items():
        start = time.perf_counter()
        with terminal.console.status(f"Compiling {label}"):
            route = warming.warm(found.geometry, found.dtype, machine.device, **each)
        seconds = time.perf_counter() - start
        terminal.write(f"{label} is ready on the {route} route, in {dtype_name(found.dtype)} ({seconds:.1f} s)\n")
