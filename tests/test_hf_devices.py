"""Models past one device: a device_map, offloaded weights, and tensor parallelism."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import accelerate
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

import kvcache
from kvcache import UnsupportedError
from kvcache.hf import models
from tests.models import EXACT, assert_same, generate, left_padded, tiny, tokens


@pytest.fixture
def prompt():
    return left_padded([tokens(300), tokens(21)])


def _mapped(model, folder, places):
    """The model, loaded again with each of its layers in the given place, and all else in the first."""
    model.save_pretrained(folder / "model")
    names = [f"model.{name}" for name, _ in model.model.named_children() if name != "layers"]
    device_map = dict.fromkeys([*names, "lm_head"], places[0])
    device_map |= {f"model.layers.{index}": place for index, place in enumerate(places)}
    options = {"device_map": device_map, "offload_folder": folder / "offload", "attn_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(folder / "model", **options)


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "gpt_oss"])
def test_layers_offloaded_to_disk(family, prompt, tmp_path):
    whole = tiny(family)
    model = _mapped(whole, tmp_path, ["cpu"] + ["disk"] * (len(models.layers(whole)) - 1))
    assert model.model.layers[1].self_attn.q_proj.weight.is_meta
    hooked, expected = model.forward, generate(whole, *prompt, new=3)
    assert_same(generate(model, *prompt, kvcache.attach(model, **EXACT), new=3), expected)
    kvcache.detach(model)
    assert model.forward is hooked


@pytest.mark.parametrize("preloaded", [None, ["LlamaDecoderLayer"]])
def test_a_model_that_is_offloaded_whole(preloaded):
    model, ids = tiny(), tokens(30)
    expected = generate(model, ids)
    accelerate.cpu_offload(model, "cpu", preload_module_classes=preloaded)
    assert model.device.type == "meta"
    assert_same(model(ids, past_key_values=kvcache.attach(model)).logits[:, -1], expected[1][:, 0])


def test_an_offloaded_latent_projection_is_refused(tmp_path):
    model = _mapped(tiny("deepseek_v3", first_k_dense_replace=2), tmp_path, ["cpu", "disk"])
    with pytest.raises(UnsupportedError, match=r"kv_b_proj.*offloaded"):
        kvcache.attach(model)


def test_weights_with_no_device_to_run_on_are_refused():
    model = tiny()
    model.model.layers[1].mlp.to("meta")
    with pytest.raises(UnsupportedError, match=r"layers\.1\.mlp\.gate_proj are not loaded"):
        kvcache.attach(model)


def _pretend(module, device):
    """Makes the module's weights say that they are on this device."""
    elsewhere = type("Elsewhere", (torch.nn.Parameter,), {"device": torch.device(device)})
    for weight in module.parameters():
        weight.__class__ = elsewhere


def test_each_layer_of_the_cache_gets_the_device_of_its_keys():
    model = tiny("qwen3_next")
    _pretend(model.lm_head, "cuda:1")
    assert models.geometry_of(model)["device"] == torch.device("cpu")
    _pretend(model.model.layers[2:], "cuda:1")
    assert models.geometry_of(model)["device"] == [torch.device("cpu"), torch.device("cuda:1")]
    _pretend(model.model.layers[1].self_attn.k_proj, "cuda:0")
    with pytest.raises(UnsupportedError, match=r"layer 1 is spread over several devices \(cpu, cuda:0\)"):
        kvcache.attach(model)


@pytest.mark.parametrize("family", ["llama", "gemma4_text"])
def test_layers_on_two_devices_give_the_bits_of_one(family, prompt, tmp_path):
    """A cache keeps numbered CPUs apart, as it would two GPUs."""
    model, log = tiny(family), tmp_path / "run.jsonl"
    expected = generate(model, *prompt, kvcache.attach(model, vram_cells=0), new=3)[1]
    _pretend(model.model.layers[1:], "cpu:1")
    assert torch.equal(generate(model, *prompt, kvcache.attach(model, vram_cells=0, audit=log), new=3)[1], expected)
    events = [json.loads(line) for line in log.read_text().splitlines()]
    assert len({event["run"] for event in events if event["event"] == "settings" and event["batch"] == 2}) == 2


