"""One suite for every route and format: the output is float64 attention over what each query should see."""

import pytest
import torch

from kvcache import KVCache
from kvcache.formats import FORMATS
from kvcache.kernels.support import CUDA_ONLY
from tests.reference import SMALL, TOLERANCE, Checked, attention, error, tokens

DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def mixed(names):
    """Each once as K and once as V, beside a format of another kind."""
    return list(zip(names, names[5:] + names[:5], strict=True))


@pytest.mark.parametrize(("k", "v"), mixed([name for name in FORMATS if name not in CUDA_ONLY]))
def test_each_format_as_k_and_as_v(device, k, v):
    """Failure case 18, and each length around the first two seals."""
    cache = Checked(device, k=k, v=v)
    for count in (254, 1, 1, 1, 1, 124, 1, 1, 1, 1, 512, 1, 2, 5):
        cache.feed(count)


@pytest.mark.parametrize("device", ["generic", "harness", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize(("k", "v"), mixed([name for name in FORMATS if name in CUDA_ONLY]))
def test_each_cuda_only_format_as_k_and_as_v(device, k, v):
    """Failure case 18."""
    cache = Checked(device, k=k, v=v)
    for count in (255, 1, 1, 512, 1, 2, 5):
        cache.feed(count)


@pytest.mark.parametrize("tail", [0, 1, 100, 128, 300])
def test_lengths_around_every_boundary(device, tail):
    cache = Checked(device, tail=tail)
    edges = {0, 4, 32, tail, *range(128, 800, 128), *range(128 + tail, 800, 128), cache.spec.ring_slots}
    for length in sorted({edge + step for edge in edges for step in (-1, 0, 1, 2)} - {-1, 0}):
        if gap := length - 1 - cache.cache.length:
            cache.feed(gap)
        cache.feed(1)


@pytest.mark.parametrize("tail", [0, 7, 128])
def test_drafts_that_straddle_a_seal(device, tail):
    cache = Checked(device, tail=tail)
    for count in (120 + tail, 16, 3, 107, 4, 112, 16, 16):
        cache.feed(count)


@pytest.mark.parametrize("sinks", [0, 1, 33, 200])
def test_sinks(device, sinks):
    cache = Checked(device, sinks=sinks)
    for count in (1, 2, 16, 30, 1, 500, 1, 40, 2):
        cache.feed(count)


@pytest.mark.parametrize(
    ("dim", "v_dim", "group"),
    [(8, 8, 2), (72, 72, 1), (80, 80, 7), (96, 96, 6), (128, 128, 4), (128, 128, 16), (192, 128, 2), (512, 512, 2)],
)
def test_geometries(device, dim, v_dim, group):
    """Failure case 15."""
    cache = Checked(device, head_dim=dim, v_head_dim=v_dim, q_heads=2 * group)
    for count in (400, 1, 2, 40):
        cache.feed(count)


@pytest.mark.parametrize(("k", "v"), [("f16", "q4_0"), ("int4", "int4")])
def test_wide_heads_with_drafts(device, k, v):
    """Failure cases 15 and 18."""
    cache = Checked(device, head_dim=256, q_heads=6, kv_heads=1, k=k, v=v)
    for count in (1280, 1, 2, 3, 4, 5):
        cache.feed(count)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("order", [(0, 2, 1, 3), (3, 1, 0, 2)])
def test_transposed_views_with_an_offset(device, dtype, order):
    """Failure case 24."""

    def awkward(x):
        stored = x.permute(order)
        view = x.new_empty(x.numel() + 1)[1:].view(stored.shape).copy_(stored)
        return view.permute(torch.tensor(order).argsort().tolist())

    cache = Checked(device, dtype=dtype, batch=2)
    for count in (400, 1, 2, 30):
        cache.attend(*map(awkward, tokens(cache.cache, count)))


@pytest.mark.parametrize("options", [{"scale": 0.3}, {"softcap": 2.0}, {"sink_logits": torch.tensor([-5.0, 0, 5, 9])}])
@pytest.mark.filterwarnings("ignore:kvcache prefills by plain matrix products")
def test_scoring_options(device, options):
    cache = Checked(device)
    for count in (1, 600, 1, 2, 300):
        cache.feed(count, **options)


@pytest.mark.parametrize(("window", "sinks"), [(6, 0), (100, 4), (500, 4)])
def test_windows(device, window, sinks):
    cache = Checked(device, window=window, sinks=sinks)
    for count in (3, 16, 1, 700, 1, 2, 310, 1, 1500, 16):
        cache.feed(count)


def test_padding_anywhere(device):
    cache = Checked(device, batch=3)
    for spans in (
        [(387, 400), (392, 400), (0, 400)],
        [(0, 1)] * 3,
        [(0, 2), (1, 2), (0, 0)],
        [(0, 300), (0, 9), (5, 300)],
    ):
        width = max(stop for _, stop in spans)
        mask = torch.tensor([[start <= at < stop for at in range(width)] for start, stop in spans], device=device)
        cache.feed(width, mask=mask)
    cache.feed(1)
    cache.feed(40)
    assert cache.cache.length == 744
    assert cache.cache.positions.tolist() == [357, 60, 737]


@pytest.mark.parametrize("window", [None, 300])
@pytest.mark.parametrize("device", ["cpu", "harness", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_short_call_onto_a_long_cache_is_decoded(device, window):
    cache = KVCache(**SMALL | {"q_heads": 2, "kv_heads": 1}, device=device, window=window)
    cache.append(0, *tokens(cache, 2150)[1:])
    twin, step = cache.fork(), tokens(cache, 40)
    parts = [twin.attend(0, *part) for part in zip(*(x.split(16, 2) for x in step), strict=True)]
    for store in (False, True):
        assert torch.equal(cache.attend(0, *step, store=store), torch.cat(parts, 2))


def test_a_long_body_is_split_among_many_workers(device):
    cache = KVCache(**SMALL, device=device)
    cache.append(0, *tokens(cache, 9000)[1:])
    q, k, v = tokens(cache, 1)
    assert error(cache.attend(0, q, k, v), attention(q, *cache.read(0))[0]) < TOLERANCE[cache.dtype]
