"""`kvcache generate`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvcache import files
from kvcache.cli import flags, terminal, text
from kvcache.errors import CapacityError
from kvcache.layered import spell
from kvcache.sizes import compared, describe
from kvcache.spec import dtype_name

if TYPE_CHECKING:
    from kvcache.blueprint import Memory
    from kvcache.cache import KVCache
    from kvcache.hf.streaming import Rate, Speeds


@flags.with_settings
def generate(
    model: flags.Model,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="The prompt.")] = None,
    prompt_file: Annotated[Path | None, typer.Option(metavar="FILE", help="The prompt, from a UTF-8 file.")] = None,
    max_new_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="Stop after this many tokens.")] = 256,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text as it is, with no chat template.")] = False,
    device: flags.Device = None,
    dtype: flags.ModelDtype = flags.Dtype.auto,
    *,
    settings: dict[str, Any],
) -> None:
    """Stream a model's greedy answer to a prompt, then report speed, memory and route."""
    files.check_apart("--audit", settings.get("audit"), prompt_file)
    prompt = text.prompt(prompt, prompt_file)
    with terminal.console.status("Starting"):
        from kvcache.hf import attach, loading, streaming

    loading.quieten(show_downloads=terminal.console.is_interactive)
    checkpoint = loading.Checkpoint(model)
    ids = checkpoint.encode(prompt, raw)
    warn_if_too_long(len(ids), max_new_tokens, checkpoint.trained_length)
    with explaining_memory():
        network = checkpoint.load(device, dtype.value)
        with terminal.console.status("Preparing kernels"):
            cache = attach(network, **settings)
            streaming.warm_up(network, cache)
        with terminal.progress("Prefill", len(ids)) as on_prefill:
            tokenizer = checkpoint.tokenizer
            speeds = streaming.stream(network, tokenizer, cache, ids, max_new_tokens, on_prefill, terminal.write)
    terminal.write("\n")
    _report(speeds, cache.kv)
    cache.close()


@contextmanager
def explaining_memory(remedy: str = "Lower --vram, or use a smaller model or --device cpu") -> Iterator[None]:
    import torch

    try:
        yield
    except torch.OutOfMemoryError:
        raise CapacityError("The device has no memory left for the model", remedy) from None


def warn_if_too_long(prompt: int, new: int, trained: int) -> None:
    limit = f"the {trained:,} that this model was trained on"
    if prompt > trained:
        terminal.warn(
            f"The prompt has {prompt:,} tokens, past {limit}. Expect poor text with any cache, or shorten it."
        )
    elif prompt + new > trained:
        terminal.warn(f"After {trained - prompt:,} new tokens the text passes {limit}, and may get worse.")


def _report(speeds: "Speeds", kv: "KVCache") -> None:
    memory, settings, dtype = kv.memory(), kv.settings, dtype_name(kv.dtype)
    rows = {
        "prefill": _speed(speeds.prefill),
        "decode": _speed(speeds.decode),
        "cache": f"{describe(memory.vram)} vram + {describe(memory.host)} host",
        "16-bit": _against_dense(memory),
        "route": f"{kv.route} (K {spell(settings.k)}, V {spell(settings.v)}, tail of {settings.tail} in {dtype})",
    }
    terminal.console.print()
    for label, value in rows.items():
        terminal.console.print(f"{label:<8}", style="dim", end=" ")
        terminal.console.print(value, soft_wrap=True)


def _speed(rate: "Rate") -> str:
    if not rate.tokens:
        return "no steps to time"
    return f"{rate.tokens / rate.seconds:,.1f} tokens/s ({rate.tokens:,} in {rate.seconds:.2f} s)"


def _against_dense(memory: "Memory") -> str:
    held = memory.vram + memory.host
    hint = " (only long, quantized runs save)" * (held > memory.dense)
    return f"{describe(memory.dense)}, so this cache is {compared(held, memory.dense)}{hint}"
