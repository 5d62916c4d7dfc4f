"""Every comparison, in groups. It imports no torch, so that `--help` can name them."""

from collections.abc import Collection
from functools import partial

from kvcache.bench.case import LLAMA, SMOL, Case, Model
from kvcache.errors import unknown
from kvcache.formats import FORMATS
from kvcache.kernels.support import CUDA_ONLY

K = 1024
decode, generate = partial(Case, "attention.decode"), partial(Case, "generation.generate")


def groups(gpu: bool) -> dict[str, list[Case]]:
    """A CPU gets smaller sizes."""
    long, model = (128 * K, LLAMA) if gpu else (32 * K, SMOL)
    layer = LLAMA if gpu else Model(hidden=64, mlp=64)  # on a CPU, reading the real weights would drown attention
    ends = 512, 32 * K
    return {
        "decode": [
            *(decode(tokens, quick=True) for tokens in sorted({4 * K, 32 * K, long})),
            Case("attention.python_time", K, needs_gpu=True, quick=True),
        ],
        "formats": [
            decode(long, settings={"k": name, "v": name}, needs_gpu=name in CUDA_ONLY, quick=name in ("q8_0", "q4_0"))
            for name in FORMATS
        ],
        "drafts": [
            *(Case("attention.verify", long, new, quick=new == 4) for new in (2, 4, 8, 16)),
            Case("attention.verify", 4 * K, 4),
        ],
        "invariant": [
            *(Case("attention.batch_invariant", tokens, quick=tokens == 32 * K) for tokens in sorted({32 * K, long})),
            # On an H100, these get the invariant kernel's two shapes of grid.
            *(Case("attention.batch_invariant", 32 * K, batch=batch, needs_gpu=True) for batch in (8, 16)),
        ],
        "prefill": [
            Case("attention.prefill", 32 * K if gpu else K, quick=True),
            *([] if gpu else [Case("attention.prefill", 4 * K)]),
            *(Case("attention.prefill_onto", long // 4, 4 * K if gpu else 256, spilled=share) for share in (None, 1)),
            Case("attention.prefill_onto", long // 4, 32),
        ],
        "spill": [
            Case("attention.host_read", 128 * K, spilled=1, needs_gpu=True, quick=True),
            Case("tactics.step", long // 4, model=layer, spilled=0.05, quick=True),
            *(
                Case("tactics.step", long if gpu else 16 * K, model=layer, spilled=share)
                for share in (0, 0.02, 0.05, 0.1, 0.5, 1)
            ),
            Case("tactics.probing", alone=True),
        ],
        "refine": [
            Case("refine.step", long, model=layer, settings={"k": "int2", "v": "int2", "refine": share}, quick=quick)
            for share, quick in ((0.01, gpu), (0.03, False))
        ],
        "generate": [
            generate(32 * K if gpu else 512, model=SMOL, peers=("dynamic_no_cudnn" if gpu else "dynamic",), quick=True),
            *([] if gpu else [generate(8 * K, model=SMOL, peers=("dynamic",))]),
            *(
                generate(tokens, peers=("dynamic_no_cudnn", "dynamic", "ideal"), needs_gpu=True)
                for tokens in (4 * K, 32 * K, 128 * K)
            ),
            generate(128 * K, spilled=1, peers=("offloaded",), needs_gpu=True, alone=True),
        ],
        "compiled": [
            generate(tokens, peers=("static",), needs_gpu=True, alone=True) for tokens in (4 * K, 32 * K, 128 * K)
        ],
        "heads": [
            *(decode(tokens, model=Model(16, 4, size)) for size in (64, 96, 256, 512) for tokens in ends),
            *(decode(tokens, model=Model(4 * group, 4)) for group in (1, 2, 3, 6, 8, 16) for tokens in ends),
            *(decode(tokens, model=Model(16, 1)) for tokens in ends),
        ],
        "batches": [
            decode(tokens, batch=batch, ragged=ragged)
            for batch, tokens in (
                ((2, 32 * K), (8, 32 * K), (64, 4 * K)) if gpu else ((2, 8 * K), (8, 4 * K), (64, 512))
            )
            for ragged in (False, True)
        ],
        "lengths": [
            *(decode(tokens) for tokens in (1, 16, 128, 512, 2 * K, 8 * K)),
            decode(K * K, model=LLAMA if gpu else Model(4, 1)),
        ],
        "tails": [decode(tokens, settings={"tail": tail}) for tail in (0, K, 4 * K) for tokens in (4 * K, 32 * K)],
        "dtypes": [decode(tokens, dtype=dtype) for dtype in ("bfloat16", "float16") for tokens in ends],
        "loops": [
            generate(long // 32, model=model, batch=8, ragged=True, peers=("dynamic_no_cudnn" if gpu else "dynamic",)),
            Case("generation.prompt", 32 * K if gpu else K, model=model),
        ],
        "steady": [
            *(Case("upkeep.slowest_step", long // 4, model=model, spilled=share) for share in (None, 0)),
            Case("generation.slowest_token", 32 * K if gpu else 512, model=model),
        ],
        "upkeep": [Case("upkeep.upkeep", long // 4, model=Model(layers=4), batch=4)],
        "growth": [
            Case(
                "upkeep.ten_times", 32 * K, model=Model(layers=2) if gpu else Model(8, 2, layers=2), batch=2, alone=True
            )
        ],
        "start": [Case("commands.start"), Case("commands.first_token", model=SMOL), Case("commands.generate_command")],
        "audit": [Case("commands.audit_log")],
    }


NAMES = tuple(groups(gpu=False))


def check(names: Collection[str]) -> None:
    for name in sorted(set(names) - set(NAMES)):
        raise unknown("group", name, NAMES)


def chosen(names: Collection[str], gpu: bool) -> dict[str, list[Case]]:
    """The whole of these groups. With none named, the quick cases of all."""
    every = groups(gpu)
    if names:
        return {name: every[name] for name in names}
    return {"quick": [case for cases in every.values() for case in cases if case.quick]}
