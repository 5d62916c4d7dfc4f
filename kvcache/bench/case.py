"""One comparison, as data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvcache.audit.words import short_count


class Model(NamedTuple):
    """The sizes of a Llama-like model. By default, those of Llama-3.1-8B."""

    q_heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    layers: int = 32
    hidden: int = 4096
    mlp: int = 14_336
    vocabulary: int = 128_256
    name: str = ""

    @property
    def layer_bytes(self) -> int:
        """One layer's weights, in 16 bits."""
        return 2 * self.hidden * (2 * (self.q_heads + self.kv_heads) * self.head_dim + 3 * self.mlp)

    @property
    def weight_bytes(self) -> int:
        """All that a token reads. The output layer is also the embedding."""
        return self.layers * self.layer_bytes + 2 * self.vocabulary * self.hidden


LLAMA = Model()
SMOL = Model(9, 3, 64, 30, 576, 1536, 49_152, "SmolLM2-135M")


@dataclass(frozen=True)
class Case:
    measure: str  # the module and function, in this package, that times it
    tokens: int = 0  # in the longest row
    new: int = 1  # tokens in a step
    model: Model = LLAMA
    batch: int = 1
    ragged: bool = False  # whether the rows' lengths fall evenly, to `tokens / batch`
    dtype: str = ""  # by default bfloat16, or float16 on a GPU that lacks it
    spilled: float | None = None  # the share of `tokens` that is on the host. At 0, the next page spills.
    settings: Mapping[str, Any] = field(default_factory=dict)
    peers: tuple[str, ...] = ()  # where its measure has a choice
    quick: bool = False  # whether the default run has it
    needs_gpu: bool = False
    alone: bool = False  # whether it needs a process of its own

    @property
    def lengths(self) -> list[int]:
        return [self.tokens - self.ragged * row * self.tokens // self.batch for row in range(self.batch)]

    @property
    def keywords(self) -> dict[str, Any]:
        """For `KVCache` or `attach`."""
        cells = {} if self.spilled is None else {"vram_cells": round(self.tokens * (1 - self.spilled))}
        return {**cells, **self.settings}

    def __str__(self) -> str:
        """Its measure, and all that is not as usual."""
        model, settings = self.model, dict(self.settings)
        if "k" in settings and settings["k"] == settings.get("v"):
            settings[settings.pop("k")] = bool(settings.pop("v"))
        parts = [
            self.measure.partition(".")[2].replace("_", " ") + f" {short_count(self.tokens)}" * (self.tokens > 0),
            f"{short_count(self.new)} new" * (self.new > 1),
            model.name or f"{model.q_heads}/{model.kv_heads} heads of {model.head_dim}" * (model[:3] != LLAMA[:3]),
            f"{model.layers} layers" * (model.layers != LLAMA.layers and not model.name),
            f"batch {self.batch}" * (self.batch > 1),
            "ragged" * self.ragged,
            f"in {self.dtype}" * bool(self.dtype),
            "" if self.spilled is None else f"{self.spilled:.0%} spilled",
            *(name if value is True else f"{name}={value}" for name, value in settings.items()),
        ]
        return ", ".join(filter(None, parts))
