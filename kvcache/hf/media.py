"""A multimodal model, used for text alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from kvcache.errors import UnsupportedError
from kvcache.hf import families, models

_MEDIA = ("pixel_values", "pixel_values_videos", "input_features", "mm_encoder_outputs")
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # 0 for text. Processors give them for any prompt.


@contextmanager
def text_only(model: Any, given: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A call's arguments without those that are about other media, or an error if it has any."""
    if model.config.model_type not in families.WRAPPERS:
        yield given
        return
    for name in _MEDIA:
        if given.get(name) is not None and len(given[name]):
            _refuse(model, name)
    for name in _TOKEN_TYPES:
        if given.get(name) is not None and given[name].any():
            _refuse(model, name)
    # Qwen3.5 keeps on itself how far the last call's images moved the positions, and moves those of any warm cache.
    state = vars(model.base_model)
    kept = {name: state[name] for name in state.keys() & {"rope_deltas"}}
    try:
        state |= dict.fromkeys(kept)
        yield {name: value for name, value in given.items() if name not in _MEDIA + _TOKEN_TYPES}
    finally:
        state |= kept


def _refuse(model: Any, name: str) -> NoReturn:
    vision = getattr(models.text_config(model), "use_bidirectional_attention", None) == "vision"
    if vision or model.config.model_type == "gemma3":
        reason = "an image's tokens attend to each other in both directions, and kvcache is causal"
    else:
        reason = "the cache knows a prompt by its token ids, which are the same for any image or sound"
    raise UnsupportedError(
        f"`{name}` brings more than text, which is not supported: {reason}. Use transformers' own cache."
    )
