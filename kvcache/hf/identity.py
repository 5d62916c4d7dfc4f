"""What tells one model's keys from another's, as JSON."""

import hashlib
import json
import re
from typing import Any

import torch

from kvcache.hf import models, ranks
from kvcache.spec import dtype_name

# Config fields that leave the keys alone. Any other is held to matter.
_INCIDENTAL = re.compile(
    r"_.*|.*_token_id|.*(dropout|pdrop)|output_.*|.*label.*|.*loss_coef|architectures|auto_map|(torch_)?dtype|"
    r"initializer_range|problem_type|return_dict|transformers.*|use_cache"
)
_SAMPLES = 64  # from each tensor of weights


def of(model: Any) -> dict[str, Any]:
    config = json.loads(models.text_config(model).to_json_string(use_diff=False))
    fields = {name: value for name, value in config.items() if not _INCIDENTAL.fullmatch(name)}
    first = {"model_type": fields["model_type"], "dtype": dtype_name(model.dtype), "ranks": ranks.count(model)}
    return first | fields | {"weights": _fingerprint(model)}


def differences(saved: dict[str, Any], present: dict[str, Any]) -> list[str]:
    """A field that only one of them has comes from another release of transformers, and is passed over."""
    differing = (name for name in present if name in saved and saved[name] != present[name])
    return [f"{name} was {saved[name]!r} and is {present[name]!r}" for name in differing]


def _fingerprint(model: Any) -> str:
    """It reads bytes and does no arithmetic, so every device gives the same. Names and order vary with the release."""
    digests = []
    for weight in models.decoder(model).state_dict().values():
        flat = ranks.local(weight).flatten()
        sample = flat[:: len(flat) // _SAMPLES | 1].cpu().clone(memory_format=torch.contiguous_format)
        digests.append(hashlib.sha256(sample.view(torch.uint8).numpy().tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]
