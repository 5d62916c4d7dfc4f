"""Bad input gets an error that names the cause, and the caller's modes do not leak in."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from kvcache import InputError, KVCache, SettingsError
from kvcache.settings import Settings
from kvcache.sizes import describe, parse_budget
from tests.reference import SMALL, Checked, error, tokens


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": "int7"}, "Unknown format 'int7'"),
        ({"v": 4}, "Unknown format '4'"),
        ({"tails": 4}, "Unknown setting 'tails'. Did you mean 'tail'"),
        ({"tail": -1}, "tail must be a whole number of at least 0, not -1"),
        ({"sinks": 1.5}, "sinks must be a whole number"),
        ({"rollback": True}, "rollback must be a whole number"),
        ({"window": 0}, "window must be a whole number of at least 1"),
        ({"vram": "lots"}, "vram must be 'auto' or a size in bytes"),
        ({"vram": 0.5}, "vram must be 'auto' or a size in bytes"),
        ({"host": -1}, "host must be 'auto' or a size in bytes"),
        ({"layers": 0}, "layers must be a whole number of at least 1"),
        ({"batch": 0}, "batch must be a whole number of at least 1"),
        ({"q_heads": 5}, r"q_heads \(5\) must be a multiple of kv_heads \(2\)"),
        ({"head_dim": 1024}, "the limit is 576"),
        ({"head_dim": [64, 64]}, "head_dim has 2 entries for 1 layers"),
        ({"dtype": torch.float64}, "dtype must be one of"),
        ({"device": "abacus"}, "Device 'abacus' cannot be used"),
        ({"device": "cuda:99"}, "Device 'cuda:99' cannot be used"),
        ({"device": "meta"}, "holds no data"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(SettingsError, match=message):
        KVCache(**SMALL | {"device": "cpu"} | options)


@pytest.mark.parametrize(
    ("given", "nbytes"),
    [
        (6 << 30, 6 << 30),
        ("6GiB", 6 << 30),
        ("6 gb", 6 * 10**9),
        (" 1.5 mib", 3 << 19),
        (6e9, 6 * 10**9),
        ("Auto", None),
    ],
)
def test_sizes(given, nbytes):
    assert parse_budget("vram", given) == nbytes


@pytest.mark.parametrize("nbytes", [0, 1023, 1025, 2_345_678, 1 << 40])
def test_a_quoted_size_is_enough_as_a_budget(nbytes):
    assert nbytes <= parse_budget("vram", describe(nbytes)) <= 1.1 * nbytes


def test_settings_become_canonical():
    assert Settings.parse(k="Q8_0", tail=np.int64(5), vram="1KiB", window=None) == Settings("q8_0", tail=5, vram=1024)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: a | {"layer": 1}, "layer must be an int from 0 to 0, not 1"),
        (lambda a: a | {"layer": -1}, "layer must be an int"),
        (lambda a: a | {"q": None}, "q must be a tensor"),
        (lambda a: a | {"q": a["q"].transpose(1, 2)}, r"q has shape \[1, 3, 4, 64\].*\[batch, heads, tokens"),
        (lambda a: a | {"k": a["k"][0]}, "k has shape"),
        (lambda a: a | {"v": a["v"][:, :, :2]}, r"v has shape \[1, 2, 2, 64\].*\[1, 2, 3, 64\]"),
        (lambda a: a | {name: a[name][:, :, :0] for name in "qkv"}, "at least 1"),
        (lambda a: a | {"k": a["k"].float()}, "k is torch.float32 on cpu, but the cache was made for torch.float16"),
        (lambda a: a | {"v": a["v"].to("meta")}, "v is torch.float16 on meta"),
        (lambda a: a | {"mask": torch.zeros(1, 3)}, "mask must be a bool or integer tensor"),
        (lambda a: a | {"mask": torch.ones(1, 5, dtype=torch.bool)}, r"\[1, 3\] for the new tokens or \[1, 303\]"),
        (lambda a: a | {"scale": float("nan")}, "scale must be a positive number"),
        (lambda a: a | {"softcap": "30"}, "softcap must be a positive number"),
        (lambda a: a | {"sink_logits": torch.zeros(2)}, "one logit a query head"),
    ],
)
def test_bad_arguments_lose_nothing(change, message):
    cache = Checked("cpu")
    cache.feed(300)
    with pytest.raises(InputError, match=message):
        cache.cache.attend(**change({"layer": 0} | dict(zip("qkv", tokens(cache.cache, 3), strict=True))))
    cache.feed(1)


def test_a_closed_cache_says_so():
    with KVCache(**SMALL, device="cpu") as cache:
        step = tokens(cache, 1)
    with pytest.raises(InputError, match="closed"):
        cache.attend(0, *step)


def test_layers_of_different_geometry():
    geometry = {"layers": 2, "head_dim": [64, 192], "v_head_dim": (64, 128), "sliding_window": [10, None]}
    cache = KVCache(**SMALL | geometry, device="cpu")
    assert [cache.attend(layer, *tokens(cache, 300, layer)).shape[3] for layer in range(2)] == [64, 128]
    assert [cache.read(layer)[0].shape[2] for layer in range(2)] == [10, 300]


def test_left_padded_rows_equal_their_solo_runs(device):
    """Failure case 19. The padding holds NaN."""
    lengths, cache = [13, 8, 400], KVCache(**SMALL, device=device, batch=3)
    mask = torch.arange(400, device=device) >= 400 - torch.tensor(lengths, device=device)[:, None]
    prompt = [x.masked_fill(~mask[:, None, :, None], torch.nan) for x in tokens(cache, 400)]
    step = tokens(cache, 1)
    outs = torch.cat([cache.attend(0, *prompt, mask=mask), cache.attend(0, *step)], 2)
    for row, length in enumerate(lengths):
        solo = KVCache(**SMALL, device=device)
        want = [solo.attend(0, *(x[row : row + 1, :, -length:] for x in part)) for part in (prompt, step)]
        assert error(outs[row : row + 1, :, -length - 1 :], torch.cat(want, 2)) < 2e-3


def test_autograd_autocast_and_inference_mode_change_nothing():
    options = SMALL | {"device": "cpu", "dtype": torch.float32}
    plain = KVCache(**options)
    with torch.inference_mode():
        cache = KVCache(**options)
    for count, mode in ((400, torch.inference_mode()), (300, torch.autocast("cpu")), (200, torch.enable_grad())):
        step = tokens(plain, count)
        want = plain.attend(0, *step)
        with mode:
            out = cache.attend(0, *(x.clone().requires_grad_() for x in step))
        assert torch.equal(out, want)
        assert not out.requires_grad


def test_memory_made_in_inference_mode_serves_outside_it(device):
    cache = Checked(device, vram_cells=256)
    with torch.inference_mode():
        cache.cache.attend(0, *tokens(cache.cache, 900))
    cache.cache.reset()
    cache.feed(900)
    cache.feed(1)


def test_importing_kvcache_does_not_import_torch():
    code = "import sys, kvcache; kvcache.formats.get('int4'); assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
