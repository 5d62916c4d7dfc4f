"""The time of a greedy token through `model.generate`, prefill aside. Each rival has the device to itself in turn."""

import gc
import inspect
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from transformers import AttentionInterface, DynamicCache, LogitsProcessor, LogitsProcessorList, StaticCache

import kvcache
from benchmarks import models
from benchmarks.cases import Result
from kvcache.formats.layout import PAGE

WARM_UP = 8  # steps that are not timed, in which rivals compile and capture
STEPS = PAGE  # so ours seals exactly once
_OFFLOADED_STEPS = 16  # all alike, and slow

Rival = Callable[[Any, Tensor], float]  # a model and a prompt, to the seconds of a token


class _Timer(LogitsProcessor):
    """Called once a step. It waits for the device only at either end."""

    def __init__(self, steps: int) -> None:
        self.steps, self.calls, self._times = steps, WARM_UP + steps + 1, list[float]()
        self._step = 0

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if self._step in (WARM_UP, WARM_UP + self.steps):
            scores[0, 0].item()
            self._times.append(time.perf_counter())
        self._step += 1
        return scores

    @property
    def seconds(self) -> float:
        start, stop = self._times
        return (stop - start) / self.steps


def _generate(model: Any, ids: Tensor, cache: Any, steps: int | None = None) -> float:
    """The cache holds all of `ids` but the last."""
    timer = _Timer(steps or STEPS)
    keyword = "cache" if "cache" in inspect.signature(model.model.forward).parameters else "past_key_values"
    options = {keyword: cache, "logits_processor": LogitsProcessorList([timer]), "max_new_tokens": timer.calls}
    model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)
    return timer.seconds


def ours(model: Any, ids: Tensor, **settings: Any) -> float:
    cache = models.attached_cache(model, ids[:, :-1], **settings)
    try:
        return _generate(model, ids, cache)
    finally:
        cache.close()
        kvcache.detach(model)


def dynamic(model: Any, ids: Tensor, steps: int | None = None, offloading: bool = False) -> float:
    cache = DynamicCache(config=model.config, offloading=offloading)
    return _generate(model, ids, models.stock_cache(model, ids[:, :-1], cache), steps)


def flash(model: Any, ids: Tensor) -> float:
    """Left to itself, torch may pick cuDNN, which plans again at each length."""
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return dynamic(model, ids)


def static(model: Any, ids: Tensor) -> float:
    """On a GPU, `generate` compiles the model for this cache, with CUDA graphs."""
    cache = StaticCache(config=model.config, max_cache_len=ids.shape[1] + WARM_UP + STEPS + 1)
    try:
        return _generate(model, ids, models.stock_cache(model, ids[:, :-1], cache))
    finally:
        torch.compiler.reset()  # or the next length would be compiled with dynamic shapes


def ideal(model: Any, ids: Tensor) -> float:
    """No `generate`, and no append: on a GPU, one graph holds the model, cuDNN on 16-bit K and V, and the argmax."""
    held = [models.keys_and_values(model, ids.shape[1] - 1) for _ in model.model.layers]
    token, position = ids[:, -1:].clone(), ids.new_full((1, 1), ids.shape[1] - 1)

    def attend(module: Any, q: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if q.is_cuda else SDPBackend.FLASH_ATTENTION):
            return sdpa(q, *held[module.layer_idx], enable_gqa=True).transpose(1, 2), None

    def step() -> None:
        token.copy_(model(token, position_ids=position, use_cache=False).logits.float().argmax(-1))
        position.add_(1)

    AttentionInterface.register("ideal", attend)
    model.set_attn_implementation("ideal")
    try:
        run, timer = _captured(step) if ids.is_cuda else step, _Timer(STEPS)
        for _ in range(timer.calls):
            run()
            timer(None, token)
            token.item()  # any loop has to see a token, to know when to stop
        return timer.seconds
    finally:
        model.set_attn_implementation("sdpa")
        held.clear()  # the registry keeps `attend`


def _captured(step: Callable[[], None]) -> Callable[[], None]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # cuDNN and cuBLAS set themselves up, which cannot be captured
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


PEERS: dict[str, Rival] = {
    "DynamicCache": dynamic,
    "DynamicCache, flash forced": flash,
    "StaticCache, compiled": static,
    "an ideal 16-bit loop": ideal,
}


def _compare(
    case: str, model: Any, length: int, mine: Rival, peers: dict[str, Rival], rounds: int = 1
) -> Iterator[Result]:
    ids = torch.randint(model.config.vocab_size, (1, length + 1), device=model.device)
    rivals = {"ours": mine} | peers
    times: dict[str, list[float]] = {name: [] for name in rivals}
    with torch.no_grad():
        for name in list(rivals) * rounds:
            gc.collect()
            torch.cuda.empty_cache()
            times[name].append(rivals[name](model, ids))
    for name in peers:
        yield Result(case, statistics.median(times["ours"]), statistics.median(times[name]), name, whole_model=True)


def resident(model: Any, length: int, peers: Sequence[str], rounds: int = 1) -> Iterator[Result]:
    """On a GPU keep to one round, as in a second cuDNN would have its plan for each length ready."""
    return _compare(f"generate at {length:,}", model, length, ours, {name: PEERS[name] for name in peers}, rounds)


def on_the_host(model: Any, length: int) -> Iterator[Result]:
    peers: dict[str, Rival] = {"DynamicCache, offloaded": partial(dynamic, steps=_OFFLOADED_STEPS, offloading=True)}
    return _compare(f"generate at {length:,}, all on the host", model, length, partial(ours, vram_cells=0), peers)
