"""One cache on several devices. Numbered CPUs count as apart, so they run the same code as two GPUs."""

import pytest
import torch

from kvcache import KVCache, SettingsError
from tests.memory import vram_for
from tests.reference import SMALL, tokens


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def pair(request):
    if request.param == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    return [f"{request.param}:{index}" for index in (1, 0)]


def test_two_devices_answer_as_one(pair, tmp_path):
    """Failure case 33."""
    devices, options = [*pair, pair[0]], SMALL | {"layers": 3, "batch": 2}
    split, whole = KVCache(**options, device=devices, vram_cells=128), KVCache(**options, device=pair[1])

    def compare(count):
        for layer, device in enumerate(devices):
            step = tokens(whole, count)
            got = split.attend(layer, *(x.to(device) for x in step))
            assert torch.equal(got.cpu(), whole.attend(layer, *step).cpu())

    compare(640)
    compare(1)
    for cache in (split, whole):
        cache.truncate(630)
        cache.select([1, 0, 0])
    split.fork().save(tmp_path / "split")
    split = KVCache.load(tmp_path / "split", device=devices)
    compare(16)
    assert split.positions.tolist() == [646] * 3


def test_each_device_has_the_whole_budget(pair):
    budget = vram_for(3, device=pair[0])
    cache = KVCache(**SMALL | {"layers": 2}, device=pair, vram=budget)
    for layer, device in enumerate(pair):
        cache.append(layer, *(x.to(device) for x in tokens(cache, 600)[1:]))
    assert (cache.plan.tactics, cache.memory().host) == (["gpu_resident"] * 2, 0)


def test_a_device_for_each_layer():
    with pytest.raises(SettingsError, match="device has 2 entries for 1 layers"):
        KVCache(**SMALL, device=["cpu", "cpu"])
