"""`save` and `load`."""

import hashlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from kvcache import CapacityError, InputError, KVCache, SettingsError, Snapshot
from kvcache.store.body import Body
from tests.memory import PeakMeter, least_vram, vram_for
from tests.reference import SMALL, attention, error, tokens

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache.safetensors"


def feed(cache, *counts, **options):
    for count in counts:
        for layer in range(len(cache.specs)):
            cache.attend(layer, *tokens(cache, count, layer), **options)
    return cache


def assert_goes_on_alike(one, other, counts=(1, -20, 3, 150, 1, -400, 1)):
    for count in counts:
        if count < 0:
            for cache in (one, other):
                cache.truncate(cache.length + count)
            continue
        for layer in range(len(one.specs)):
            step = tokens(one, count, layer)
            assert torch.equal(one.attend(layer, *step), other.attend(layer, *step))
    assert (one.length, one.positions.tolist()) == (other.length, other.positions.tolist())


def test_layers_of_different_shapes_go_on_bit_equal_under_another_budget(device, path):
    """Failure case 17."""
    shape = {"layers": 2, "head_dim": [192, 64], "v_head_dim": [128, 64], "device": device}
    cache = feed(KVCache(**SMALL | shape, vram=vram_for(2, **shape)), 900, 1)
    cache.save(path)
    loaded = KVCache.load(path, device=device, vram=least_vram(**shape))
    assert loaded.memory().host > cache.memory().host > 0
    assert_goes_on_alike(cache, loaded)


def test_padding_shared_rows_and_settings_come_back(path):
    cache = KVCache(**SMALL, device="cpu", batch=2, k="q8_0", v="f16", tail=64, sinks=1, rollback=7)
    feed(cache, 1500, mask=torch.arange(1500) >= torch.tensor([[0], [1000]])).select([0, 1, 0])
    cache.save(path)
    loaded = KVCache.load(path, device="cpu")
    assert (loaded.settings, loaded.memory()) == (cache.settings, cache.memory())
    assert_goes_on_alike(cache, loaded, (1, -700, 300, 1))


@pytest.mark.parametrize("length", [0, 2])
def test_a_cache_with_no_pages(path, length):
    cache = feed(KVCache(**SMALL, device="cpu"), *[1] * length)
    cache.save(path)
    assert_goes_on_alike(cache, KVCache.load(path, device="cpu"), (1, 300, 1))


