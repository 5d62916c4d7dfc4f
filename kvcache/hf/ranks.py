"""A model that is split over processes by tensor parallelism. Each rank has a cache of its own, for its own heads."""

import math
import os
import re
from typing import Any

import torch
from torch import Tensor

from kvcache import files
from kvcache.errors import UnsupportedError
from kvcache.settings import Settings
from kvcache.store.tiers import spare_bytes

_OTHER_SPLITS = {"pp_size": "pipeline parallelism", "fsdp_size": "FSDP"}


def count(model: Any) -> int:
    return getattr(model, "tp_size", None) or 1


def is_split(model: Any) -> bool:
    return count(model) > 1


def check(model: Any) -> None:
    for field, name in _OTHER_SPLITS.items():
        if (getattr(getattr(model.config, "distributed_config", None), field, None) or 1) > 1:
            raise UnsupportedError(
                f"This model is split by {name}, which is not supported. Use tensor parallelism or a device_map."
            )


def local(tensor: Any) -> Tensor:
    """This rank's part of a `DTensor`. Any other tensor is its own."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def local_heads(model: Any, attention: Any, name: str, heads: int) -> int:
    """How many of its `heads` the projection `name` makes on this rank."""
    if not is_split(model) or (projection := getattr(attention, name, None)) is None or _gathers(model, projection):
        return heads
    weight = projection.weight
    placements = enumerate(getattr(weight, "placements", ()))
    parts = math.prod(weight.device_mesh.size(axis) for axis, placement in placements if placement.is_shard(0))
    if heads % parts:
        raise UnsupportedError(
            f"The {heads} heads of {name} cannot be divided among {parts} ranks. Use a number of ranks that divides it."
        )
    return heads // parts


def _gathers(model: Any, projection: Any) -> bool:
    """Whether the plan gives every rank the projection's whole output."""
    from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

    path = next(name for name, module in model.named_modules() if module is projection)
    style = model.tp_plan.get(path) or model.tp_plan.get(re.sub(r"\.\d+\.", ".*.", path))
    layout = getattr(ALL_PARALLEL_STYLES.get(style), "output_layouts", None)
    return layout is None or layout.is_replicate()


def own_path(model: Any, path: Any) -> Any:
    """This rank's file: run.jsonl becomes run.rank1.jsonl. A logger, a pipe or a device stays as it is."""
    if not is_split(model) or not isinstance(path, str | os.PathLike):
        return path
    if (file := files.expanded(path)).exists() and not file.is_file():
        return path
    return file.with_name(f"{file.stem}.rank{torch.distributed.get_rank()}{file.suffix}")


def own_settings(model: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings of this rank's cache."""
    if not is_split(model):
        return settings
    own = settings | {"audit": own_path(model, settings.get("audit"))}
    # Growth goes by what is free at the time. A reservation is one step, for which all would count the same bytes.
    if settings.get("max_tokens") and Settings.parse(host=settings.get("host")).host is None:
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", torch.distributed.get_world_size()))
        own["host"] = max(spare_bytes(torch.device("cpu")), 0) // neighbours
    return own
