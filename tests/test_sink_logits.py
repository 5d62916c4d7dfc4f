"""Failure case 16: a head's extra logit counts once, however the work is split."""

import pytest
import torch

from kvcache import KVCache
from tests.reference import SMALL, TOLERANCE, attention, error, tokens


@pytest.mark.parametrize("tactic", ["auto", "cpu_fa_tail"])
@pytest.mark.parametrize("device", ["cpu", "harness", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_across_tiers_and_splits(device, tactic):
    cache = KVCache(**SMALL | {"dtype": torch.float32}, device=device, vram_cells=256, tactic=tactic)
    cache.append(0, *tokens(cache, 900)[1:])
    (q, k, v), logits = tokens(cache, 1), torch.tensor([-5.0, 0, 5, 20])
    out = cache.attend(0, q, k, v, sink_logits=logits)
    assert error(out, attention(q, *cache.read(0), sink_logits=logits)[0]) < TOLERANCE[cache.dtype]
