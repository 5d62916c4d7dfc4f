"""Which models can be attached, and their geometry."""

import itertools
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel

from kvcache.errors import UnsupportedError
from kvcache.geometry import Geometry

Windows = list[int | None]


def _no_layer_slides(config: Any) -> Windows:
    return [None] * config.num_hidden_layers


def _all_layers_alike(config: Any) -> Windows:
    return [config.sliding_window] * config.num_hidden_layers


def _by_layer_type(config: Any) -> Windows:
    return [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]


# Each family's own rule for its windows. A config cannot tell: checkpoints carry fields that their model ignores.
FAMILIES: dict[str, Callable[[Any], Windows]] = {
    "cohere": _no_layer_slides,
    "gemma": _no_layer_slides,
    "granite": _no_layer_slides,
    "llama": _no_layer_slides,
    "ministral": _by_layer_type,
    "mistral": _all_layers_alike,
    "mixtral": _all_layers_alike,
    "olmo2": _no_layer_slides,
    "phi3": _all_layers_alike,
    "qwen2": _by_layer_type,
    "qwen2_moe": _by_layer_type,
    "qwen3": _by_layer_type,
    "qwen3_5": _no_layer_slides,
    "qwen3_5_moe": _no_layer_slides,
    "qwen3_5_moe_text": _no_layer_slides,
    "qwen3_5_text": _no_layer_slides,
    "qwen3_moe": _all_layers_alike,
    "qwen3_next": _no_layer_slides,
    "smollm3": _by_layer_type,
    "starcoder2": _all_layers_alike,
}


def check_family(config: Any) -> None:
    if config.model_type not in FAMILIES:
        raise UnsupportedError(
            f"Models of type {config.model_type!r} are not supported: kvcache has not been checked against their "
            f"attention. Use transformers' own cache, or a model of one of these types: {', '.join(FAMILIES)}."
        )


def text_config(model: Any) -> Any:
    """The language model's config, which a multimodal model nests in its own."""
    return model.config.get_text_config(decoder=True)


def decoder(model: Any) -> Any:
    """The stack of the language model's layers."""
    return getattr(model.base_model, "language_model", model.base_model)


def layers(model: Any) -> list[Any]:
    return list(decoder(model).layers[: text_config(model).num_hidden_layers])


def attention_modules(model: Any) -> list[Any]:
    return [layer.self_attn for layer in layers(model) if hasattr(layer, "self_attn")]


def cache_layers(model: Any) -> list[int | None]:
    """Each layer's index in the `KVCache`. None for one that stores no keys: it is recurrent, or reads another's."""
    indices = itertools.count()
    return [next(indices) if _stores_keys(layer) else None for layer in layers(model)]


def _stores_keys(layer: Any) -> bool:
    return hasattr(layer, "self_attn") and not getattr(layer.self_attn, "is_kv_shared_layer", False)


def trained_length(config: Any) -> Any:
    """In tokens. Every family in `FAMILIES` has one; for another it may be None."""
    config = config.get_text_config(decoder=True)
    length, rope = getattr(config, "max_position_embeddings", None), getattr(config, "rope_parameters", None) or {}
    if length and rope.get("rope_type") == "yarn":  # its users add the scaling, and leave the length as it was
        return max(length, int((rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or length)))
    return length


def geometry_of(model: Any) -> dict[str, Any]:
    """The keywords of a `KVCache` for this model, or an error if it cannot have one."""
    if not isinstance(model, PreTrainedModel):
        raise UnsupportedError(
            f"attach takes a transformers model, not {type(model).__name__}. If this wraps one, pass the model inside."
        )
    check_family(model.config)
    check_attention(model)
    _check_placement(model)
    placement = {"weight_bytes": weight_bytes(layers(model)[0]), "dtype": model.dtype, "device": model.device}
    return shape_of(model)._asdict() | placement


def shape_of(model: Any) -> Geometry:
    """For a model of one of `FAMILIES`. It needs no weights."""
    config = text_config(model)
    storing = [index for index, stored in enumerate(cache_layers(model)) if stored is not None]
    stack, windows = layers(model), FAMILIES[config.model_type](config)
    return Geometry(
        layers=len(storing),
        q_heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=[stack[index].self_attn.head_dim for index in storing],
        sliding_window=[windows[index] for index in storing],
    )


def weight_bytes(module: Any) -> int:
    """Buffers count too, as GPTQ and AWQ keep their packed weights in them."""
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def check_attention(model: Any) -> None:
    _check_stock(model.base_model)
    for module in attention_modules(model):
        _check_stock(module)
        if not (module.is_causal and getattr(text_config(model), "is_causal", True)):
            raise UnsupportedError(
                "This model attends in both directions, and kvcache is causal. Run it with no cache."
            )


def _check_stock(module: Any) -> None:
    if not type(module).__module__.startswith("transformers.models."):
        raise UnsupportedError(
            f"{type(module).__name__} is custom code, whose attention kvcache cannot vouch for. "
            "Load the model with transformers' own classes (trust_remote_code=False)."
        )


def _check_placement(model: Any) -> None:
    devices = {str(parameter.device) for parameter in model.parameters()}
    if "meta" in devices:
        problem = "Some of this model's weights are offloaded or not loaded"
    elif len(devices) > 1:
        problem = f"This model is spread over several devices ({', '.join(sorted(devices))})"
    elif (getattr(model, "tp_size", None) or 1) > 1:
        problem = "This model is split by tensor parallelism"
    else:
        return
    raise UnsupportedError(f"{problem}, and a cache serves one device. Load the whole model on one device.")
