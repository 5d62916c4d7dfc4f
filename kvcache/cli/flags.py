"""The arguments that commands share."""

import functools
import inspect
import json
from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import Annotated, Any

import typer

from kvcache import layered
from kvcache.errors import SettingsError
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
Also = Annotated[
    list[str] | None,
    typer.Option(
        metavar="SETTINGS",
        help='Another cache, as it differs from the flags: q8_0, q8_0/q4_0 (K/V) or "int3 tail=512". Repeatable.',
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
    kinds = {
        "N": Annotated[int | None, option],
        "SHARE": Annotated[float | None, option],
        "": Annotated[bool | None, option],
    }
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
    _setting("window", "TOKENS", "Keep only the sinks and this many newest tokens."),
    _setting("refine", "SHARE", "Keep exact rows on the host, and read about this share again, such as 0.01."),
    _setting("vram", "SIZE", "Budget on the device, such as 6GiB.", unset="auto"),
    _setting("host", "SIZE", "Budget for pages that spill to host memory.", unset="auto"),
    _setting("max_tokens", "TOKENS", "Reserve memory at the start for this length, such as 128k."),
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


def candidates(settings: dict[str, Any], also: Iterable[str]) -> dict[str, dict[str, Any]]:
    """The flags' own settings, then those of each `--also`, by label. Each comes once."""
    base, found = Settings.parse(**settings), dict[Settings, tuple[str, dict[str, Any]]]()
    for changes in ({}, *map(changes_of, also)):
        parsed = Settings.parse(**settings | changes)
        others = [name for name in changes if name not in ("k", "v") and getattr(parsed, name) != getattr(base, name)]
        label = " ".join([layered.spell_pair(parsed.k, parsed.v), *(f"{name}={changes[name]}" for name in others)])
        found.setdefault(parsed, (label, settings | changes))
    return dict(found.values())


def changes_of(text: str) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    words = text.split()
    if words and "=" not in words[0]:
        k, slash, v = words.pop(0).partition("/")
        changes |= {"k": k, "v": v if slash else k}
    for name, _, value in (word.partition("=") for word in words):
        if not value or name == "audit":
            raise SettingsError(
                f"Cannot use --also {text!r}. Give FORMAT or K/V, then any settings but `audit` as name=value, "
                'as in "q8_0/q4_0 tail=512".'
            )
        changes[name.replace("-", "_")] = _typed(value)
    return changes


def _typed(value: str) -> Any:
    try:
        return json.loads(value.lower())  # numbers, true and false
    except (ValueError, RecursionError):
        return value
