"""Unpacks pages for a prefill with the readers of the decode kernel."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kvcache.formats import pages
from kvcache.formats.layout import PAGE, PageLayout, Side
from kvcache.kernels.cpu import native, threads
from kvcache.kernels.cpu.plan import UNPACKING


def unpacker() -> int:
    return native.function("unpack", "unpacker")


class CpuCodec(pages.Codec):
    def __init__(self, describe: Callable[[Side], np.ndarray]) -> None:
        """`describe` gives a side's `plan.SIDE`."""
        self._describe = describe

    def unpack(self, layout: PageLayout, data: Tensor) -> tuple[Tensor, Tensor]:
        if not layout.quantized:
            return super().unpack(layout, data)
        data, sides = data.contiguous(), (layout.k, layout.v)
        k, v = (data.new_empty(len(data), PAGE, side.width, dtype=torch.float32) for side in sides)
        addresses = (x.data_ptr() for x in (data, k, v))
        job = np.array((0, len(data), layout.nbytes, *addresses, *map(self._describe, sides)), UNPACKING)
        threads.PARALLEL(threads.parallel())(unpacker(), job.ctypes.data, torch.get_num_threads(), 0)
        return k, v
