"""The RoPE types whose frequencies depend on the furthest position of a pass: "dynamic" and "longrope"."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from kvcache.hf import models

MIXED = -1  # the stretch of keys that were rotated in several ways


class Scaling(NamedTuple):
    """A pass's *reach* is its furthest position plus one. Passes of equal *stretch* rotate their keys alike."""

    switches: list[int]  # longrope has other frequencies past these reaches
    slides: list[int]  # dynamic has new ones for each reach past these

    @classmethod
    def of(cls, config: Any) -> Self | None:
        given = getattr(config, "rope_parameters", None) or {}
        kinds = [each for each in (given, *given.values()) if isinstance(each, dict)]  # one, or one a layer type
        switches = [each["original_max_position_embeddings"] for each in kinds if each.get("rope_type") == "longrope"]
        slides = [config.max_position_embeddings for each in kinds if "dynamic" in each.get("rope_type", "")]
        return cls(switches, slides) if switches or slides else None

    def stretch(self, reach: int) -> int:
        return sum(reach > limit for limit in self.switches) + sum(max(reach - limit, 0) for limit in self.slides)


@contextmanager
def reaching(model: Any, reach: int) -> Iterator[None]:
    """Gives this thread's passes the frequencies of one that reaches so far, by showing RoPE one more position."""
    rotary, thread = models.decoder(model).rotary_emb, threading.get_ident()

    def longer(positions: Tensor) -> Tensor:
        return torch.nn.functional.pad(positions, (0, 1), value=reach - 1)

    def before(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if threading.get_ident() != thread:
            return None
        if "position_ids" in kwargs:
            return args, kwargs | {"position_ids": longer(kwargs["position_ids"])}
        return (args[0], longer(args[1]), *args[2:]), kwargs

    def after(_: Any, args: tuple[Any, ...], angles: Any) -> Any:
        return tree_map(lambda each: each[..., :-1, :], angles) if threading.get_ident() == thread else None

    with rotary.register_forward_pre_hook(before, with_kwargs=True), rotary.register_forward_hook(after):
        yield
