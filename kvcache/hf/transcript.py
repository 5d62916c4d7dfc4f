"""The tokens that a cache has been fed: [batch, tokens] of ids and the two marks below."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from kvcache.errors import InputError, UnsupportedError

PADDING = -1
UNNAMED = -2  # an id does not tell its keys: it came as an embedding, or at a position of the caller's choice


class Transcript:
    """It lies beside the model's inputs, so that a step can add to it without waiting for the device.

    It has no length of its own. Readers bring the cache's, so a cut or a rollback has nothing to undo here.
    """

    def __init__(self, batch: int, device: torch.device) -> None:
        self._ids = torch.empty(batch, 0, dtype=torch.int32, device=device)
        self.padded = False  # false only if there is surely no padding

    def read(self, length: int) -> np.ndarray:
        return self._ids[:, :length].to("cpu", copy=True).numpy()

    def write(self, start: int, new: np.ndarray | Tensor) -> None:
        """A tensor holds no marks."""
        self.padded &= start > 0
        if isinstance(new, np.ndarray):
            self.padded |= bool((new == PADDING).any())
            new = torch.from_numpy(new)
        stop = start + new.shape[1]
        if stop > self._ids.shape[1]:
            with torch.inference_mode(False):  # or it could not be written to outside that mode
                self._ids = torch.nn.functional.pad(self._ids[:, :start], (0, stop + stop // 4 + 256 - start))
        self._ids[:, start:stop] = new

    def selected(self, rows: Sequence[int]) -> Self:
        twin = copy.copy(self)
        with torch.inference_mode(False):
            twin._ids = self._ids[list(rows)]
        return twin


def of(tokens: Tensor, mask: Tensor | None, positions: Tensor, held: np.ndarray | int) -> np.ndarray:
    """The transcript of ids or embeddings, which are the last that `mask` covers, and follow `held` real tokens."""
    if positions.shape[-1] != (count := tokens.shape[1]):
        raise InputError(f"position_ids has {positions.shape[-1]} entries for {count} tokens. Give one for each.")
    real = np.ones(tokens.shape[:2], bool) if mask is None else mask[:, -count:].bool().cpu().numpy()
    ahead = positions.cpu().numpy() - (np.reshape(held, (-1, 1)) + real.cumsum(1) - 1)
    if (real & (ahead < 0)).any():
        raise UnsupportedError(
            "position_ids go back to positions that are taken. Packed sequences and right-padded prompts are not "
            "supported: give each sequence a row, padded on the left."
        )
    moved = ahead.reshape(-1, *real.shape).any(0)  # multimodal RoPE has several positions for a token
    ids = np.where(moved, UNNAMED, tokens.cpu().numpy() if tokens.ndim == 2 else UNNAMED)
    return np.where(real, ids, PADDING).astype(np.int32)


def positions_of(real: np.ndarray, device: torch.device) -> Tensor:
    """The positions that `generate` gives a whole prompt."""
    return torch.from_numpy((real.cumsum(1) - 1) * real).to(device)
