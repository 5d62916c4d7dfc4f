"""`kvcache formats`."""

import json
from typing import Annotated, Any

import typer

from kvcache.cli import terminal
from kvcache.formats import FORMATS, Format
from kvcache.formats.layout import PageLayout
from kvcache.kernels import support
from kvcache.settings import Settings
from kvcache.tables import table

_SCHEMA = 1
_LARGEST_HEAD = 4096


def formats(
    head_dim: Annotated[int, typer.Option(metavar="N", min=1, max=_LARGEST_HEAD, help="The head size.")] = 128,
    as_json: Annotated[bool, typer.Option("--json", help="Print the list as JSON.")] = False,
) -> None:
    """List the formats, the bits that a value takes in each, and the routes that read it."""
    entries = sorted((_entry(each, head_dim) for each in FORMATS.values()), key=lambda entry: -entry["bits"])
    default = {"k": Settings.k, "v": Settings.v}
    if as_json:
        answer = {"schema": _SCHEMA, "head_dim": head_dim, "default": default, "formats": entries}
        terminal.write(f"{json.dumps(answer, indent=2)}\n")
        return
    rows = [
        (entry["name"], *(f"{entry[bits]:.2f}" for bits in ("k_bits", "v_bits", "bits")), ", ".join(entry["routes"]))
        for entry in entries
    ]
    lines = [
        *table("<>>><", [("Format", "as K", "as V", "as both", "routes"), *rows]),
        "",
        f"Bits a value at head size {head_dim}, with scales, statistics and each page's trailer.",
        f"A mixed pair takes the mean of its K's and its V's. The default is K {Settings.k}, V {Settings.v}.",
    ]
    terminal.write("\n".join(lines) + "\n")


def _entry(entry: Format, head_dim: int) -> dict[str, Any]:
    layout = PageLayout.of(entry, entry, head_dim, head_dim)
    k, v = layout.k.bits_a_value, layout.v.bits_a_value
    routes = [route for route in (*support.NATIVE_FORMATS, "generic") if not support.unread(route, *[entry.name] * 2)]
    return {"name": entry.name, "k_bits": k, "v_bits": v, "bits": (k + v) / 2, "routes": routes}