def test_a_window_saved_around_its_wrap_goes_on_in_a_new_process(tmp_path):
    """Failure case 26. The window fills at 300, the ring wraps at 320, and the first page expires at 460."""
    cache = KVCache(**SMALL, device="cpu", window=300)
    steps, want = [tokens(cache, 1) for _ in range(600)], []
    lengths = [edge + offset for edge in (300, 320, 460) for offset in (-1, 0, 1)]
    for length, step in enumerate(steps):
        if length in lengths:
            cache.save(tmp_path / f"{length}.safetensors")
        want.append(cache.attend(0, *step))
    torch.save((lengths, steps, want), tmp_path / "run.pt")
    script = """
import torch, kvcache
lengths, steps, want = torch.load("run.pt")
for length in lengths:
    cache = kvcache.KVCache.load(f"{length}.safetensors", device="cpu")
    print(all(torch.equal(cache.attend(0, *step), out) for step, out in zip(steps[length:], want[length:])))
"""
    root = f"import sys; sys.path.insert(0, {str(FIXTURES.parents[1])!r})"
    done = subprocess.run([sys.executable, "-c", root + script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["True"] * 9, done.stderr


def test_it_is_a_safetensors_file_with_your_own_parts(path):
    mine = {"ids": torch.arange(5), "flag": torch.tensor([True]), "state": torch.randn(3, 2).bfloat16().T}
    mine |= {"scalar": torch.tensor(1.5), "none": torch.zeros(2, 0)}
    feed(KVCache(**SMALL, device="cpu"), 400).save(path, tensors=mine, metadata={"title": "é\n"})
    snapshot = Snapshot(path)
    assert snapshot.metadata == {"title": "é\n"}
    torch.testing.assert_close(snapshot.tensors(), mine, atol=0, rtol=0)
    with safe_open(path, "pt") as file:
        assert file.metadata()["version"] == "1"
        assert bytes(file.get_tensor("sha256").tolist()) == hashlib.sha256(path.read_bytes()[:-32]).digest()


def test_tokens_that_were_cut_stay_out_of_the_file(path):
    cache = feed(KVCache(**SMALL, device="cpu"), 300)
    q, k, v = tokens(cache, 10)
    cache.attend(0, q, k, v)
    cache.save(path)
    secret = k[0, 0, 5].numpy().tobytes()
    assert secret in path.read_bytes()
    cache.truncate(300)
    cache.save(path)
    assert secret not in path.read_bytes()


def test_saving_and_loading_stay_within_the_budget(path):
    budget = vram_for(4, device="cpu")
    cache = KVCache(**SMALL, device="cpu", vram=budget)
    cache.append(0, *tokens(cache, 40_000)[1:])
    with PeakMeter("cpu") as saving:
        cache.save(path)
    with PeakMeter("cpu") as loading:
        loaded = KVCache.load(path, device="cpu", vram=budget)
    assert path.stat().st_size > budget
    assert saving.peak + cache.memory().vram <= budget
    assert loading.peak - loaded.memory().host <= budget
    with pytest.raises(CapacityError, match="The cache is full"):
        KVCache.load(path, device="cpu", vram=budget, host="1MB")


@pytest.mark.parametrize(("name", "value"), [("k", "q8_0"), ("tail", 64), ("sinks", 0), ("window", 512)])
def test_other_settings_are_named(path, name, value):
    """Failure case 25."""
    feed(KVCache(**SMALL, device="cpu"), 10).save(path)
    with pytest.raises(SettingsError, match=rf"was saved with {name}=\w+, and this cache would have {name}={value}"):
        KVCache.load(path, device="cpu", **{name: value})


def flipped(at):
    return lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


def resealed(old, new):
    def change(data):
        assert old in data
        body = data[:-32].replace(old, new)
        return body + hashlib.sha256(body).digest()

    return change


DAMAGE = {
    "empty": (lambda data: b"", "damaged"),
    "cut short": (lambda data: data[:-1000], "damaged"),
    "longer": (lambda data: data + b"\n", "damaged"),
    "a bit in the header": (lambda data: data.replace(b'tail\\":128', b'tail\\":129'), "checksum"),
    "a bit in a page": (flipped(-500), "checksum"),
    "a bit in the checksum": (flipped(-1), "checksum"),
    "text": (lambda data: b"hello, world\n", "not a snapshot"),
    "later": (resealed(b'"version": "1"', b'"version": "2"'), "format version 2.*Upgrade"),
    "too few pages": (resealed(b"[0,6]", b"[0,5]"), "counts disagree"),
    "a page missing": (resealed(b"[0,6]", b"[1,6]"), "counts disagree"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_file_raises(path, kind):
    damage, message = DAMAGE[kind]
    feed(KVCache(**SMALL, device="cpu"), 900).save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        KVCache.load(path, device="cpu")


def test_other_files(path):
    with pytest.raises(InputError, match="No such file"):
        KVCache.load(path)
    with pytest.raises(InputError, match="Is a directory"):
        KVCache.load(path.parent)
    save_file({"weight": torch.ones(2)}, path)
    with pytest.raises(InputError, match="not a kvcache snapshot"):
        KVCache.load(path)


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    cache = feed(KVCache(**SMALL, device="cpu"), 900)
    cache.save(path)
    before = path.read_bytes()
    with pytest.raises(InputError, match="metadata must be what JSON can hold"):
        cache.save(path, metadata={"a": object()})

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Body, "fetch", interrupt)
    with pytest.raises(KeyboardInterrupt):
        cache.save(path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_saving_over_a_private_file_keeps_it_private(path):
    path.touch(0o600)
    KVCache(**SMALL, device="cpu").save(path)
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_name_that_only_looks_like_a_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    KVCache(**SMALL, device="cpu").save("~chat.safetensors")
    assert KVCache.load(tmp_path / "~chat.safetensors", device="cpu").length == 0


def test_version_1_opens(device):
    """The fixture holds the keys and values that it was fed. It must open in every release."""
    snapshot = Snapshot(FIXTURES / "snapshot-v1.safetensors")
    cache, true = KVCache.load(snapshot, device=device), snapshot.tensors()
    assert (cache.length, cache.positions.tolist()) == (300, [300, 200])
    for layer in range(2):
        seen = 300 if layer == 0 else 150
        for read, fed in zip(cache.read(layer), (true["k"], true["v"]), strict=True):
            assert (read[0].cpu() - fed[:, -seen:]).norm() < 0.12 * fed[:, -seen:].float().norm()
            assert torch.equal(read[0, :, -16:].cpu(), fed[:, -16:].float())
        q, k, v = tokens(cache, 1, layer)
        out = cache.attend(layer, q, k, v)
        assert error(out[0], attention(q[0], *(x[0] for x in cache.read(layer)))[0]) < 5e-3
