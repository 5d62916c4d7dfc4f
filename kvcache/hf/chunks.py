"""Cutting a pass's keywords into parts, and joining the parts' outputs into the one that the whole would give."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

CHUNK = 4096  # tokens. It bounds the model's activations, and as it shapes the bits it never follows a budget.

_FOR_EACH_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids")
_OUTPUTS = ("logits", "last_hidden_state", "hidden_states")


def columns(given: dict[str, Any], part: slice) -> dict[str, Any]:
    cut = {name: given[name][:, part] for name in _FOR_EACH_TOKEN if given.get(name) is not None}
    return given | cut | {"position_ids": given["position_ids"][..., part]}


def rows(given: dict[str, Any], part: list[int]) -> dict[str, Any]:
    cut = {name: given[name][part] for name in _FOR_EACH_TOKEN if given.get(name) is not None}
    positions = given["position_ids"]
    return given | cut | {"position_ids": positions if positions.shape[-2] == 1 else positions[..., part, :]}


def repeated(output: Any, sources: list[int]) -> Any:
    """The output, with row `sources[i]` as row `i`."""
    fields = {name: tree_map(lambda each: each[sources], output[name]) for name in _OUTPUTS if name in output}
    return dataclasses.replace(output, **fields)


def splits(model: Any, given: dict[str, Any]) -> bool:
    """A classifier's head pools the whole sequence, and a 2-D `logits_to_keep` picks from all of it."""
    return (model is model.base_model or model.can_generate()) and getattr(given.get("logits_to_keep"), "ndim", 0) < 2


def run(model: Any, each: Callable[[dict[str, Any], slice], Any], given: dict[str, Any], count: int, size: int) -> Any:
    """Calls `each` with the keywords and the columns of every chunk."""
    keep = given.get("logits_to_keep", 0)
    wanted = torch.arange(count)[keep.cpu() if isinstance(keep, Tensor) else slice(-keep, None)]
    needed, order = wanted.unique(return_inverse=True)
    common = {name: value for name, value in given.items() if name not in ("labels", "cache_position")}
    fields: dict[str, list[Any]] = {}
    for start in range(0, count, size):
        part = slice(start, min(start + size, count))
        here = needed[(part.start <= needed) & (needed < part.stop)] - start
        options = columns(common, part) | {"return_dict": True}
        if "logits_to_keep" in given:  # 0 would mean all; a number lets a model skip more work than indices do
            options["logits_to_keep"] = here if isinstance(keep, Tensor) else max(len(here), 1)
        output = each(options, part)
        for name in _OUTPUTS:
            if name in output:
                fields.setdefault(name, []).append(output[name][:, : len(here)] if name == "logits" else output[name])
    joined = {name: tree_map(lambda *parts: torch.cat(parts, 1), *values) for name, values in fields.items()}
    if isinstance(keep, Tensor):
        joined["logits"] = joined["logits"][:, order]
    if (labels := given.get("labels")) is not None:
        logits, items = joined["logits"], given.get("num_items_in_batch")
        joined["loss"] = model.loss_function(logits, labels, vocab_size=logits.shape[-1], num_items_in_batch=items)
    output = dataclasses.replace(output, **joined)
    as_dict = given.get("return_dict")
    return output if (model.config.return_dict if as_dict is None else as_dict) else output.to_tuple()
