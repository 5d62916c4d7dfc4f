"""Planted needles: how often each cache finds them, on synthetic keys. It prints the table of docs/refine.md.

A needle is a key to which its query gives e^margin times the weight of all the rest. It is *found* when the output is
nearer to its value than to any other token's. Low margins are the hard case, where the exact cache misses too.
"""

import argparse
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvcache import KVCache
from kvcache.cli.flags import changes_of
from kvcache.sizes import parse_tokens
from kvcache.spec import DECODE_TOKENS

SCHEMES = ("f32", "int2 refine=0.01", "int2")
MARGINS = (-4.0, -2.0, 0.0)
_SIZE, _GROUP, _SPREAD = 128, 4, 1.5  # the last is the deviation of the other scores, in nats


def haystack(tokens: int, needles: int, margin: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Queries, keys and values for one KV head, and each query's needle. Keys have a mean and unequal channels."""
    random = torch.Generator().manual_seed(tokens)
    q, k, v = (torch.randn(count, _SIZE, generator=random) for count in (needles, tokens, tokens))
    sizes = torch.linspace(0.5, 1.5, _SIZE)
    q *= _SPREAD * _SIZE**0.5 / (q * sizes).norm(dim=1, keepdim=True)
    k *= sizes
    places = 4 + torch.randperm(tokens - 300, generator=random)[:needles]  # in the body
    rest = math.log(tokens) + _SPREAD**2 / 2
    lacking = (rest + margin) * _SIZE**0.5 - (q * k[places]).sum(1)
    k[places] += q * (lacking / q.square().sum(1)).unsqueeze(1)
    return q, k + torch.arange(_SIZE).sin(), v, places


def found(tokens: int, needles: int, margin: float, settings: Mapping[str, Any], device: str | None = None) -> Tensor:
    """Whether each needle is found. `needles` is a multiple of 4, as each query head has its own."""
    q, k, v, places = haystack(tokens, needles, margin)
    shape = {"layers": 1, "q_heads": _GROUP, "kv_heads": 1, "head_dim": _SIZE}
    with KVCache(**shape, dtype=torch.float32, device=device, **settings) as cache:
        q, k, v = (x.to(cache.device) for x in (q, k, v))
        cache.append(0, k[None, None], v[None, None])
        outputs = []
        for some in q.view(-1, _GROUP, _SIZE).split(DECODE_TOKENS):
            own = (x[None, None, -len(some) :] for x in (k, v))
            outputs.append(cache.attend(0, some.transpose(0, 1)[None], *own, store=False)[0].transpose(0, 1))
    return (torch.cat(outputs).flatten(0, 1) @ torch.nn.functional.normalize(v).T).argmax(1).cpu() == places


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schemes", nargs="*", default=SCHEMES, help="as `kvcache quality --also` takes them")
    parser.add_argument(
        "--tokens", nargs="+", type=partial(parse_tokens, "--tokens"), default=[8 << 10, 32 << 10, 128 << 10]
    )
    parser.add_argument("--margins", nargs="+", type=float, default=MARGINS)
    parser.add_argument("--needles", type=int, default=256)
    parser.add_argument("--device")
    asked = parser.parse_args()
    print(f"| Tokens | Margin | {' | '.join(asked.schemes)} |\n{'|---' * (len(asked.schemes) + 2)}|")
    for tokens in asked.tokens:
        for margin in asked.margins:
            hits = (found(tokens, asked.needles, margin, changes_of(each), asked.device) for each in asked.schemes)
            print(f"| {tokens:,} | {margin:g} | {' | '.join(str(int(each.sum())) for each in hits)} |", flush=True)


if __name__ == "__main__":
    main()
