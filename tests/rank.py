"""One rank of a tensor-parallel run on the CPU. It runs each model that is saved in a folder, and saves the results."""

import os
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import kvcache
from tests.models import EXACT, generate


def run(checkpoint, ids, mask):
    split = DistributedConfig(tp_size=torch.distributed.get_world_size())
    model = AutoModelForCausalLM.from_pretrained(checkpoint, distributed_config=split, attn_implementation="eager")
    try:
        cache = kvcache.attach(model, **EXACT, vram_cells=0, audit=checkpoint / "run.jsonl")
    except kvcache.UnsupportedError as refusal:
        return {"refusal": str(refusal)}
    return {
        "generated": generate(model, ids, mask, cache, new=3),
        "heads": (cache.kv.specs[0].q_heads, cache.kv.specs[0].kv_heads),
        "spilled": cache.memory().host,
        "reserved_within": kvcache.attach(model, max_tokens=1000).kv.settings.host,
    }


if __name__ == "__main__":
    folder, rank, ranks = Path(sys.argv[1]), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=ranks)
    prompt = torch.load(folder / "prompt.pt")
    results = {each.name: run(each, *prompt) for each in sorted(folder.iterdir()) if each.is_dir()}
    torch.save(results, folder / f"rank{rank}.pt")
    torch.distributed.destroy_process_group()
