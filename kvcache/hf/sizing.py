"""A model as a dry run sees it, from its config alone. It is built on the meta device, where weights take no memory."""

import copy
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
import transformers

from kvcache.dryrun.model import Model
from kvcache.errors import InputError, UnsupportedError, summary
from kvcache.geometry import DTYPES, Geometry
from kvcache.hf import configs, families, foreign, latent, models, weights
from kvcache.sizes import describe as size
from kvcache.sizes import whole

_MOST_LAYERS = 2048  # each takes time to build, even with no weights


def describe(source: Any, dtype: torch.dtype | None) -> Model:
    """`source` is a hub name, a folder, a file or a transformers config. With no `dtype`, it has the model's own."""
    if isinstance(source, transformers.PreTrainedConfig):
        name, config, notes = source.name_or_path or f"A {source.model_type} model", copy.deepcopy(source), list[str]()
    elif isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        config, notes = configs.read(name)
    else:
        raise InputError(
            "plan takes a hub name, a folder, a config file, a transformers config (such as model.config) or a dict "
            f"of geometry, not {type(source).__name__}."
        )
    if (dtype := dtype or _own_dtype(config)) is None:
        dtype = torch.bfloat16
        notes.append("The config names no dtype that a cache takes, so bfloat16 is assumed. --dtype sets it.")
    model = _sized(name, config, dtype)
    return replace(model, notes=(*notes, *model.notes))


def _own_dtype(config: Any) -> torch.dtype | None:
    return next((each.dtype for each in (config, config.get_text_config(decoder=True)) if each.dtype in DTYPES), None)


def _sized(name: str, config: Any, dtype: torch.dtype) -> Model:
    text = config.get_text_config(decoder=True)
    if not families.supported(config):
        foreign.check_plain_attention(config, text)
    if type(config) is transformers.PreTrainedConfig:
        note = "transformers does not know this model type, so the config's fields are taken at their word."
        trained = models.trained_length(text)
        return Model(name, foreign.geometry(text, None), dtype, 0, None, trained, _refusal(config, None), (note,))
    skeleton = _skeleton(name, config, dtype)
    layers = _layers(skeleton, text)
    geometry = models.shape_of(skeleton) if families.supported(config) else foreign.geometry(text, layers)
    read, total, notes = weights.count(skeleton, layers, getattr(config, "quantization_config", None))
    if families.supported(config):
        notes += tuple(_caveats(skeleton, geometry))
    trained = models.trained_length(text)
    return Model(name, geometry, dtype, read // geometry.layers, total, trained, _refusal(config, skeleton), notes)


def _caveats(skeleton: Any, geometry: Geometry) -> Iterator[str]:
    layers, modules = models.layers(skeleton), models.attention_modules(skeleton)
    if recurrent := models.recurrent_modules(skeleton).values():
        state = sum(_state_bytes(module, skeleton.dtype) for module in recurrent)
        yield (
            f"{len(recurrent)} of the {len(layers)} layers are recurrent. Their state takes {size(state)} a row at "
            "any length, beside the cache and its budget."
        )
    if sharing := len(modules) - geometry.layers:
        yield f"{sharing} of the {len(layers)} layers read another's keys. They take no memory, but add to the time."
    if latent.used_by(modules[0]):
        key, value = latent.sizes(modules[0])
        yield (
            "This model caches a latent vector, which serves as both key and value. transformers' own cache holds it "
            f"once, and takes {key / (key + value):.0%} of the 16-bit figure."
        )


def _state_bytes(module: Any, dtype: torch.dtype) -> int:
    """A gated delta net keeps its convolution's inputs, and a float32 matrix for each head."""
    matrices = module.num_v_heads * module.head_k_dim * module.head_v_dim
    return module.conv_dim * module.conv_kernel_size * dtype.itemsize + 4 * matrices


def _skeleton(name: str, config: Any, dtype: torch.dtype) -> Any:
    layers = config.get_text_config(decoder=True).num_hidden_layers
    whole(f"In {name}, num_hidden_layers", layers, error=InputError, most=_MOST_LAYERS)
    multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    maker: Any = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    try:
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            return maker.from_config(config, dtype=dtype, attn_implementation="eager", trust_remote_code=False)
    except Exception as error:  # whatever the model's own code raises
        raise InputError(f"transformers cannot build a language model from {name}: {summary(error)}") from None


def _layers(skeleton: Any, text: Any) -> list[Any]:
    lists: Iterable[Any] = (each for each in skeleton.get_decoder().modules() if isinstance(each, torch.nn.ModuleList))
    return list(next((each for each in lists if len(each) == text.num_hidden_layers), ()))


def _refusal(config: Any, skeleton: Any) -> str:
    try:
        families.check_family(config)
        models.check_attention(skeleton)
        if latent.used_by(models.attention_modules(skeleton)[0]):
            latent.check_quantization(getattr(config, "quantization_config", None))
    except UnsupportedError as error:
        return str(error)
    return ""
