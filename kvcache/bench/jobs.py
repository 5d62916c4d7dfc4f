"""What the worker does. Each job takes a device's name, and yields what it finds."""

import gc
import pkgutil
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from kvcache import __version__, errors
from kvcache.audit.opening import hardware
from kvcache.bench import ceilings
from kvcache.bench.case import Case
from kvcache.bench.results import LINK, WARNING, Remark, Result
from kvcache.bench.rig import Rig
from kvcache.errors import CapacityError, KVCacheWarning, SettingsError, summary
from kvcache.geometry import checked_device


def _use(name: str | None) -> torch.device:
    device = checked_device(name)
    if device.type not in ("cpu", "cuda"):
        raise SettingsError(f"There is no native route to time on {device.type}. Use a CUDA device, or the CPU.")
    getattr(torch, device.type).set_device(device)
    return device


def machine(device: str | None) -> Iterator[dict[str, Any]]:
    yield hardware(_use(device)) | {"kvcache": __version__}


def ceiling(device: str, name: str) -> Iterator[float]:
    yield (ceilings.link if name == LINK else ceilings.memory)(_use(device))


def measure(device: str, case: Case) -> Iterator[Result | Remark]:
    gc.collect()
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    errors.announce.cache_clear()  # each case gets its own warnings
    errors.mention.cache_clear()
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", KVCacheWarning)
        try:
            yield from pkgutil.resolve_name(f"{__package__}.{case.measure}")(Rig(case, _use(device)))
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise CapacityError(f"It does not fit: {summary(error):.100}") from None
        finally:
            yield from (Remark(WARNING, str(warning.message)) for warning in caught)
