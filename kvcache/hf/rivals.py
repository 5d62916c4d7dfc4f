"""For benchmarks: the decode loops that an attached cache is timed against."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, DynamicCache, LogitsProcessor, LogitsProcessorList, StaticCache

from kvcache import capture
from kvcache.bench.case import Model
from kvcache.hf import loading, stand_ins
from kvcache.hf.stand_ins import Prompt

WARM_UP = 8  # steps that are not timed, in which rivals compile and capture
_SHORT_PROMPT = 32
_NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Timer(LogitsProcessor):
    """A loop calls it once a step, `calls` times. It waits for the device only where it notes the time."""

    def __init__(self, steps: int, every: int) -> None:
        self.calls, self.times = WARM_UP + steps + 1, list[float]()
        self._step, self._every = -WARM_UP, every

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if self._step >= 0 and not self._step % self._every:
            scores[0, 0].item()
            self.times.append(time.perf_counter())
        self._step += 1
        return scores


def mean_step(loop: Callable[[Timer], None], steps: int) -> float:
    loop(timer := Timer(steps, every=steps))
    start, stop = timer.times
    return (stop - start) / steps


def generate(model: Any, prompt: Prompt, cache: Any, timer: Timer) -> None:
    """The cache holds the prompt's past."""
    stand_ins.generate(model, prompt, cache, logits_processor=LogitsProcessorList([timer]), max_new_tokens=timer.calls)


def _dynamic(model: Any, prompt: Prompt, timer: Timer, offloading: bool = False) -> None:
    cache = DynamicCache(config=model.config, offloading=offloading)
    generate(model, prompt, stand_ins.filled(model, prompt, cache), timer)


def _no_cudnn(model: Any, prompt: Prompt, timer: Timer, offloading: bool = False) -> None:
    """Left to itself, torch may pick cuDNN, which plans again at each length."""
    with sdpa_kernel(_NOT_CUDNN):
        _dynamic(model, prompt, timer, offloading)


def _static(model: Any, prompt: Prompt, timer: Timer) -> None:
    """On a GPU, `generate` compiles the model for this cache, with CUDA graphs."""
    cache = StaticCache(config=model.config, max_cache_len=prompt.ids.shape[1] + timer.calls)
    try:
        generate(model, prompt, stand_ins.filled(model, prompt, cache), timer)
    finally:
        torch.compiler.reset()  # or the next length would be compiled with dynamic shapes


def _ideal(model: Any, prompt: Prompt, timer: Timer) -> None:
    """No `generate`, and no append: on a GPU, one graph holds the model, cuDNN on 16-bit K and V, and the argmax."""
    held = [stand_ins.keys_and_values(model, *prompt.ids.shape) for _ in model.model.layers]
    token = prompt.ids[:, -1:].clone()
    position = torch.full_like(token, prompt.ids.shape[1] - 1)

    def attend(module: Any, q: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        k, v = held[module.layer_idx]
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *_NOT_CUDNN], set_priority=True):
            return scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2), None

    def step() -> None:
        token.copy_(model(token, position_ids=position, use_cache=False).logits.float().argmax(-1))
        position.add_(1)

    AttentionInterface.register("ideal", attend)
    model.set_attn_implementation("ideal")
    try:
        run: Callable[[], None] = step
        if kind := capture.KINDS.get(token.device.type):
            graphs = kind(token.device)
            graphs.rehearse(step)
            run, _ = graphs.capture(step)
        for _ in range(timer.calls):
            run()
            timer(None, token)
            token.tolist()  # any loop has to see a token, to know when to stop
    finally:
        model.set_attn_implementation("sdpa")
        held.clear()  # the registry keeps `attend`


PEERS: dict[str, tuple[str, Callable[[Any, Prompt, Timer], None]]] = {
    "dynamic": ("DynamicCache", _dynamic),
    "dynamic_no_cudnn": ("DynamicCache, no cuDNN", _no_cudnn),
    "offloaded": ("DynamicCache, offloaded", partial(_no_cudnn, offloading=True)),
    "static": ("StaticCache, compiled", _static),
    "ideal": ("an ideal 16-bit loop", _ideal),
}


def first_tokens(sizes: tuple[Any, ...], dtype: str, device: str, attached: bool) -> float:
    """The seconds of a short prompt and one decode step, with any `attach`. It is meant for a new process."""
    shape, place = Model(*sizes), torch.device(device)
    model = stand_ins.model(shape, getattr(torch, dtype), place)
    prompt, start = Prompt.of(torch.ones(1, _SHORT_PROMPT), shape, place), time.perf_counter()
    with stand_ins.attached(model, None, {}) if attached else nullcontext() as cache:
        stand_ins.generate(model, prompt, cache, max_new_tokens=2).tolist()
        return time.perf_counter() - start


def downloaded(name: str) -> bool:
    return isinstance(try_to_load_from_cache(name, "model.safetensors"), str)


def answer(name: str, text: str, count: int, device: str) -> str:
    """What `kvcache generate` does, with transformers' own cache."""
    checkpoint = loading.Checkpoint(name)
    model = checkpoint.load(device, "auto")
    ids = torch.tensor([checkpoint.encode(text, raw=False)], device=model.device)
    output = stand_ins.generate(model, Prompt(ids, torch.ones_like(ids)), None, max_new_tokens=count)
    return checkpoint.tokenizer.decode(output[0, ids.shape[1] :])
