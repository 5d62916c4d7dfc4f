"""Feeding tokens to an attached model: all of them, in chunks if they are many, or none if anything fails."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvcache.errors import announce
from kvcache.hf import attention, chunks, rope, step
from kvcache.hf.cache import AttachedCache
from kvcache.hf.transcript import PADDING


class Feeder(NamedTuple):
    model: Any
    cache: AttachedCache
    call: Callable[..., Any]  # the model's own `forward`, with the cache bound

    def feed(self, given: dict[str, Any], new: np.ndarray | Tensor, reach: int, chunk: int) -> Any:
        """`new` is the tokens' transcript, or their ids if it would hold no mark. `rope.Scaling` explains `reach`."""
        model, cache, _ = self
        seen, count = cache.length, new.shape[1]
        real = new != PADDING if isinstance(new, np.ndarray) else None
        if cache.kv.settings.window and seen + count > cache.trained_length:
            announce(
                f"The sequence has passed the {cache.trained_length:,} tokens that this model was trained on. `window` "
                "bounds memory, but positions keep counting, so the text may get worse. Reset the cache to start from "
                "position 0."
            )

        def run(options: dict[str, Any], part: slice) -> Any:
            mask = None if real is None or real[:, part].all() else torch.from_numpy(real[:, part])
            cache.recurrent.expect(part.stop - part.start)
            output = step.run(model, cache, self.call, options | {"attention_mask": self._masks(mask)}, mask)
            if cache.after_run:
                cache.after_run()
            return output

        stretch = cache.scaling.stretch(reach) if cache.scaling else 0
        split = count > chunk and chunks.splits(model, given)
        cache.ids.write(seen, new)
        state, stretched = cache.recurrent.backup(), cache.stretch
        try:
            cache.stretch = stretch if not seen or stretch == stretched else rope.MIXED
            with rope.reaching(model, reach) if stretch and split else nullcontext(), cache.kv.atomic(tokens=count):
                output = chunks.run(model, run, given, count, chunk) if split else run(given, slice(0, count))
                if not seen:
                    cache.recurrent.adopt()
        except BaseException:
            if cache.length == seen:  # or Ctrl-C came just after the pass, which stands
                cache.recurrent.write(state)
                cache.stretch = stretched
            raise
        return output

    def _masks(self, mask: Tensor | None) -> Any:
        if not self.cache.recurrent:
            return attention.NO_MASK
        shown = None if mask is None else mask.to(self.model.device)
        return {"full_attention": attention.NO_MASK, "linear_attention": shown}
