"""Layers seal in turn, which must change nothing but when the work is done."""

import pytest
import torch

from kvcache import KVCache
from kvcache.formats import pages
from tests.reference import SMALL, tokens


@pytest.mark.parametrize("window", [None, 256])
def test_no_step_seals_for_two_layers(window, monkeypatch):
    cache = KVCache(**SMALL | {"layers": 24}, device="cpu", window=window)
    prompt, step, seals, encode = tokens(cache, 300), tokens(cache, 1), [], pages.encode
    for layer in range(24):
        cache.append(layer, *prompt[1:])
    monkeypatch.setattr(pages, "encode", lambda *given: (seals.append(cache.length), encode(*given))[1])
    for _ in range(128):
        cache.prepare()
        for layer in range(24):
            cache.attend(layer, *step)
    assert len(set(seals)) == len(seals) == 24


@pytest.mark.parametrize("options", [{}, {"window": 200}, {"tail": 40}, {"vram_cells": 0}], ids=str)
def test_a_layer_that_seals_early_answers_as_one_that_does_not(device, options):
    cache = KVCache(**SMALL | {"layers": 9}, device=device, **options)
    assert cache.specs[0].lead > cache.specs[8].lead == 0
    edge = cache.specs[0].reach(1)
    for count, cut in ((edge - 30, 0), (16, 0), (5, 20), (16, 2), (1, 0), (16, 0), (110, 3), (16, 0)):
        step = tokens(cache, count)
        assert torch.equal(cache.attend(0, *step), cache.attend(8, *step))
        cache.truncate(cache.length - cut)
