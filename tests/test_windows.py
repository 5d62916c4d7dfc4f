"""Rolling windows, and a model's own sliding layers."""

from itertools import product

import pytest
import torch

from kvcache import InputError, KVCache
from kvcache.formats import FORMATS
from tests.reference import SMALL, TOLERANCE, Checked, attention, error, tokens
from tests.test_rollback import assert_same_future, twins


@pytest.mark.parametrize(("window", "cut"), [(32, 4), (6, 0)])
def test_a_query_sees_its_window_and_no_more(device, window, cut):
    """Failure cases 5 and 6."""
    cache = KVCache(**SMALL, device=device, window=window, sinks=0)
    _, k, v = tokens(cache, 105)
    for part in (slice(100), slice(100, 105)):
        cache.append(0, k[:, :, part], v[:, :, part])
    cache.truncate(105 - cut)
    q, *new = tokens(cache, 1)
    seen = [torch.cat([old[:, :, : 105 - cut], one], 2)[:, :, -window:] for old, one in zip((k, v), new, strict=True)]
    assert error(cache.attend(0, q, *new), attention(q, *seen)[0]) < TOLERANCE[cache.dtype]
    torch.testing.assert_close(cache.read(0), [x.float() for x in seen], atol=0, rtol=0)


@pytest.mark.parametrize("device", ["generic"], indirect=True)  # the conformance suite has each format's kernels
@pytest.mark.parametrize("form", FORMATS)
def test_rolling_for_ten_windows(device, form):
    """Failure case 8."""
    checked = Checked(device, k=form, v=form, window=200, tail=0, q_heads=1, kv_heads=1, head_dim=32)
    cache, held = checked.cache, []
    for _ in range(16):
        checked.feed(123)
        before = cache.read(0)[0][:, :, 4:]
        checked.feed(2)
        if cache.length > 300:  # the oldest 60 are sealed already
            assert torch.equal(cache.read(0)[0][:, :, 4:64], before[:, :, 2:62])
        held.append(cache.memory())
    assert held[-1] == held[4]
    assert (cache.length, cache.read(0)[0].shape[2]) == (2000, 204)


@pytest.mark.parametrize(("sinks", "window", "form"), list(product([0, 4, 200], [None, 1, 150], ["f16", "int4"])))
def test_sliding_layers_beside_any_window_and_sinks(sinks, window, form):
    """Failure case 9."""
    options = {"layers": 3, "sliding_window": [None, 1, 300], "sinks": sinks, "window": window, "k": form, "v": form}
    cache = KVCache(**SMALL | options, device="cpu")
    for layer, visible in enumerate([sinks + window if window else 501, 1, 300]):
        cache.attend(layer, *tokens(cache, 500))
        q, k, v = tokens(cache, 1)
        out = cache.attend(layer, q, k, v)
        assert cache.read(layer)[0].shape[2] == visible
        assert error(out, attention(q, *cache.read(layer))[0]) < TOLERANCE[cache.dtype]


def test_a_retained_window_can_be_cut_back_at_any_depth(device):
    cache, twin = twins(device, 700, window=200, k="f16", v="f16")
    cache.retain()
    for count in (300, 16, 200):
        cache.attend(0, *tokens(cache, count))
    cache.truncate(700)
    torch.testing.assert_close(cache.read(0), twin.read(0), atol=0, rtol=0)


def test_a_cut_past_what_a_window_keeps_changes_nothing(device):
    """Failure case 5."""
    cache, twin = twins(device, 2000, window=300)
    with pytest.raises(InputError, match=r"has been freed\. Raise `rollback`"):
        cache.truncate(1500)
    assert_same_future(cache, twin)


@pytest.mark.parametrize("window", [130, 256, 300, 352])
@pytest.mark.parametrize("prepare", [False, True])
def test_a_window_decodes_within_what_max_tokens_reserved(window, prepare):
    cache = KVCache(**SMALL, device="cpu", window=window, max_tokens=2000)
    held, step = cache.memory().vram, tokens(cache, 15)
    for _ in range(130):
        if prepare:
            cache.prepare(15)
        cache.attend(0, *step)
    assert cache.memory().vram == held


@pytest.mark.parametrize(
    ("prompt", "options"), [(256, {"window": 135, "rollback": 0}), (250, {"window": 130, "tail": 0})]
)
def test_drafts_read_a_page_that_leaves_the_window_during_the_step(device, prompt, options):
    cache, twin = twins(device, prompt, **options)
    step = tokens(cache, 16)
    one_by_one = [twin.attend(0, *(x[:, :, at : at + 1] for x in step)) for at in range(16)]
    assert error(cache.attend(0, *step), torch.cat(one_by_one, 2)) < TOLERANCE[cache.dtype]
