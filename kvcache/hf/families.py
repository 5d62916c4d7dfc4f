"""The families of models whose attention kvcache has been checked against."""

from collections.abc import Callable
from typing import Any

from kvcache.errors import UnsupportedError
from kvcache.hf import foreign

Windows = list[int | None]


def _no_layer_slides(config: Any) -> Windows:
    return [None] * config.num_hidden_layers


def _all_layers_alike(config: Any) -> Windows:
    return [config.sliding_window] * config.num_hidden_layers


def _by_layer_type(config: Any) -> Windows:
    foreign_kinds = set(config.layer_types) - foreign.PLAIN_LAYERS
    if foreign_kinds:
        raise UnsupportedError(
            f"Layers of the type {min(foreign_kinds)} are not supported in a {config.model_type} model. "
            "Use transformers' own cache."
        )
    return [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]


# Each family's own rule for its windows. A config cannot tell: checkpoints carry fields that their model ignores.
WINDOWS: dict[str, Callable[[Any], Windows]] = {
    "cohere": _no_layer_slides,
    "deepseek_v2": _no_layer_slides,
    "deepseek_v3": _no_layer_slides,
    "gemma": _no_layer_slides,
    "gemma2": _by_layer_type,
    "gemma3_text": _by_layer_type,
    "gemma4_text": _by_layer_type,
    "gemma4_unified_text": _by_layer_type,
    "gpt_oss": _by_layer_type,
    "granite": _no_layer_slides,
    "llama": _no_layer_slides,
    "ministral": _by_layer_type,
    "ministral3": _all_layers_alike,
    "mistral": _all_layers_alike,
    "mixtral": _all_layers_alike,
    "olmo2": _no_layer_slides,
    "phi3": _all_layers_alike,
    "qwen2": _by_layer_type,
    "qwen2_moe": _by_layer_type,
    "qwen3": _by_layer_type,
    "qwen3_5_moe_text": _no_layer_slides,
    "qwen3_5_text": _no_layer_slides,
    "qwen3_moe": _all_layers_alike,
    "qwen3_next": _no_layer_slides,
    "smollm3": _by_layer_type,
    "starcoder2": _all_layers_alike,
}
# Multimodal models, each with one of those inside.
WRAPPERS = ("gemma3", "gemma4", "gemma4_unified", "mistral3", "qwen3_5", "qwen3_5_moe")
FAMILIES = sorted((*WINDOWS, *WRAPPERS))


def supported(config: Any) -> bool:
    return config.model_type in FAMILIES and config.get_text_config(decoder=True).model_type in WINDOWS


def check_family(config: Any) -> None:
    if not supported(config):
        text = config.get_text_config(decoder=True)
        name = text.model_type if config.model_type in WRAPPERS else config.model_type
        cause = foreign.peculiarity(config, text)
        raise UnsupportedError(
            f"Models of type {name!r} are not supported: kvcache has not been checked against their attention"
            f"{f', and this one is unusual: {cause}' if cause else ''}. "
            f"Use transformers' own cache, or a model of one of these types: {', '.join(FAMILIES)}."
        )