@pytest.mark.parametrize(("field", "name"), [("pp_size", "pipeline parallelism"), ("fsdp_size", "FSDP")])
def test_other_ways_of_splitting_are_refused(field, name):
    model = tiny()
    model.config.distributed_config = SimpleNamespace(**{field: 2})
    with pytest.raises(UnsupportedError, match=name):
        kvcache.attach(model)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("family", ["llama", "gemma4_text"])
@pytest.mark.parametrize("current", [0, 1])
def test_layers_on_two_gpus_give_the_tokens_of_one(family, current, prompt, tmp_path):
    whole, prompt = tiny(family), [each.to(0) for each in prompt]
    layers = len(models.layers(whole))
    model = _mapped(whole, tmp_path, [0] * (layers // 2) + [1] * (layers - layers // 2))
    expected = generate(whole.to(0), *prompt, kvcache.attach(whole, vram_cells=128))
    with torch.cuda.device(current):
        cache = kvcache.attach(model, vram_cells=128)
        assert_same(generate(model, *prompt, cache), expected)
    assert cache.route == "cuda"


@pytest.mark.gpu
def test_layers_offloaded_from_a_gpu_attend_on_it(prompt, tmp_path):
    whole, prompt = tiny(), [each.to(0) for each in prompt]
    model = _mapped(whole, tmp_path, [0, "cpu"])
    cache = kvcache.attach(model)
    assert_same(generate(model, *prompt, cache), generate(whole.to(0), *prompt, kvcache.attach(whole)))
    assert cache.route == "cuda"


class TestTwoRanks:
    # Each model, and the query and KV heads of one rank. Phi-3's plan and OLMo 2's leave attention whole.
    MODELS = (
        ("llama", {}, (2, 1)),
        ("phi3", {}, (4, 2)),
        ("olmo2", {}, (4, 2)),
        ("qwen3_5_text", {}, (2, 1)),
        ("deepseek_v2", {"first_k_dense_replace": 2}, (2, 1)),
    )

    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, tmp_path_factory):
        folder, expected = tmp_path_factory.mktemp("ranks"), {}
        torch.manual_seed(0)
        prompt = left_padded([tokens(300), tokens(21)])
        torch.save(prompt, folder / "prompt.pt")
        for family, fields, _ in cls.MODELS:
            model = tiny(family, **fields)
            model.save_pretrained(folder / family)
            expected[family] = generate(model, *prompt, new=3)
        tiny(num_key_value_heads=1).save_pretrained(folder / "indivisible")

        shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        shared["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        command, root = [sys.executable, "-m", "tests.rank", str(folder)], Path(__file__).parents[1]
        ranks = [
            subprocess.Popen(command, cwd=root, env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank})
            for rank in "01"
        ]
        try:
            assert [rank.wait(300) for rank in ranks] == [0, 0]
        finally:
            for rank in ranks:
                rank.kill()
        results = [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]
        return SimpleNamespace(folder=folder, expected=expected, ranks=results)

    @pytest.mark.parametrize(("family", "heads"), [(family, heads) for family, _, heads in MODELS])
    def test_they_give_the_answers_of_one_process(self, run, family, heads):
        for rank in run.ranks:
            assert_same(rank[family]["generated"], run.expected[family])
            assert rank[family]["heads"] == heads
            assert rank[family]["spilled"] > 0

    def test_each_has_a_log(self, run):
        logs = sorted((run.folder / "llama").glob("*.jsonl"))
        assert [log.name for log in logs] == ["run.rank0.jsonl", "run.rank1.jsonl"]
        first, second = ({json.loads(line)["run"] for line in log.read_text().splitlines()} for log in logs)
        assert first
        assert second
        assert not first & second

    def test_they_reserve_within_their_shares_of_the_host(self, run):
        for rank in run.ranks:
            assert 0 < rank["llama"]["reserved_within"] < psutil.virtual_memory().total / 2

    def test_heads_that_do_not_divide_are_refused(self, run):
        for rank in run.ranks:
            assert "1 heads of k_proj cannot be divided among 2 ranks" in rank["indivisible"]["refusal"]
