"""A cache in a safetensors file. `docs/snapshots.md` defines the format."""

import functools
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvcache import files, layered
from kvcache.errors import InputError, KVCacheError, SettingsError, summary
from kvcache.geometry import Geometry
from kvcache.settings import Settings
from kvcache.spec import dtype_name
from kvcache.stack import Recipe, Stack
from kvcache.store import contents
from kvcache.store.contents import Array, SavedLayer

FORMAT, VERSION = "kvcache-snapshot", 1
MEANING = ("k", "v", "tail", "sinks", "rollback", "window")  # the settings that give the bytes their meaning
_EXTRA = "extra."
_DIGEST_BYTES, _BLOCK = 32, 1 << 20
_CODES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.bool: "BOOL"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8"},
}


class _State(msgspec.Struct):
    shape: dict[str, Any]
    settings: dict[str, Any]
    layers: list[SavedLayer]
    metadata: Any


def save(stack: Stack, path: str | os.PathLike[str], tensors: Mapping[str, Tensor], metadata: Any) -> None:
    layers = [contents.describe(layer.store) for layer in stack.layers]
    settings = stack.engines[0].blueprint.settings.as_json()
    shape = stack.recipe.shape._asdict() | {"batch": stack.batch, "dtype": dtype_name(stack.recipe.dtype)}
    kept = (*MEANING, "batch_invariant", *["refine"] * bool(settings["refine"]))
    state = _State(shape, {name: settings[name] for name in kept}, layers, metadata)
    try:
        text = msgspec.json.encode(state, enc_hook=_plain_number).decode()
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"metadata must be what JSON can hold ({summary(error)}).") from None
    arrays = [_extra(name, tensor) for name, tensor in tensors.items()]
    for index, (layer, saved) in enumerate(zip(stack.layers, layers, strict=True)):
        arrays += [array._replace(name=f"{index}.{array.name}") for array in contents.arrays(layer.store, saved)]
    arrays.sort(key=lambda array: -array.dtype.itemsize)  # so that each is aligned
    files.write_atomically(_path(path), _with_digest(_blocks(text, arrays)))


def _plain_number(value: Any) -> Any:
    """Sizes may be numpy's integers."""
    if not hasattr(value, "__index__"):
        raise TypeError(f"it has a {type(value).__name__}")
    return int(value)


def _path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"A snapshot is named by a path, not by {type(path).__name__}.")
    return files.expanded(path)


def _extra(name: str, tensor: Tensor) -> Array:
    if not isinstance(tensor, Tensor) or tensor.dtype not in _CODES:
        raise InputError(f"tensors[{name!r}] must be a tensor of one of {', '.join(map(dtype_name, _CODES))}.")
    return Array(f"{_EXTRA}{name}", tensor.dtype, tensor.shape, iter([tensor.detach()]))


def _blocks(state: str, arrays: list[Array]) -> Iterator[bytes | memoryview]:
    """The safetensors library writes only from tensors that are all in memory, and a cache may be larger than that."""
    header: dict[str, Any] = {"__metadata__": {"format": FORMAT, "version": str(VERSION), "state": state}}
    at = 0
    for array in (*arrays, Array("sha256", torch.uint8, (_DIGEST_BYTES,), iter(()))):
        offsets = at, (at := at + array.nbytes)
        header[array.name] = {"dtype": _CODES[array.dtype], "shape": array.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for piece in (piece for array in arrays for piece in array.pieces if piece.numel()):
        yield piece.contiguous().cpu().view(-1).view(torch.uint8).numpy().data


def _with_digest(blocks: Iterator[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(block)
        yield block
    yield digest.digest()


class Snapshot:
    """A file that `KVCache.save` wrote, checked against its checksum.

    `metadata` and `tensors()` are what its writer added. `shape` and `settings` are keywords of `KVCache`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = _path(path)
        with self._reading():
            with self.path.open("rb") as file:
                whole = _matches_digest(file)
            self._file = safe_open(self.path, "pt")
            header = self._file.metadata() or {}
            if header.get("format") != FORMAT:
                raise InputError(f"{self.path} is a safetensors file, but not a kvcache snapshot. Check the name.")
            if int(header["version"]) > VERSION:
                raise InputError(
                    f"{self.path} has format version {int(header['version'])}, and this release reads up to "
                    f"{VERSION}. Upgrade kvcache."
                )
            if not whole:
                raise ValueError("its checksum does not match")
            self._state = state = msgspec.json.decode(header["state"], type=_State)
            self.shape = state.shape | {"dtype": getattr(torch, state.shape["dtype"])}
        self.settings, self.metadata = state.settings, state.metadata

    def tensors(self) -> dict[str, Tensor]:
        names = (name for name in list(self._file.keys()) if name.startswith(_EXTRA))
        return {name.removeprefix(_EXTRA): self._file.get_tensor(name).clone() for name in names}

    def stack(self, device: Any, weight_bytes: int, settings: dict[str, Any]) -> Stack:
        """The layers of the cache that was saved."""
        given = self.settings | {name: value for name, value in settings.items() if value is not None}
        shape = Geometry(**{name: self.shape[name] for name in Geometry._fields})
        recipe = Recipe.of(shape, self.shape["dtype"], device, weight_bytes, given)
        self._check(recipe.asked, "Leave that setting out")
        stack = Stack(recipe, self.shape["batch"])
        for engine in stack.engines:
            self._check(engine.blueprint.settings, "Pass allow_generic=True, which keeps it on any route")
        with stack.explained(), self._reading():
            for index, (layer, saved) in enumerate(zip(stack.layers, self._state.layers, strict=True)):
                contents.load(layer.store, saved, functools.partial(self._read, index))
        return stack

    def _check(self, settings: Settings, remedy: str) -> None:
        """Refuses settings under which its bytes would mean something else."""
        saved = Settings.parse(**self.settings)
        if settings.refine and not saved.refine:
            raise SettingsError(f"{self.path} was saved without `refine`, so it has no exact rows", remedy)
        for name in MEANING:
            was, now = (getattr(each, name) for each in (saved, settings))
            if self._by_layer(was) != self._by_layer(now):
                was, now = (layered.spell(value) if isinstance(value, tuple) else value for value in (was, now))
                raise SettingsError(
                    f"{self.path} was saved with {name}={was}, and this cache would have {name}={now}", remedy
                )

    def _by_layer(self, value: object) -> tuple[object, ...]:
        return value if isinstance(value, tuple) else (value,) * len(self._state.layers)

    def _read(self, layer: int, name: str, part: slice) -> Tensor:
        stored = self._file.get_slice(f"{layer}.{name}")
        return stored[part] if stored.get_shape()[0] else self._file.get_tensor(f"{layer}.{name}")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except KVCacheError:
            raise
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror or summary(error)}.") from None
        except (SafetensorError, msgspec.DecodeError, ValueError, LookupError, AttributeError) as error:
            raise InputError(
                f"{self.path} is damaged, or is not a snapshot ({summary(error)}). Copy it again, or save a new one."
            ) from None


def _matches_digest(file: BinaryIO) -> bool:
    digest, left = hashlib.sha256(), os.fstat(file.fileno()).st_size - _DIGEST_BYTES
    while left > 0 and (block := file.read(min(left, _BLOCK))):
        digest.update(block)
        left -= len(block)
    return file.read(_DIGEST_BYTES) == digest.digest()
