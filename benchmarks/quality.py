"""The study behind the default formats. It prints the tables of docs/quality.md, from float32 runs on the CPU.

A scheme is K/V and settings, as `kvcache quality --also` takes them, or one of the rivals. Before it may come an
outlier pattern, as in "gain: int4". Each result is appended to a file, and none that is there is measured again.
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

import torch

import kvcache
from benchmarks import rivals
from kvcache.cli import flags, text
from kvcache.hf import loading
from kvcache.hf.reading import ModelReader
from kvcache.layered import spell_pair
from kvcache.quality import run, scores, steps
from kvcache.settings import Settings

MODELS = {  # each with the texts that it reads by default
    "HuggingFaceTB/SmolLM2-135M": ("prose", "code", "log"),
    "HuggingFaceTB/SmolLM2-360M": ("prose-2k", "code", "log"),
}
TEXTS = {"prose": 4096, "prose-2k": 2048, "code": 2048, "log": 2048}  # the tokens read, from the file's start
DEFAULT = spell_pair(Settings.k, Settings.v)
RIVALS = {"QuantizedCache": rivals.quantized_cache, "llama.cpp": lambda model: rivals.llama_cpp()}
SCHEMES = (DEFAULT, "kvarn4", *RIVALS)
Results = dict[tuple[str, str, str], scores.Scores]  # by model, text and scheme


def _settings(name: str) -> dict[str, Any]:
    return {} if name in RIVALS else flags.changes_of(name) | {"allow_generic": True}


def _reader(model: Any, scheme: str) -> scores.Reader:
    pattern, _, name = scheme.rpartition(": ")
    if not pattern and name not in RIVALS:
        return run.reader(model, kvcache.attach(model, **_settings(name)))
    store = RIVALS[name](model) if name in RIVALS else rivals.ours(model, **_settings(name))
    return rivals.StoreReader(model, rivals.with_outliers(model, pattern, store) if pattern else store)


def measure(name: str, title: str, schemes: Sequence[str]) -> dict[str, scores.Scores]:
    checkpoint = loading.Checkpoint(name)
    path = Path(__file__).with_name("texts") / f"{title.partition('-')[0]}.txt"
    ids = checkpoint.encode(text.read(path), raw=True)[: TEXTS[title]]
    model = checkpoint.load("cpu", "float32")
    readers = {scores.EXACT: ModelReader(model)} | {scheme: _reader(model, scheme) for scheme in schemes}
    calls = steps.steps(len(ids) - 1, [Settings.parse(**_settings(each.rpartition(": ")[2])) for each in schemes])
    tallies = scores.compare(readers, torch.tensor(ids), calls)
    kvcache.detach(model)  # or its weights would wait for the garbage collector
    return {scheme: tally.scores() for scheme, tally in tallies.items()}


def table(results: Results, cells: Sequence[tuple[str, str]], schemes: Sequence[str]) -> Iterator[str]:
    """KL times 1,000: each cell's mean, then geometric means over the cells."""
    titles = [f"{name.rpartition('-')[2]} {title}" for name, title in cells]
    yield f"| Scheme | {' | '.join(titles)} | Mean KL | 99th pct | Top-1 |"
    yield "|---" * (len(cells) + 4) + "|"
    for scheme in schemes:
        means, p99s, top1s, _ = zip(*(results[*cell, scheme] for cell in cells), strict=True)
        figures = (f"{float(f'{1000 * kl:.3g}'):g}" for kl in (*means, geometric_mean(means), geometric_mean(p99s)))
        yield f"| {scheme} | {' | '.join(figures)} | {fmean(top1s):.1%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schemes", nargs="*", default=SCHEMES)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--texts", nargs="+", choices=TEXTS)
    parser.add_argument("--results", type=Path, default=Path("build", "quality.jsonl"))
    asked = parser.parse_args()
    loading.quieten(show_downloads=True)
    asked.results.parent.mkdir(parents=True, exist_ok=True)
    asked.results.touch()
    saved = map(json.loads, asked.results.read_text().splitlines())
    results: Results = {tuple(key): scores.Scores(**found) for *key, found in saved}
    cells = [(name, title) for name in asked.models for title in asked.texts or MODELS.get(name, TEXTS)]
    schemes = list(dict.fromkeys(asked.schemes))
    for cell in cells:
        if missing := [scheme for scheme in schemes if (*cell, scheme) not in results]:
            for scheme, found in measure(*cell, missing).items():
                results[*cell, scheme] = found
                with asked.results.open("a") as file:
                    print(json.dumps([*cell, scheme, found._asdict()]), file=file)
    print(*table(results, cells, schemes), sep="\n")


if __name__ == "__main__":
    main()
