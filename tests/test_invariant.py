"""Under `batch_invariant`, a query's output and log-sum-exp have the same bits however it arrives."""

import pytest
import torch

from kvcache import KVCache
from kvcache.kernels.cuda.shapes import Variant, dealt_splits, grid
from tests.harness import HarnessDriver
from tests.reference import SMALL, Checked, attention, error, tokens

ONE_HEAD = SMALL | {"kv_heads": 1}
CASES = {
    "default": ({}, {}),
    "rolling": ({"window": 600, "sinks": 40, "tail": 0, "k": "q8_0", "v": "q4_0"}, {"softcap": 5.0}),
    "sliding": ({"sliding_window": 300, "tail": 77, "dtype": torch.bfloat16}, {"sink_logits": torch.arange(4.0)}),
}


def new_cache(device, **options):
    return KVCache(**ONE_HEAD | {"batch_invariant": True} | options, device=device)


def bits(cache, qkv, sizes, mask=None, **scoring):
    """Attends in calls of these sizes. Gives the bytes of each query's output and log-sum-exp, side by side."""
    scoring = {name: x.to(cache.device) if torch.is_tensor(x) else x for name, x in scoring.items()}
    masks = [None] * len(sizes) if mask is None else mask.to(cache.device).split(sizes, 1)
    results = []
    for *part, real in zip(*(x.split(sizes, 2) for x in qkv), masks, strict=True):
        out, lse = cache.attend(0, *part, mask=real, return_lse=True, **scoring)
        assert out.isfinite().all()
        results.append(torch.cat([out.view(torch.uint8), lse.unsqueeze(-1).view(torch.uint8)], -1))
    return torch.cat(results, 2)


def decoded_and_drafted(device, past, options, scoring):
    caches = [new_cache(device, **options) for _ in range(2)]
    (_, k, v), new = tokens(caches[0], past), tokens(caches[0], 24)
    for cache in caches:
        cache.append(0, k, v)
    return bits(caches[0], new, [1] * 24, **scoring), bits(caches[1], new, [2, 16, 3, 3], **scoring)


@pytest.mark.parametrize(("case", "past"), [("default", 1270), ("rolling", 8950), ("sliding", 1090)])
def test_a_draft_is_verified_as_it_would_be_decoded(device, case, past):
    """Each run of drafts straddles the sealing of a page, and a strip's edge."""
    assert torch.equal(*decoded_and_drafted(device, past, *CASES[case]))


@pytest.mark.parametrize("device", ["harness"], indirect=True)
def test_without_the_setting_it_is_not(device):
    assert not torch.equal(*decoded_and_drafted(device, 1270, {"batch_invariant": False}, {}))


@pytest.mark.parametrize("case", CASES)
def test_any_split_of_a_prompt(device, case):
    options, scoring = CASES[case]
    prompt = tokens(new_cache(device, **options), 310)
    whole, split = (
        bits(new_cache(device, **options), prompt, sizes, **scoring) for sizes in ([310], [1, 2, 35, 7, 240, 25])
    )
    assert torch.equal(whole, split)


@pytest.mark.parametrize("case", CASES)
def test_alone_or_in_a_ragged_batch(device, case):
    options, scoring = CASES[case]
    batch, pads = new_cache(device, batch=3, **options), [0, 1000, 2497]
    (_, k, v), new = tokens(batch, 2500), tokens(batch, 24)
    batch.append(0, k, v, mask=(torch.arange(2500) >= torch.tensor(pads)[:, None]).to(device))
    together = bits(batch, new, [1, 4, 19], **scoring)
    for row, pad in enumerate(pads):
        alone, one = new_cache(device, **options), slice(row, row + 1)
        alone.append(0, k[one, :, pad:], v[one, :, pad:])
        assert torch.equal(bits(alone, [x[one] for x in new], [1, 4, 19], **scoring), together[one])


def test_a_padded_prompt_is_its_solo_run(device):
    batch = new_cache(device, batch=2, tail=0)
    prompt, mask = tokens(batch, 160), torch.arange(160) >= torch.tensor([[0], [21]])
    alone = bits(new_cache(device, tail=0), [x[1:, :, 21:] for x in prompt], [139])
    assert torch.equal(bits(batch, prompt, [160], mask)[1:, :, 21:], alone)


@pytest.mark.parametrize("device", ["harness"], indirect=True)
def test_few_blocks_take_the_splits_in_turn_with_the_same_bits(device, monkeypatch):
    """The batch is long enough for each split to condition its pages in two rounds."""
    monkeypatch.setattr(HarnessDriver, "sms", 2)
    batch, alone = new_cache(device, batch=2, tail=700), new_cache(device, tail=700)
    spec, (_, k, v), new = batch.specs[0], tokens(batch, 10_000), tokens(batch, 1)
    assert [grid(spec, Variant.serving(spec, 1), rows, 1, 2)[0] for rows in (1, 2)] == [16, 4]
    batch.append(0, k, v)
    alone.append(0, k[:1], v[:1])
    together = bits(batch, new, [1])
    assert torch.equal(bits(alone, [x[:1] for x in new], [1]), together[:1])
    assert error(together[..., :-4].contiguous().view(torch.float16), attention(new[0], *batch.read(0))[0]) < 5e-3


@pytest.mark.parametrize("case", CASES)
def test_the_answers_are_right(device, case):
    options, scoring = CASES[case]
    cache = Checked(device, **ONE_HEAD | options, batch_invariant=True)
    scoring = {name: x.to(device) if torch.is_tensor(x) else x for name, x in scoring.items()}
    cache.feed(3, **scoring)
    _, k, v = tokens(cache.cache, 1010)
    cache.cache.append(0, k, v)
    cache.true = [[torch.cat([old, x[0].float().cpu()], 1) for old, x in zip(cache.true[0], (k, v), strict=True)]]
    for count in (1, 16, 2):
        cache.feed(count, **scoring)


def test_one_token_of_an_8b_model_fills_an_h100_once():
    (spec,) = KVCache(layers=1, q_heads=32, kv_heads=8, head_dim=128, device="cpu", batch_invariant=True).specs
    variant = Variant.serving(spec, 1)
    assert (dealt_splits(spec, 132), variant.warps * variant.blocks_per_sm) == ((1, 65), 16)
    assert [grid(spec, variant, rows, 1, 132)[0] for rows in (1, 8, 16, 17, 64)] == [66, 66, 4, 66, 4]
