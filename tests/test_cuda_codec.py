"""The kernels that seal and unpack pages, against the torch codec."""

import pytest
import torch

from kvcache import KVCache, formats
from kvcache.formats import pages, planes
from kvcache.formats.layout import PAGE, PageLayout
from kvcache.kernels.cuda.codec import CudaCodec
from kvcache.kernels.cuda.driver import Driver
from tests.harness import HarnessDriver, HarnessRoute
from tests.memory import least_vram
from tests.reference import SMALL, Checked, error, tokens

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
pytestmark = pytest.mark.parametrize("device", ["harness", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)


@pytest.fixture(autouse=True)
def _with_kernels(monkeypatch):
    monkeypatch.setattr(HarnessRoute, "codec_type", CudaCodec)


def make(device, k, v, k_dim=64, v_dim=64, dtype=F16):
    """A codec, and the arguments of `encode` for three pages. The first has sinks, whose places hold NaN."""
    layout, device = PageLayout.of(formats.get(k), formats.get(v), k_dim, v_dim), torch.empty(0, device=device).device
    keys, energy, values = (torch.randn(3, PAGE, side.width) for side in (layout.k, layout.k, layout.v))
    keys = keys * torch.linspace(0, 3, layout.k.width) + torch.arange(layout.k.width).sin()
    energy, values = energy.square() * torch.linspace(2, 0, layout.k.width), values * torch.rand(3, PAGE, 1).add(0.1)
    real = torch.ones(3, PAGE, 1, dtype=torch.bool)
    real[0, :4] = False
    given = [x.where(real, torch.nan).to(device, kind) for x, kind in ((keys, dtype), (values, dtype), (energy, BF16))]
    codec = CudaCodec((Driver if device.type == "cuda" else HarnessDriver)(device), [layout], dtype)
    return codec, [layout, *given[:2], given[2] if layout.k.conditioned else None, real.to(device)]


def assert_alike(layout, ours, theirs, k, v, real):
    """Sums in another order may move a value across a border, or break a near tie between gains the other way."""
    assert torch.equal(ours[:, layout.trailer_at :], theirs[:, layout.trailer_at :])
    for side, at in (layout.k, 0), (layout.v, layout.k.nbytes):
        codes = [planes.unpack(side, data[:, at:])[real[..., 0]] for data in (ours, theirs)]
        assert (codes[0] == codes[1]).all(-1).float().mean() > 0.97
    for got, want, true in zip(pages.decode(layout, ours), pages.decode(layout, theirs), (k, v), strict=True):
        errors = [(x.double() - true).where(real, 0).norm().item() for x in (got, want)]
        assert errors[0] == pytest.approx(errors[1], rel=2e-3)


@pytest.mark.parametrize(
    "case",
    [
        ("nl4", "int4"),
        ("int5", "nl3", 96, 32, F32),
        ("int2", "int8", 32, 288, BF16),
        ("turbo4", "int6", 576, 128, BF16),
    ],
    ids=str,
)
def test_sealing_follows_the_torch_rule(device, case):
    codec, (layout, k, v, energy, real) = make(device, *case)
    ours = codec.encode(layout, k, v, energy, real)
    assert_alike(layout, ours, pages.encode(layout, k, v, energy, real), k, v, real)
    assert torch.equal(codec.encode(layout, k[1:2], v[1:2], energy[1:2], real[1:2]), ours[1:2])


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_values_of_any_size(device, size):
    codec, (layout, k, v, energy, real) = make(device, "int2", "int8", 32, 288, BF16)
    given = layout, k * size, v / size, energy, real
    ours = codec.encode(*given)
    assert_alike(layout, ours, pages.encode(*given), k * size, v / size, real)
    for got, want in zip(codec.unpack(layout, ours), pages.decode(layout, ours), strict=True):
        assert error(got[:, 4:], want[:, 4:]) < 2**-8


def test_constant_keys_zeros_and_nan(device):
    codec, (layout, k, v, energy, real) = make(device, "nl4", "int4")
    k[1], v[1], energy[1] = 3, 0, 0
    k[2, 7, 5] = v[2, 7, 5] = torch.nan
    keys, values = codec.unpack(layout, codec.encode(layout, k, v, energy, real))
    assert (keys[1].unique().tolist(), values[1].unique().tolist()) == ([3], [0])
    assert [x[2, 7, 5].isnan().item() for x in (keys, values)] == [True, True]
    assert [x[0].isfinite().all().item() for x in (keys, values)] == [True, True]


@pytest.mark.parametrize(
    ("k", "v"),
    [
        ("nl5", "q5_1"),
        ("q4_1", "kvarn3"),
        ("kvarn4", "turbo3_tcq"),
        ("turbo2_tcq", "iq4_nl"),
        ("q8_0", "turbo8_0"),
        ("f16", "int4"),
    ],
)
def test_unpacking_gives_the_values_of_torch(device, k, v):
    codec, given = make(device, k, v, 96, 64, F32)
    data = codec.encode(*given)
    assert torch.equal(data, pages.encode(*given))
    for got, want in zip(codec.unpack(given[0], data), pages.decode(given[0], data), strict=True):
        assert error(got[:, 4:], want[:, 4:]) < 1e-5


def test_a_cache_seals_and_prefills_with_no_torch_codec(device, monkeypatch):
    checked = Checked(device, k="nl4", v="int4", batch=2)
    for count in (255, 1, 1, 400, 2, 300, 1):
        checked.feed(count)
    monkeypatch.setattr(pages, "encode", None)
    monkeypatch.setattr(pages, "decode", None)
    options = SMALL | {"device": device, "k": "nl4", "v": "int4"}
    free, spilled = KVCache(**options), KVCache(**options, vram=least_vram(**options))
    for count in (700, 300, 1):
        step = tokens(free, count)
        assert torch.equal(spilled.attend(0, *step), free.attend(0, *step))
    assert spilled.memory().host
