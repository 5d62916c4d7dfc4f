import hashlib
from pathlib import Path

import gguf
import pytest
import torch

from kvcache import InputError, KVCache, SettingsError, formats, probes
from kvcache.formats import books, conditioning, gains, planes, rules, trellis
from kvcache.formats.layout import PAGE, PageLayout, Side
from scripts import codebooks
from tests.reference import SMALL, tokens

QUANTIZED = [fmt for fmt in formats.FORMATS.values() if fmt.quantized]
# Mean squared error of the best evenly spaced levels on a unit Gaussian (J. Max, 1960, up to 5 bits).
UNIFORM_ERROR = {2: 0.1188, 3: 0.03744, 4: 0.01154, 5: 0.003490, 6: 0.001040, 8: 0.0000877}
LLOYD_MAX_ERROR = {2: 0.1175, 3: 0.03454, 4: 0.009497, 5: 0.002499}  # the same, for any levels
CUDA_ONLY = "q6_0 turbo2_0 turbo3_0 turbo4_0 turbo8_0 turbo2_tcq turbo3_tcq kvarn2 kvarn3 kvarn4 kvarn5 kvarn6 kvarn8"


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


def test_iq4_nl_follows_its_definition():
    x, table = torch.randn(200, 32), torch.tensor(gguf.quants.IQ4_NL.kvalues, dtype=torch.float32)
    first = x.gather(1, x.abs().argmax(1, keepdim=True)) / -127
    levels = table[((x / first)[..., None] - table).abs().argmin(-1)]
    scale = (x**3 * levels).sum(1, keepdim=True) / (x**2 * levels**2).sum(1, keepdim=True)
    torch.testing.assert_close(formats.get("iq4_nl").round_trip(x), scale * levels, rtol=2**-11, atol=0)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_kvarn_follows_its_definition(bits):
    x = torch.randn(PAGE, 64) * torch.logspace(0, 1, 64) * torch.logspace(0, 1, PAGE)[:, None]
    rows, columns, rounds = torch.zeros(PAGE, 1), torch.zeros(64), []
    for _ in range(16):
        columns = (columns + (x / (rows + columns).exp()).std(0).log()).clamp(-0.3, 10)
        rows = (rows + (x / (rows + columns).exp()).std(1, keepdim=True).log()).clamp(-0.3, 10)
        deviations = [(x / (rows + columns).exp()).std(axis) for axis in (0, 1)]
        rounds.append((sum(sizes.max() / sizes.min() for sizes in deviations), columns.exp()))
    scale = min(rounds, key=lambda found: found[0])[1]
    low, high = (x / scale).aminmax(dim=1, keepdim=True)
    step = (high - low) / (2**bits - 1)
    want = (((x / scale - low) / step).round() * step + low) * scale
    got = formats.get(f"kvarn{bits}").round_trip(x)
    assert ((got - want).abs() / (step * scale)).median() < 0.1  # fp16 scales move a few values to the next level
    assert relative_error(got, x) == pytest.approx(relative_error(want, x), rel=0.05)


def test_the_books_are_those_that_the_script_derives():
    assert codebooks.source() in Path(books.__file__).read_text()


@pytest.mark.parametrize(
    ("name", "excess"), [("turbo2", 1e-3), ("turbo3", 3e-3), ("turbo4", 3e-3), ("nl4", 0.02), ("nl5", 0.08)]
)
def test_uneven_levels_reach_the_error_of_lloyd_max(name, excess):
    fmt, x = formats.get(name), torch.randn(2000, 128)
    best, levels = LLOYD_MAX_ERROR[fmt.bits], torch.tensor(fmt.book.levels, dtype=torch.float64) / fmt.book.deviation
    assert codebooks.squared_error(levels).item() == pytest.approx(best, rel=excess)
    assert relative_error(fmt.round_trip(x), x) < best / (1 - best)  # what that becomes with an unbiased scale


@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("bits", [2, 3])
def test_a_trellis_has_a_fifth_less_error_than_turbo(bits, width):
    x = torch.randn(256, width)
    ours, turbo = (relative_error(formats.get(f"turbo{bits}_{kind}").round_trip(x), x) for kind in ("tcq", "0"))
    assert ours < 0.8 * min(turbo, LLOYD_MAX_ERROR[bits])


def test_viterbi_finds_the_best_of_all_paths():
    fmt, targets = formats.get("turbo2_tcq"), torch.randint(-90, 90, (20, 4)).float()
    every = torch.cartesian_prod(torch.arange(2**fmt.start_bits), *[torch.arange(4)] * 4).to(torch.uint8)
    least = (rules.levels_of(fmt, every[:, 1:], every[:, :1]) - targets[:, None]).square().sum(-1).amin(1)
    found = rules.levels_of(fmt, *trellis.search(targets, torch.tensor(fmt.book.levels).float(), fmt.bits))
    assert torch.equal((found - targets).square().sum(-1), least)


@pytest.mark.parametrize("bits", UNIFORM_ERROR)
def test_int_steps_have_the_least_error_on_a_gaussian(bits):
    x = torch.linspace(-9, 9, 2_000_001, dtype=torch.float64)
    density = (-x.square() / 2).exp()

    def squared_error(step):
        level = ((x / step).floor().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) + 0.5) * step
        return ((level - x).square() @ density / density.sum()).item()

    step = gains.GAUSSIAN_STEP[bits]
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


@pytest.mark.parametrize("name", formats.FORMATS)
def test_the_cpu_probe_times_all_but_the_cuda_only_formats(name):
    shape = {"q_heads": 2, "kv_heads": 1, "head_dim": 32, "tokens": 4096}
    for k, v in (name, "int4"), ("int4", name):
        ms = probes.attention_ms(device="cpu", k=k, v=v, **shape)
        assert ms == 0.0 if name in CUDA_ONLY.split() else ms > 0


@pytest.mark.parametrize(
    ("given", "name"),
    [(" Q4_0", "q4_0"), ("KVarN4", "kvarn4"), ("Turbo3", "turbo3_0"), ("turbo8", "turbo8_0"), ("IQ4_NL", "iq4_nl")],
)
def test_names_take_any_case_and_turbo_needs_no_suffix(given, name):
    assert formats.get(given) is formats.FORMATS[name]


@pytest.mark.parametrize(
    ("typo", "name"), [("q40", "q4_0"), ("iq4nl", "iq4_nl"), ("TURBO3-TCQ", "turbo3_tcq"), ("kvar5", "kvarn5")]
)
def test_a_typo_gets_a_suggestion(typo, name):
    with pytest.raises(SettingsError, match=rf"Unknown format '{typo.lower()}'\. Did you mean '{name}'"):
        formats.get(typo)


def test_a_block_format_refuses_a_partial_block():
    with pytest.raises(InputError, match="blocks of 32 values"):
        formats.get("q8_0").round_trip(torch.ones(40))
