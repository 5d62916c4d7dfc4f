"""An attached cache for a draft model. transformers would make it a stock one, and has no keyword for another."""

import copy
import dataclasses
from contextlib import closing
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from kvcache.errors import InputError
from kvcache.hf import generation
from kvcache.hf.cache import AttachedCache


def drafting(model: Any, cache: Any, verifier: AttachedCache) -> Any:
    """A stand-in for `model`, which shares its modules, and whose `generate` uses `cache`."""
    if not isinstance(cache, AttachedCache) or cache is verifier or not cache.serves(model):
        raise InputError("assistant_cache must be a cache of its own, from kvcache.attach(assistant_model).")

    def generate(input_ids: Tensor, **options: Any) -> Any:
        options = {name: value for name, value in options.items() if not isinstance(value, DynamicCache)}
        if options.get("attention_mask") is None:  # or a generated pad token would be taken for padding
            options["attention_mask"] = torch.ones_like(input_ids)
        if not cache.recurrent:
            output = model.generate(input_ids, **options, cache=cache)
        else:  # the cache takes only what has been accepted, so it never has to go back
            if input_ids.shape[1] > 1:
                generation.prefill(model, cache, input_ids[:, :-1], options["attention_mask"][:, :-1])
            with closing(cache.fork()) as scratch:
                output = model.generate(input_ids, **options, cache=scratch)
        # transformers crops the cache that it gets back. Ours finds its place from the next prompt.
        blank: Any = {name: DynamicCache() for name, value in output.items() if isinstance(value, AttachedCache)}
        return dataclasses.replace(output, **blank)

    stand_in = copy.copy(model)
    vars(stand_in)["generate"] = generate
    return stand_in
