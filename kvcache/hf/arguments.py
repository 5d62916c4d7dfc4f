"""The keywords of a forward pass, and the checks that it carries on from what the cache holds."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvcache.errors import InputError, UnsupportedError
from kvcache.hf import attention, transcript
from kvcache.hf.cache import AttachedCache

# Options that leave attention alone. `forward` passes any keyword on to it, so others could change what it means.
_HARMLESS = attention.PASSED_DOWN | {"attention_mask", "input_ids", "inputs_embeds", "is_causal"}


def tokens(given: dict[str, Any]) -> Any:
    """The ids or the embeddings, or None."""
    return next((given[name] for name in ("inputs_embeds", "input_ids", "inputs") if given.get(name) is not None), None)


def check(config: Any, given: dict[str, Any]) -> None:
    """All that can be checked without the cache."""
    outputs = {name: getattr(config, name, None) for name in ("output_attentions", "output_router_logits")}
    for name, value in (outputs | given).items():
        if name not in _HARMLESS and value is not None and value is not False:
            raise UnsupportedError(
                f"`{name}` is not supported with kvcache's attention. Turn it off, or use transformers' own cache."
            )
    for name in ("use_cache", "is_causal"):
        if given.get(name) is False:
            raise UnsupportedError(f"{name}=False does not go with an attached cache. Pass {name}=True, or no cache.")
    new, mask = tokens(given), given.get("attention_mask")
    if new is None or new.ndim < 2 or not new.numel():
        raise InputError("Give input_ids, [batch, tokens], or inputs_embeds, with at least one token.")
    if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
        raise UnsupportedError(
            "Custom 4-D attention masks are not supported. Pass a [batch, tokens] mask that is 0 on padding."
        )
    if mask is not None and (len(mask) != len(new) or mask.shape[1] < new.shape[1]):
        raise InputError(f"attention_mask has shape {list(mask.shape)}, and must cover {list(new.shape[:2])} tokens.")


def following(cache: AttachedCache, given: dict[str, Any]) -> tuple[dict[str, Any], np.ndarray | Tensor]:
    """For tokens that follow the cached ones: the keywords with their positions, and their transcript."""
    new, mask, positions = tokens(given), given.get("attention_mask"), given.get("position_ids")
    (batch, count), seen = new.shape[:2], cache.length
    if batch != cache.batch_size:
        if seen:
            raise UnsupportedError(
                f"The cache holds a batch of {cache.batch_size}, and this call has {batch} rows. "
                "Call cache.select(rows) or cache.reset() first."
            )
        cache.select([0] * batch)
    past = seen if mask is None else mask.shape[1] - count
    if positions is None:
        given = given | {"position_ids": torch.arange(past, past + count, device=new.device)[None]}
        if mask is None and new.ndim == 2 and not (seen and cache.ids.padded):
            return given, new  # there is nothing to check, so nothing waits for the device
    held = cache.kv.positions.cpu().numpy()
    if (held != (seen if mask is None else mask[:, :past].count_nonzero(1).cpu().numpy())).any():
        raise UnsupportedError(
            f"attention_mask must cover the {seen} cached tokens and the {count} new ones. This one hides a cached "
            "token or shows cached padding, and kvcache can do neither. Extend the mask that those tokens came with, "
            "or call cache.reset()."
        )
    return given, transcript.of(new, mask, given["position_ids"], held)


def reach(cache: AttachedCache, given: dict[str, Any]) -> int:
    """As `rope.Scaling` has it. It waits for the device, so it is 0 for a model that has no use for it."""
    return int(given["position_ids"].max()) + 1 if cache.scaling else 0
