"""The arguments that commands share."""

import functools
import inspect
from collections.abc import Callable
from enum import StrEnum
from typing import Annotated, Any

import typer

from kvcache.formats import FORMATS
from kvcache.settings import Settings
from kvcache.tactics import TACTICS


class Dtype(StrEnum):
    auto = "auto"
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face hub name, or a model's folder.")]
Device = Annotated[
    str | None, typer.Option(metavar="NAME", help="Such as cpu or cuda:1. Default: the GPU, if there is one.")
]
ModelDtype = Annotated[
    Dtype,
    typer.Option(
        metavar="NAME",
        help="bfloat16, float16 or float32. auto is the model's own, or float32 on a CPU that is slow in 16 bits.",
    ),
]


def _setting(name: str, metavar: str, text: str, *aliases: str, unset: str = "none") -> inspect.Parameter:
    """A flag that is None unless it is given, so that `Settings` alone holds the defaults."""
    default = getattr(Settings, name)
    option = typer.Option(
        "--" + name.replace("_", "-"),
        *aliases,
        metavar=metavar or None,
        help=f"{text} Default: {unset if default is None else default}.",
        show_default=False,
        rich_help_panel="Cache settings",
    )
    kinds = {"N": Annotated[int | None, option], "": Annotated[bool | None, option]}
    annotation = kinds.get(metavar, Annotated[str | None, option])
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


_LAYERED = "Or one for each layer, as in int5,int4,int4 or int5,int4x2."
# The aliases are llama.cpp's names.
_SETTINGS = (
    _setting("k", "FORMAT", f"The keys' format: {', '.join(FORMATS)}. {_LAYERED}", "--cache-type-k", "-ctk"),
    _setting("v", "FORMAT", f"The values' format. {_LAYERED}", "--cache-type-v", "-ctv"),
    _setting("tail", "N", "Newest tokens kept exact.", "--kv-tail-tokens"),
    _setting("sinks", "N", "First tokens kept exact."),
    _setting("rollback", "N", "Tokens that can be removed without a trace."),
    _setting("window", "N", "Keep only the sinks and this many newest tokens."),
    _setting("vram", "SIZE", "Budget on the device, such as 6GiB.", unset="auto"),
    _setting("host", "SIZE", "Budget for pages that spill to host memory.", unset="auto"),
    _setting("max_tokens", "N", "Reserve memory for this length at the start."),
    _setting("vram_cells", "N", "Sealed tokens that each layer keeps on the device.", "--kv-vram-cells"),
    _setting("tactic", "NAME", f"Force one of {', '.join(TACTICS)}."),
    _setting("batch_invariant", "", "Make a query's bits depend on its own sequence alone."),
    _setting("allow_generic", "", "Accept a slow route that would be declined."),
    _setting("audit", "FILE", "Append an audit log, as JSON Lines."),
)


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command a flag for each setting. It gets those that were used, checked, as its `settings` dict."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        settings = {flag.name: value for flag in _SETTINGS if (value := arguments.pop(flag.name)) is not None}
        Settings.parse(**settings)
        command(**arguments, settings=settings)

    own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "settings"]
    signature = inspect.Signature([*own, *_SETTINGS])
    run.__signature__ = signature  # type: ignore[attr-defined]
    run.__annotations__ = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    return run
