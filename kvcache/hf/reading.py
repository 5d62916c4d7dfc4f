"""A model that is fed a text piece by piece."""

from typing import Any

import torch
from torch import Tensor

from kvcache.hf import models


class ModelReader:
    """Given no cache, the model makes its own. Given `longest`, it gets no more ids than that in one call."""

    def __init__(self, model: Any, cache: Any = None, longest: int | None = None) -> None:
        self._model, self._cache, self._longest = model, cache, longest
        self._keyword = models.cache_keyword(model)

    def __call__(self, ids: Tensor, keep: int) -> Tensor:
        """The logits of the last `keep` ids."""
        return torch.cat([self._forward(piece, keep) for piece in ids.split(self._longest or len(ids))])[-keep:]

    def _forward(self, ids: Tensor, keep: int) -> Tensor:
        ids = ids[None].to(self._model.device)
        out = self._model(input_ids=ids, use_cache=True, logits_to_keep=keep, **{self._keyword: self._cache})
        self._cache = out[self._keyword]
        return out.logits[0]
