"""The `cuda` route: the kernel variants of a cache, and their shared scratch memory."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from kvcache.kernels import refine
from kvcache.kernels.call import Decoder, Operands
from kvcache.kernels.cuda import source
from kvcache.kernels.cuda.codec import CudaCodec
from kvcache.kernels.cuda.driver import Driver, Kernel
from kvcache.kernels.cuda.shapes import Variant, dealt_splits, grid, scratch_parts
from kvcache.kernels.route import Route
from kvcache.spec import LayerSpec
from kvcache.store.tiers import empty


class CudaRoute(Route):
    """Layers run one after another on a stream, so they share the memory for partial results."""

    name = "cuda"
    driver_type, codec_type = Driver, CudaCodec

    def __init__(self, specs: Sequence[LayerSpec], batch: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(specs, batch, dtype, device)
        self.tile_dtype = dtype
        self._driver = self.driver_type(device)
        self._scratch: torch.Tensor | None = None
        for spec in set(specs):
            self._kernels(spec, Variant.serving(spec, 1))  # now, so that a failure chooses another route
        self.codec = self.codec_type(self._driver, [spec.layout for spec in specs], dtype)
        self._partial_bytes, counter_bytes = scratch_parts(specs, batch, self._driver.sms)
        self.held_bytes = self._partial_bytes + counter_bytes

    def decoder(self, operands: Operands) -> Decoder:
        if self._scratch is None:
            self._scratch = empty((self.held_bytes,), torch.uint8, self.device)
            self._scratch[self._partial_bytes :].zero_()
        spec, partials = operands.spec, self._scratch.data_ptr()
        counters = partials + self._partial_bytes
        launches: dict[tuple[int, int], tuple[list[Kernel], tuple[int, int, int], tuple[int]]] = {}

        def launch(record: np.ndarray, rows: int, tokens: int) -> None:
            if (rows, tokens) not in launches:
                variant = Variant.serving(spec, tokens)
                shape = grid(spec, variant, rows, tokens, self._driver.sms)
                launches[rows, tokens] = self._kernels(spec, variant), shape, (32 * variant.warps,)
            kernels, shape, block = launches[rows, tokens]
            for kernel in kernels:
                kernel(shape, block, (record, partials, counters))

        exact, body = dealt_splits(spec, self._driver.sms)
        return Decoder(operands, launch, exact_splits=exact, body_splits=body)

    @torch.inference_mode(False)  # or it could not be written outside that mode
    def allocate_host(self, nbytes: int) -> torch.Tensor:
        try:
            return self._driver.pin(nbytes)
        except MemoryError as error:
            raise MemoryError(f"pinning it failed ({error}); some systems, such as WSL, limit pinned memory") from None

    def _kernels(self, spec: LayerSpec, variant: Variant) -> list[Kernel]:
        variants = (replace(variant, stage=stage) for stage in refine.stages(spec))
        return [self._driver.compile(source.portable(each, self.dtype)) for each in variants]
