"""Runs the comparisons for the GPU if there is one, or else the CPU, and prints a Markdown table."""

import argparse
from collections.abc import Iterator
from dataclasses import replace

import torch

from benchmarks import cases, tactics
from benchmarks.cases import Result, Shape
from kvcache.formats import FORMATS
from kvcache.kernels.support import unread


def headline(llama: Shape) -> Iterator[Result]:
    gpu = llama.device.type == "cuda"
    longest = 131_072 if gpu else 32_768
    for length in sorted({4096, 32_768, longest}):
        yield from cases.decode(llama, length)
    yield from cases.decode(llama, longest, "q8_0")
    yield from cases.seal(llama, 32_768)
    yield from cases.prefill(llama, 32_768 if gpu else 4096)
    if gpu:
        yield from cases.spilled(llama, longest)
        yield from cases.python_time(llama)


def sweep(llama: Shape) -> Iterator[Result]:
    for name in [
        name for name in FORMATS if name not in ("int4", "q8_0") and not unread(llama.device.type, name, name)
    ]:
        yield from cases.decode(llama, 32_768, name)
    yield from cases.decode(llama, 32_768, drafts=4, label="(4 drafts)")
    yield from cases.decode(replace(llama, batch=8), 4096, label="(batch 8)")
    for q_heads, kv_heads, head_dim in ((8, 8, 128), (64, 8, 128), (16, 1, 128), (12, 2, 256), (9, 3, 64)):
        shape = replace(llama, q_heads=q_heads, kv_heads=kv_heads, head_dim=head_dim)
        for length in (512, 32_768):
            yield from cases.decode(shape, length, label=f"({q_heads}/{kv_heads} heads of {head_dim})")


def spilling(llama: Shape) -> Iterator[Result]:
    yield Result("all probes", tactics.probe_time(llama), 1.0, "one second")
    yield from tactics.spilling(llama, 131_072 if llama.device.type == "cuda" else 16_384)


def loops(llama: Shape) -> Iterator[Result]:
    gpu = llama.device.type == "cuda"
    for length in (32_768, 131_072) if gpu else (32_768,):
        yield from cases.drafts(llama, length)
        yield from cases.invariant(llama, length)
    # On an H100, these get the invariant kernel's two shapes of grid.
    for batch in (8, 16) if gpu else ():
        yield from cases.invariant(replace(llama, batch=batch), 32_768)


def generate(llama: Shape) -> Iterator[Result]:
    from benchmarks import generation, models  # only this suite needs transformers

    if llama.device.type == "cuda":
        model = models.with_random_weights(models.LLAMA_8B, llama.device)
        for length in (4096, 32_768, 131_072):
            yield from generation.resident(model, length, list(generation.PEERS))
        yield from generation.on_the_host(model, 131_072)
    else:
        model = models.with_random_weights(models.SMOLLM_135M, llama.device)
        for length in (512, 8192):
            yield from generation.resident(model, length, ["DynamicCache"], rounds=3)


SUITES = {"headline": headline, "sweep": sweep, "tactics": spilling, "loops": loops, "generate": generate}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("suite", nargs="?", choices=SUITES, default="headline")
    arguments = parser.parse_args()
    device = arguments.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{name}, torch {torch.__version__}\n")
    print("| Case | Ours, us | Peer, us | Peer | Peer / ours | Rate |\n|---|--:|--:|---|--:|--:|")
    for result in SUITES[arguments.suite](Shape(device)):
        case, ours, peer, peer_name, *_ = result
        figures = f"{ours * 1e6:,.1f} | {peer * 1e6:,.1f} | {peer_name} | {peer / ours:.2f} | {result.rate}"
        print(f"| {case} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
