"""A model's config, from a hub name, a folder or a file."""

import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from kvcache import files
from kvcache.errors import InputError, summary
from kvcache.sizes import whole

_FILE = "config.json"
_ESSENTIAL = ("num_hidden_layers", "num_attention_heads", "hidden_size")
_SIZES = (*_ESSENTIAL, "num_key_value_heads", "head_dim", "intermediate_size", "vocab_size", "max_position_embeddings")


def read(name: str) -> tuple[Any, list[str]]:
    """The config, and a note for each size that the file leaves to transformers' defaults."""
    data = files.read_object(_locate(name))
    nested = isinstance(data.get("text_config"), dict)
    written = data["text_config"] if nested else data
    for field in _SIZES:
        if not isinstance(written.get(field), list | None):
            whole(f"In {name}, {field}", written[field], least=1, error=InputError)
    config = _build(name, data)
    text = config.get_text_config(decoder=True)
    absent = [field for field in _SIZES if _given(written, field, text) is None]
    # transformers saves a nested config without the fields that equal its defaults.
    if not nested and (lacking := [field for field in absent if field in _ESSENTIAL]):
        raise InputError(f"{name} lacks {', '.join(lacking)}. Give the whole config.json of a language model.")
    return config, list(_defaults(text, absent))


def local_path(name: str) -> Path | None:
    """The file or folder that a model's name stands for, which may not exist; or None for a hub name."""
    if not name.strip():
        raise InputError("The model's name is empty. Give a hub name or a folder.")
    path = files.expanded(name)
    return path if os.path.exists(path) or path.suffix == ".json" or name.startswith((".", "/", "~")) else None


def _locate(name: str) -> Path:
    if path := local_path(name):
        return path / _FILE if os.path.isdir(path) else path
    try:
        return Path(huggingface_hub.hf_hub_download(name, _FILE))
    except Exception as error:  # the hub and its HTTP client each raise their own kinds
        raise InputError(
            f"{name!r} is not a file or a folder, and the hub did not give its config ({summary(error)}). "
            "Check the name. A gated model needs `hf auth login`."
        ) from None


def _build(name: str, data: dict[str, Any]) -> Any:
    if not isinstance(kind := data.get("model_type"), str):
        raise InputError(f'{name} lacks model_type, such as "llama". Give the whole config.json of a language model.')
    try:
        if kind not in CONFIG_MAPPING:
            return PreTrainedConfig.from_dict(data)
        # Through a file, as that is the only way to every rule by which `from_pretrained` picks a class.
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, _FILE).write_text(json.dumps(data))
            return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each config class checks its fields in its own way
        raise InputError(f"transformers does not accept the config {name}: {summary(error)}") from None


def _given(fields: dict[str, Any], name: str, text: Any) -> Any:
    """Under its usual name, or under the family's own."""
    return fields.get(text.attribute_map.get(name, name), fields.get(name))


def _defaults(text: Any, absent: list[str]) -> Iterator[str]:
    used = {field: _given(vars(text), field, text) for field in _SIZES}
    match used:
        case {"hidden_size": int(width), "num_attention_heads": int(heads)} if used["head_dim"] == width // heads:
            del used["head_dim"]  # the usual rule needs no note
    for field in absent:
        if used.get(field) is not None:
            yield f"The config lacks {field}, so transformers' default of {used[field]} is used."
