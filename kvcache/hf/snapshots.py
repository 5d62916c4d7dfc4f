"""An attached cache in a file: the `KVCache`'s snapshot, with the token ids, recurrent state and model's identity."""

import os
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvcache.cache import KVCache
from kvcache.errors import InputError
from kvcache.hf import identity, models, ranks
from kvcache.hf.transcript import Transcript
from kvcache.snapshot import Snapshot

_STATE = "recurrent.{}.{}"
_KINDS = ("conv", "matrix")


class Parts(NamedTuple):
    kv: KVCache
    ids: Transcript
    state: list[Tensor]
    stretch: int


def save(model: Any, path: str | os.PathLike[str], parts: Parts, metadata: dict[str, Any] | None) -> None:
    kv, ids, state, stretch = parts
    tensors = dict(zip(_state_devices(model), state, strict=False)) | {"ids": torch.from_numpy(ids.read(kv.length))}
    own = {"model": identity.of(model), "stretch": stretch, "user": metadata or {}}
    kv.save(ranks.own_path(model, path), tensors=tensors, metadata={"attached": own})


def load(model: Any, source: Any, geometry: dict[str, Any], settings: dict[str, Any]) -> Parts:
    """`source` is a path, or a `Snapshot` that is open already."""
    if not isinstance(source, str | os.PathLike | Snapshot):
        raise InputError(f"snapshot must be a path, not {type(source).__name__}.")
    snapshot = source if isinstance(source, Snapshot) else Snapshot(ranks.own_path(model, source))
    own = _own(snapshot)
    if differences := identity.differences(own["model"], identity.of(model)):
        raise InputError(
            f"{snapshot.path} was saved for another model: {'; '.join(differences[:4])}. "
            "Load the model that it was saved for, or read the text again with this one."
        )
    tensors = snapshot.tensors()
    kv = KVCache.load(snapshot, device=geometry["device"], weight_bytes=geometry["weight_bytes"], **settings)
    ids = Transcript(kv.batch, model.device)
    ids.write(0, tensors["ids"].numpy())
    state = [tensors[name].to(home) for name, home in _state_devices(model).items() if kv.length]
    return Parts(kv, ids, state, own["stretch"])


def user_metadata(snapshot: Snapshot) -> dict[str, Any]:
    """What was given to `AttachedCache.save`."""
    return _own(snapshot)["user"]


def _own(snapshot: Snapshot) -> dict[str, Any]:
    if not isinstance(snapshot.metadata, dict) or "attached" not in snapshot.metadata:
        raise InputError(f"{snapshot.path} is a bare KVCache's snapshot, with no token ids. Use KVCache.load.")
    return snapshot.metadata["attached"]


def _state_devices(model: Any) -> dict[str, torch.device]:
    """By the name of each tensor of recurrent state, in `Recurrent`'s order."""
    recurrent = models.recurrent_modules(model).items()
    return {_STATE.format(at, kind): next(module.parameters()).device for at, module in recurrent for kind in _KINDS}
