"""A user's geometry and settings, turned into a spec for each layer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from kvcache import formats
from kvcache.errors import SettingsError
from kvcache.formats.layout import PageLayout
from kvcache.kernels import refine
from kvcache.settings import Settings
from kvcache.sizes import whole
from kvcache.spec import ENDLESS, LARGEST_HEAD, LayerSpec

PerLayer = int | Sequence[int]
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_LARGEST_SIZE = 1 << 16  # far beyond any model, and within the kernels' integers


def _each(name: str, value: object, layers: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * layers
    if len(value) != layers:
        raise SettingsError(f"{name} has {len(value)} entries for {layers} layers. Give one for each, or one for all.")
    return value


def _spec(settings: Settings, k: str, v: str, sliding_window: object, **given: object) -> LayerSpec:
    q_heads, kv_heads, k_dim, v_dim = (whole(name, n, least=1, most=_LARGEST_SIZE) for name, n in given.items())
    if q_heads % kv_heads:
        raise SettingsError(f"q_heads ({q_heads}) must be a multiple of kv_heads ({kv_heads}).")
    if max(k_dim, v_dim) > LARGEST_HEAD:
        raise SettingsError(f"A head size of {max(k_dim, v_dim)} is too large: the limit is {LARGEST_HEAD}.")
    window, sinks = min(settings.window or ENDLESS, ENDLESS), settings.sinks
    if sliding_window is not None:  # the model's own rule, which has no sinks
        window, sinks = min(whole("sliding_window", sliding_window, least=1), ENDLESS), 0
    layout = PageLayout.of(formats.get(k), formats.get(v), k_dim, v_dim)
    if settings.refine and q_heads // kv_heads > (most := refine.largest_group(layout)):
        raise SettingsError(
            f"At a head size of {max(k_dim, v_dim)}, `refine` serves up to {most} query heads for each KV head, and "
            f"this layer has {q_heads // kv_heads}. Leave out `refine`."
        )
    modes = settings.batch_invariant, settings.refine or 0.0
    return LayerSpec(q_heads, kv_heads, layout, settings.tail, sinks, settings.rollback, window, *modes)


class Geometry(NamedTuple):
    """As the user gave it. Each size is one number, or one for each layer."""

    layers: int
    q_heads: PerLayer
    kv_heads: PerLayer
    head_dim: PerLayer
    v_head_dim: PerLayer | None = None
    sliding_window: int | Sequence[int | None] | None = None

    def specs(self, settings: Settings) -> list[LayerSpec]:
        given = self._replace(v_head_dim=self.head_dim if self.v_head_dim is None else self.v_head_dim)._asdict()
        layers = whole("layers", given.pop("layers"), least=1, most=_LARGEST_SIZE)
        for name in ("tail", "sinks", "rollback"):
            whole(name, getattr(settings, name), most=ENDLESS)
        given |= {"k": settings.k, "v": settings.v}
        columns = {name: _each(name, value, layers) for name, value in given.items()}
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return [_spec(settings, **row).staggered(layers - 1 - index) for index, row in enumerate(rows)]


def checked_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype not in DTYPES:
        raise SettingsError(f"dtype must be one of {', '.join(map(str, DTYPES))}, not {dtype!r}.")
    return dtype


def checked_device(device: torch.device | str | int | None) -> torch.device:
    """The device as its tensors report it: "cuda" becomes the current one. None is the GPU, if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        found = torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise SettingsError(f"Device {device!r} cannot be used ({cause}). Name one that is here, or 'cpu'.") from None
    if found.type == "meta":
        raise SettingsError("Device 'meta' holds no data. Name a real device, such as 'cuda' or 'cpu'.")
    return found


def slow_in_16_bits(device: torch.device) -> bool:
    """On such a CPU, torch falls back to loops that make a prefill many times slower than float32."""
    if device.type != "cpu":
        return False
    return not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())
