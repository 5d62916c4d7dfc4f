import hashlib

import gguf
import pytest
import torch

from kvcache import InputError, KVCache, SettingsError, formats
from kvcache.formats import conditioning, planes, rules
from kvcache.formats.layout import PAGE, PageLayout, Side
from tests.reference import SMALL, tokens

QUANTIZED = [fmt for fmt in formats.FORMATS.values() if fmt.quantized]
# Mean squared error of the best evenly spaced levels on a unit Gaussian (J. Max, 1960, up to 5 bits).
UNIFORM_ERROR = {2: 0.1188, 3: 0.03744, 4: 0.01154, 5: 0.003490, 6: 0.001040, 8: 0.0000877}


def relative_error(got, want):
    return ((got - want.float()).square().sum() / want.float().square().sum()).item()


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"])
def test_ggml_formats_give_the_values_of_gguf(name):
    x = torch.randn(500, 64) * torch.logspace(-6, 3, 500)[:, None]
    x[0], x[1], x[2] = 0, torch.arange(64) - 31.5, torch.arange(64).remainder(32) * -4 - 2.5  # zeros, and ties
    x[2, ::32] = 127
    kind = gguf.GGMLQuantizationType[name.upper()]
    want = gguf.quants.dequantize(gguf.quants.quantize(x.numpy(), kind), kind)
    assert torch.equal(formats.get(name).round_trip(x), torch.from_numpy(want))


def test_q6_0_follows_its_definition():
    x = torch.zeros(32).index_copy(0, torch.arange(5), torch.tensor([-8.0, 8.0, 0.13, 0.12, -3.3]))
    assert formats.get("q6_0").round_trip(x)[:6].tolist() == [-8, 7.75, 0.25, 0, -3.25, 0]


@pytest.mark.parametrize("bits", UNIFORM_ERROR)
def test_int_steps_have_the_least_error_on_a_gaussian(bits):
    x = torch.linspace(-9, 9, 2_000_001, dtype=torch.float64)
    density = (-x.square() / 2).exp()

    def squared_error(step):
        level = ((x / step).floor().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) + 0.5) * step
        return ((level - x).square() @ density / density.sum()).item()

    step = rules.GAUSSIAN_STEP[bits]
    assert squared_error(step) == pytest.approx(UNIFORM_ERROR[bits], rel=3e-3)
    assert squared_error(step) < min(squared_error(step * 0.98), squared_error(step * 1.02))


@pytest.mark.parametrize("bits", UNIFORM_ERROR)
def test_int_formats_are_unbiased_and_near_that_error(bits):
    x = torch.randn(2000, 128)
    coded = formats.get(f"int{bits}").round_trip(x)
    torch.testing.assert_close((coded * x).sum(-1), x.square().sum(-1), rtol=1e-3, atol=0)
    assert relative_error(coded, x) < UNIFORM_ERROR[bits] / (1 - UNIFORM_ERROR[bits])


@pytest.mark.parametrize("fmt", formats.FORMATS.values(), ids=formats.FORMATS)
def test_zeros_stay_zeros(fmt):
    assert not fmt.round_trip(torch.zeros(2, 64)).any()


@pytest.mark.parametrize("is_key", [True, False])
@pytest.mark.parametrize("fmt", QUANTIZED, ids=lambda fmt: fmt.name)
def test_planes_hold_every_code(fmt, is_key):
    side = Side(fmt, 96, is_key)
    coded = torch.randint(2**fmt.bits, (3, PAGE, 96), dtype=torch.uint8)
    packed = torch.cat(planes.pack(side, coded), 1)
    assert packed.shape == (3, side.scales_at)
    assert torch.equal(planes.unpack(side, packed), coded)


@pytest.mark.parametrize("width", [32, 96, 128, 512])
def test_the_rotation_is_orthogonal(width):
    rotation = conditioning.rotation(width, torch.device("cpu"))
    torch.testing.assert_close(rotation @ rotation.T, torch.eye(width))


def test_the_signs_never_change():
    assert hashlib.sha256(conditioning.sign_bits(512)).hexdigest()[:16] == "497669448add2635"


@pytest.mark.parametrize(("dim", "bits"), [(64, 4.4375), (128, 4.28125)])
def test_bits_a_value_of_the_default(dim, bits):
    layout = PageLayout.of(formats.get("int4"), formats.get("int4"), dim, dim)
    assert 8 * layout.nbytes / (2 * PAGE * dim) == bits


@pytest.mark.parametrize("name", formats.FORMATS)
def test_read_gives_exact_ends_and_a_body_with_the_error_of_its_format(name):
    cache = KVCache(**SMALL | {"dtype": torch.float32}, device="cpu", k=name, v=name, allow_generic=True)
    q, k, v = tokens(cache, 900)
    cache.attend(0, q, k, v)
    exact, body = [*range(4), *range(768, 900)], slice(4, 768)
    own = relative_error(formats.get(name).round_trip(v), v)
    for got, want in zip(cache.read(0), (k, v), strict=True):
        assert torch.equal(got[:, :, exact], want[:, :, exact])
        assert 0.5 * own <= relative_error(got[:, :, body], want[:, :, body]) <= 1.1 * own


def test_names():
    assert formats.get(" Q4_0") is formats.get("q4_0")
    with pytest.raises(SettingsError, match=r"Unknown format 'q40'\. Did you mean 'q4_0'"):
        formats.get("q40")
    with pytest.raises(InputError, match="blocks of 32 values"):
        formats.get("q8_0").round_trip(torch.ones(40))
