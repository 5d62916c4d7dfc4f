"""What the cpu route promises beyond the conformance suite."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch

from kvcache import KVCache
from kvcache.formats import pages
from kvcache.kernels.cpu import native, route, threads
from kvcache.kernels.cpu.jit import compiler, launch
from tests.reference import SMALL, Checked, error, tokens


@pytest.fixture(autouse=True)
def _restore_threads():
    count = torch.get_num_threads()
    yield
    torch.set_num_threads(count)


def decode(past, new, thread_count=1):
    """The output for `new` tokens after `past` ones. Each is (q, k, v)."""
    torch.set_num_threads(1)
    cache = KVCache(**SMALL | {"q_heads": past[0].shape[1]}, batch=len(past[0]), device="cpu")
    cache.append(0, *past[1:])
    torch.set_num_threads(thread_count)
    return cache.attend(0, *new)


def sequence(past, new, **options):
    cache = KVCache(**SMALL | options, device="cpu")
    return tokens(cache, past), tokens(cache, new)


@pytest.mark.parametrize("count", [2, 5])
def test_bits_do_not_depend_on_the_threads(count):
    past, new = sequence(3000, 3)
    assert torch.equal(decode(past, new, count), decode(past, new))


def test_without_openmp_python_threads_give_the_same_bits(monkeypatch):
    past, new = sequence(3000, 3)
    want = decode(past, new)
    monkeypatch.setattr(threads, "_OPENMP_ENTRY", "absent")
    monkeypatch.setattr(route, "_plan", route._plan.__wrapped__)
    assert torch.equal(decode(past, new, 3), want)


def test_bits_do_not_depend_on_other_rows_in_a_batch_of_several_waves():
    past, new = sequence(700, 16, batch=6, q_heads=16)
    assert torch.equal(decode(past, new, 2)[5:], decode([x[5:] for x in past], [x[5:] for x in new]))


def test_python_threads_decode_their_own_caches_at_once():
    def generate(inputs):
        cache = KVCache(**SMALL, device="cpu")
        cache.append(0, *inputs[0][1:])
        return torch.cat([cache.attend(0, *inputs[1]) for _ in range(40)])

    inputs = [sequence(length, 2) for length in (1500, 2500)]
    with ThreadPoolExecutor() as pool:
        for got, want in zip(list(pool.map(generate, inputs)), map(generate, inputs), strict=True):
            assert torch.equal(got, want)


@pytest.mark.parametrize("fmt", ["int4", "q8_0", "f16"])
@pytest.mark.parametrize(
    ("dtype", "change"),
    [
        pytest.param(torch.float16, lambda q, k, v: (q, k + 300, v), id="offset keys"),
        pytest.param(torch.float16, lambda q, k, v: (q * 200, k * 200, v), id="scores past fp16"),
        pytest.param(torch.bfloat16, lambda q, k, v: (q * 1e-5, k * 1e5, v * 1e5), id="values past fp16"),
        pytest.param(torch.float16, lambda q, k, v: (q, k, v * 1e-3), id="small values"),
        pytest.param(torch.float16, lambda q, k, v: (q, k * 0 + 1, v * 0 + 1), id="one token repeated"),
        pytest.param(torch.float16, lambda q, k, v: (q * 16, k, v), id="peaked softmax"),
    ],
)
def test_integer_products_hold_on_hard_inputs(fmt, dtype, change):
    cache = Checked("cpu", k=fmt, v=fmt, dtype=dtype)
    past, new = (change(*tokens(cache.cache, count)) for count in (900, 8))
    cache.cache.append(0, *past[1:])
    cache.true = [[x[0].float() for x in past[1:]]]
    cache.attend(*new)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_finite_value_comes_through_unchanged(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    v = every.where(every.isfinite(), 0).view(1, 128, 1, 512)
    cache = KVCache(layers=1, q_heads=128, kv_heads=128, head_dim=512, dtype=dtype, device="cpu")
    assert torch.equal(cache.attend(0, torch.zeros_like(v), torch.zeros_like(v), v), v)


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Loads one small function as a new process would, and says whether it had to compile."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(native, "_PACKAGE", shutil.copytree(native._PACKAGE, tmp_path / "kvcache"))
    monkeypatch.setattr(native, "_fingerprint", native._fingerprint.__wrapped__)
    monkeypatch.setattr(compiler, "object_code", spy := Mock(return_value=compiler.object_code(launch.launcher())))

    def load():
        spy.reset_mock()
        assert native._engine.__wrapped__("launch", "launcher", ()).get_function_address(native.ENTRY)
        return spy.called

    return load


def test_machine_code_is_reused_until_it_is_damaged_or_a_source_changes(compiles, tmp_path):
    assert [compiles(), compiles()] == [True, False]
    (stored,) = (tmp_path / "cache").rglob("*.bin")
    stored.write_bytes(stored.read_bytes()[:-100])
    assert [compiles(), compiles()] == [True, False]
    (tmp_path / "kvcache/kernels/cpu/jit/vectors.py").write_text("# edited")
    assert [compiles(), compiles()] == [True, False]


def test_with_nowhere_to_write_it_compiles_each_time(compiles, tmp_path):
    (tmp_path / "cache").write_text("a file, where a folder should be")
    assert [compiles(), compiles()] == [True, True]


@pytest.mark.parametrize(("k", "v", "dim"), [("nl4", "int4", 128), ("q5_1", "q8_0", 80), ("iq4_nl", "q4_1", 160)])
def test_unpacking_gives_the_values_of_torch_on_any_threads(k, v, dim):
    cache = KVCache(**SMALL | {"head_dim": dim}, device="cpu", k=k, v=v)
    layout, codec = cache.specs[0].layout, cache._stack.engines[0].route.codec
    keys, values, energy = torch.randn(3, 5, 128, layout.k.width)
    data = pages.encode(layout, keys * 1e6 + 1e6, values * 1e-6, energy.square(), torch.ones(5, 128, 1, dtype=bool))
    torch.set_num_threads(1)
    alone = codec.unpack(layout, data)
    torch.set_num_threads(3)
    for got, same, want in zip(alone, codec.unpack(layout, data), pages.decode(layout, data), strict=True):
        assert torch.equal(got, same)
        assert error(got, want) < 1e-6


@pytest.mark.parametrize("group", [5, 10, 15])
def test_a_query_gets_the_same_bits_however_many_share_its_pages(group):
    past, new = sequence(700, 1, q_heads=2 * group)
    last = [past[0][:, group - 1 :: group], *past[1:]], [new[0][:, group - 1 :: group], *new[1:]]
    assert torch.equal(decode(past, new)[:, group - 1 :: group], decode(*last))
