"""The keywords that `KVCache` and `attach` share, checked in one place."""

import os
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, Self

from kvcache import layered
from kvcache.errors import SettingsError, unknown
from kvcache.sizes import parse_budget, parse_tokens, whole
from kvcache.tactics import TACTICS


@dataclass(frozen=True)
class Settings:
    """Settings in their canonical form. `docs/settings.md` gives their meanings."""

    k: layered.Names = "nl4"
    v: layered.Names = "int4"
    tail: int = 128
    sinks: int = 4
    rollback: int = 32
    window: int | None = None
    refine: float | None = None
    vram: int | None = None  # None is "auto"
    host: int | None = None
    max_tokens: int | None = None
    vram_cells: int | None = None
    tactic: str = "auto"
    batch_invariant: bool = False
    allow_generic: bool = False
    audit: Any = None  # a path, or a structlog logger

    @classmethod
    def parse(cls, /, **given: Any) -> Self:
        """Settings from a user's keywords. None stands for the default."""
        names = [field.name for field in fields(cls)]
        for name in given.keys() - names:
            raise unknown("setting", name, names)
        given = {name: _canonical(name, value) for name, value in given.items() if value is not None}
        given.setdefault("allow_generic", switched_on("KVCACHE_ALLOW_GENERIC"))
        return cls(**given)

    def as_json(self) -> dict[str, Any]:
        """For the audit log, which has no need of its own path."""
        values = {name: value for name, value in vars(self).items() if name != "audit"}
        values |= {name: list(values[name]) for name in ("k", "v") if not isinstance(values[name], str)}
        return values | {name: "auto" for name in ("vram", "host") if values[name] is None}


def switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "yes", "on")


def _canonical(name: str, value: Any) -> Any:
    match name:
        case "k" | "v":
            return layered.parse(value)
        case "vram" | "host":
            return parse_budget(name, value)
        case "window" | "max_tokens":
            return parse_tokens(name, value) if isinstance(value, str) else whole(name, value, least=1)
        case "refine":
            if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
                raise SettingsError(f"refine must be a share from 0 to 1, such as 0.01, not {value!r}.")
            return float(value) or None
        case "tactic":
            if value not in ("auto", *TACTICS):
                raise unknown("tactic", value, ("auto", *TACTICS))
            return value
        case "allow_generic" | "batch_invariant":
            if not isinstance(value, bool):
                raise SettingsError(f"{name} must be True or False, not {value!r}.")
            return value
        case "audit":
            if not isinstance(value, str | os.PathLike) and not hasattr(value, "bind"):
                raise SettingsError(f"audit must be a path or a structlog logger, not {type(value).__name__}.")
            return value
        case _:
            return whole(name, value)
