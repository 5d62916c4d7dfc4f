"""A decode loop with no transformers in it: a toy model, a prompt, and then steps that replay a CUDA graph.

python examples/decode_loop.py [PROMPT_TOKENS [NEW_TOKENS]]
"""

import sys
import time

import torch
from torch import nn

from kvcache import KVCache

VOCABULARY, LAYERS, Q_HEADS, KV_HEADS, HEAD_DIM = 1000, 4, 8, 2, 64
WIDTH = Q_HEADS * HEAD_DIM


def rotate(x, positions):
    """The rotary embedding. `x` is [batch, heads, tokens, head size], and `positions` is [batch, tokens]."""
    angles = positions[:, None, :, None] * 1e-4 ** torch.linspace(0, 1, HEAD_DIM // 2, device=x.device)
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1).to(x.dtype)


class Toy(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.RMSNorm(WIDTH)
        self.qkv = nn.ModuleList(nn.Linear(WIDTH, (Q_HEADS + 2 * KV_HEADS) * HEAD_DIM) for _ in range(LAYERS))
        self.mix = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids, cache):
        """The likeliest next token of each row."""
        positions = cache.positions[:, None] + torch.arange(ids.shape[1], device=ids.device)
        x = self.embed(ids)
        for layer, (qkv, mix) in enumerate(zip(self.qkv, self.mix, strict=True)):
            heads = qkv(self.norm(x)).unflatten(2, (-1, HEAD_DIM)).transpose(1, 2)
            q, k, v = heads.split([Q_HEADS, KV_HEADS, KV_HEADS], 1)
            x = x + mix(cache.attend(layer, rotate(q, positions), rotate(k, positions), v).transpose(1, 2).flatten(2))
        return self.head(self.norm(x[:, -1:])).argmax(-1)


@torch.no_grad()
def main(prompt_tokens=2000, new_tokens=200):
    dtype = torch.float16 if torch.cuda.is_available() else torch.float32
    cache = KVCache(layers=LAYERS, q_heads=Q_HEADS, kv_heads=KV_HEADS, head_dim=HEAD_DIM, dtype=dtype)
    model = Toy().to(cache.device, dtype)
    token = model(torch.randint(VOCABULARY, (1, prompt_tokens), device=cache.device), cache)

    step = cache.graphed(lambda: token.copy_(model(token, cache)))  # on a CPU it just calls the function
    start = time.perf_counter()
    new = torch.cat([step().clone() for _ in range(new_tokens)], 1)[0].tolist()
    seconds, memory = time.perf_counter() - start, cache.memory()
    print(f"{len(new)} tokens at {len(new) / seconds:.0f} a second, ending in {new[-3:]}")
    print(f"{cache.length} tokens take {memory.vram / 1e6:.1f} MB, and {memory.dense / 1e6:.1f} MB in 16 bits")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
