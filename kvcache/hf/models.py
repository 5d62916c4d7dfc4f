"""A model's layers, and the geometry of its cache."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedModel

from kvcache.errors import UnsupportedError
from kvcache.geometry import Geometry
from kvcache.hf import devices, families, latent, ranks, weights

CACHE_KEYWORDS = ("cache", "past_key_values")  # transformers renamed it


def cache_keyword(model: Any) -> str:
    """The name under which this release passes the model its cache."""
    known = inspect.signature(type(model.base_model).forward).parameters
    return next(keyword for keyword in CACHE_KEYWORDS if keyword in known)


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


def recurrent_modules(model: Any) -> dict[int, Any]:
    """By the number of their layer."""
    return {index: layer.linear_attn for index, layer in enumerate(layers(model)) if hasattr(layer, "linear_attn")}


def cache_layers(model: Any) -> list[int | None]:
    """Each layer's index in the `KVCache`. None for one that stores no keys: it is recurrent, or reads another's."""
    indices = itertools.count()
    return [next(indices) if _stores_keys(getattr(layer, "self_attn", None)) else None for layer in layers(model)]


def early_readers(model: Any) -> Iterator[Any]:
    """The attention modules whose keys a later one reads too. A layer that shares keys takes the newest of its type."""
    previous: dict[str | None, Any] = {}
    for module in attention_modules(model):
        kind = getattr(module, "layer_type", None)
        if _sharing(module) and kind in previous:
            yield previous[kind]
        previous[kind] = module


def _sharing(module: Any) -> bool:
    return getattr(module, "is_kv_shared_layer", False)


def _stores_keys(module: Any) -> bool:
    return module is not None and not _sharing(module)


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
    families.check_family(model.config)
    ranks.check(model)
    check_attention(model)
    shape = shape_of(model)
    device = devices.find(model, list(filter(_stores_keys, attention_modules(model))))
    for module in filter(latent.used_by, attention_modules(model)):
        latent.check(module)
    weight_bytes = weights.read_by_a_token(layers(model), text_config(model)) // shape.layers
    return shape._asdict() | {"weight_bytes": weight_bytes, "dtype": decoder(model).dtype, "device": device}


def shape_of(model: Any) -> Geometry:
    """For a model of one of `FAMILIES`, as this process runs it. It needs no weights."""
    config = text_config(model)
    windows = families.WINDOWS[config.model_type](config)
    rows = [
        (*_heads(model, module), windows[module.layer_idx]) for module in filter(_stores_keys, attention_modules(model))
    ]
    if not rows:
        raise UnsupportedError("No layer of this model stores keys and values. Use transformers' own cache.")
    q_heads, kv_heads, head_dim, v_head_dim, sliding_window = map(list, zip(*rows, strict=True))
    return Geometry(len(rows), q_heads, kv_heads, head_dim, v_head_dim, sliding_window)


def _heads(model: Any, module: Any) -> tuple[int, int, int, int]:
    """The numbers of query and KV heads, and the sizes of a key and a value."""
    heads = text_config(model).num_attention_heads
    if latent.used_by(module):
        return ranks.local_heads(model, module, "kv_b_proj", heads), 1, *latent.sizes(module)
    q_heads = ranks.local_heads(model, module, "q_proj", heads)
    kv_heads = ranks.local_heads(model, module, "k_proj", heads // module.num_key_value_groups)
    return q_heads, kv_heads, module.head_dim, module.head_dim


def check_attention(model: Any) -> None:
    for module in (model.base_model, decoder(model)):
        _check_stock(module)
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
