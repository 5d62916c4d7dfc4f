"""What a route offers the cache. The base class is the `generic` route, which has torch alone."""

from collections.abc import Sequence

import torch

from kvcache.errors import KVCacheError
from kvcache.formats.pages import Codec
from kvcache.kernels.call import Decoder, Operands
from kvcache.spec import LayerSpec
from kvcache.store.tiers import ordinary


class UnavailableError(KVCacheError):
    """A native route cannot run here."""


class Route:
    """One serves one cache. Making it allocates nothing, so that the budget can be checked first."""

    name = "generic"
    held_bytes = 0  # what it keeps on the device once it has made decoders
    codec = Codec()

    def __init__(self, specs: Sequence[LayerSpec], batch: int, dtype: torch.dtype, device: torch.device) -> None:
        self.specs, self.batch, self.dtype, self.device = specs, batch, dtype, device
        self.tile_dtype = torch.float32 if device.type == "cpu" else dtype  # on most CPUs, 16 bits are no faster

    def decoder(self, operands: Operands) -> Decoder | None:
        """The native decode step for a layer. With none, decoding goes tile by tile as prefill does."""
        return None

    def allocate_host(self, nbytes: int) -> torch.Tensor:
        """Host memory that this route can read pages from. Raises MemoryError."""
        return ordinary(torch.device("cpu"))(nbytes)
