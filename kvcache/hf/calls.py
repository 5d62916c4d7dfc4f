"""A model's `forward` and `generate`, when they are given an attached cache. All arguments come by name."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvcache.errors import InputError, UnsupportedError, announce
from kvcache.hf import attention, models, step, transcript
from kvcache.hf.cache import AttachedCache, refuse_rows

# Options that leave attention alone. `forward` passes any keyword on to it, so others could change what it means.
_HARMLESS = frozenset(
    {
        "attention_mask",
        "cache_position",
        "input_ids",
        "inputs_embeds",
        "is_causal",
        "labels",
        "logits_to_keep",
        "num_items_in_batch",
        "output_hidden_states",
        "position_ids",
        "return_dict",
        "token_type_ids",
        "use_cache",
    }
)


@torch.compiler.disable
def forward(model: Any, cache: AttachedCache, call: Callable[..., Any], given: dict[str, Any]) -> Any:
    _check_options(model.config, given)
    tokens, mask = _tokens(given), given.get("attention_mask")
    if tokens is None or tokens.ndim < 2 or not tokens.numel():
        raise InputError("Give input_ids, [batch, tokens], or inputs_embeds, with at least one token.")
    cache.fit(len(tokens))
    past = cache.transcript
    transcript.check_mask(past, tokens.shape[1], mask)
    new = transcript.of(tokens, mask)
    if (positions := given.get("position_ids")) is not None:
        transcript.check_positions(past, new, positions)
    whole = np.concatenate([past, new], axis=1)
    _check_windows(model.config, cache, whole)

    real = new != transcript.PADDING
    padding = None if real.all() else torch.from_numpy(real)
    if positions is None:
        positions = torch.arange(past.shape[1], whole.shape[1], device=tokens.device)[None]
    masks: Any = attention.NO_MASK
    if any(cache.is_linear):
        shown = None if padding is None else padding.to(tokens.device)
        masks = {"full_attention": masks, "linear_attention": shown}
    with cache.kv.atomic(tokens=new.shape[1]):
        cache.transcript = whole
        return step.run(model, cache, call, given | {"attention_mask": masks, "position_ids": positions}, padding)


def generate(model: Any, cache: AttachedCache, call: Callable[..., Any], given: dict[str, Any]) -> Any:
    if (_generation_option(model, given, "num_beams") or 1) > 1:
        refuse_rows("Beam search")
    prompt, mask = _tokens(given), given.get("attention_mask")
    # A mask that is wider than the tokens is transformers' way of saying that only the new ones are given.
    if cache.length and prompt is not None and (mask is None or mask.shape == prompt.shape[:2]):
        transcript.check_prompt(cache.transcript, transcript.of(prompt, mask))
    return call(**given)


def _tokens(given: dict[str, Any]) -> Tensor | None:
    return next((given[name] for name in ("inputs_embeds", "input_ids", "inputs") if given.get(name) is not None), None)


def _generation_option(model: Any, given: dict[str, Any], name: str) -> Any:
    configs = given.get("generation_config"), model.generation_config
    values = given.get(name), *(getattr(config, name, None) for config in configs)
    return next((value for value in values if value is not None), None)


def _check_options(config: Any, given: dict[str, Any]) -> None:
    outputs = {name: getattr(config, name, None) for name in ("output_attentions", "output_router_logits")}
    for name, value in (outputs | given).items():
        if name not in _HARMLESS and value is not None and value is not False:
            raise UnsupportedError(
                f"`{name}` is not supported with kvcache's attention. Turn it off, or use transformers' own cache."
            )
    for name in ("use_cache", "is_causal"):
        if given.get(name) is False:
            raise UnsupportedError(f"{name}=False does not go with an attached cache. Pass {name}=True, or no cache.")


def _check_windows(config: Any, cache: AttachedCache, whole: np.ndarray) -> None:
    if cache.sliding_window and whole.shape[1] > cache.sliding_window:
        transcript.check_gaps(whole, cache.sliding_window)
    if cache.kv.settings.window and whole.shape[1] > (trained := models.trained_length(config)):
        announce(
            f"The sequence has passed the {trained:,} tokens that this model was trained on. `window` bounds memory, "
            "but positions keep counting, so the text may get worse. Reset the cache to start from position 0."
        )
