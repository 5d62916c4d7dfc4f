"""What the tests of `generate`, chunks and chats share."""

from contextlib import contextmanager

import torch
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from kvcache.hf import models
from tests.models import VOCABULARY


def joined(*parts):
    return torch.cat(parts, 1)


@contextmanager
def passes(model):
    """Yields a list that gets the (rows, tokens) of each run of the model."""
    seen = []
    with models.layers(model)[0].register_forward_pre_hook(lambda _, args: seen.append(tuple(args[0].shape[:2]))):
        yield seen


@contextmanager
def failing(module, error, call=1):
    """That call of the module raises `error`."""
    calls = iter(range(1, 1 << 30))

    def count(*_):
        if next(calls) == call:
            raise error

    with module.register_forward_hook(count):
        yield


def characters(**options):
    """A tokenizer of one token a character."""
    tokenizer = Tokenizer(BPE({chr(32 + index): index for index in range(VOCABULARY - 1)} | {"\n": 95}, []))
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **options)
