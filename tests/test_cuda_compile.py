"""The kernel compiles with NVRTC alone: no toolkit, no header and no GPU (failure case 32)."""

from dataclasses import replace

import pytest
import torch

from kvcache import formats
from kvcache.formats.layout import PageLayout
from kvcache.kernels.cuda import codec, source
from kvcache.kernels.cuda.shapes import Variant
from kvcache.kernels.refine import COUNTING, MEASURING, REFINING
from kvcache.kernels.support import NATIVE_FORMATS
from kvcache.spec import LayerSpec
from scripts.instructions import build

NAMES = sorted(NATIVE_FORMATS["cuda"])


def spilled_bytes(k="nl4", v="int4", arch=90, dim=128, queries=4, dtype=torch.bfloat16, invariant=False, stage=0):
    layout = PageLayout.of(formats.get(k), formats.get(v), dim, dim)
    spec = LayerSpec(queries, 1, layout, 128, 4, 32, invariant=invariant, refine=0.01 * bool(stage))
    variant = replace(Variant.serving(spec, 1), stage=stage)
    return build(source.portable(variant, dtype), arch).spilled_bytes


@pytest.mark.parametrize(("k", "v"), list(zip(NAMES, NAMES[1:] + NAMES[:1], strict=True)))
def test_each_format_as_k_and_as_v(k, v):
    assert spilled_bytes(k, v) <= 128


@pytest.mark.parametrize("arch", [75, 80, 86, 89, 90, 120])
def test_the_default_pair_on_each_architecture(arch):
    assert spilled_bytes(arch=arch) <= (48 if arch == 120 else 32)  # NVRTC 13.0 spills 40 there, outside the main loop


@pytest.mark.parametrize(("arch", "queries"), [(75, 4), (90, 4), (90, 16)])
def test_the_invariant_kernel(arch, queries):
    assert spilled_bytes(arch=arch, queries=queries, invariant=True) <= 64


@pytest.mark.parametrize(("arch", "stage"), [(90, MEASURING), (90, COUNTING), (90, REFINING), (75, REFINING)])
def test_the_launches_of_refine(arch, stage):
    assert spilled_bytes("int2", "int2", arch, stage=stage) <= 64


@pytest.mark.parametrize(
    ("dim", "queries", "dtype"),
    [
        (64, 16, torch.float16),
        (96, 16, torch.float32),
        (128, 64, torch.float16),
        (256, 8, torch.bfloat16),
        (512, 4, torch.float16),
        (576, 16, torch.bfloat16),
    ],
)
def test_the_largest_variants_fit(dim, queries, dtype):
    assert spilled_bytes(dim=dim, queries=queries, dtype=dtype) <= 256


@pytest.mark.parametrize(
    ("text", "k", "v", "dim", "arch"),
    [
        (codec.seal_source, "nl4", "int4", 128, 90),
        (codec.seal_source, "int5", "turbo3_0", 96, 75),
        (codec.unpack_source, "nl4", "int4", 128, 90),
        (codec.unpack_source, "turbo3_tcq", "kvarn4", 64, 120),
        (codec.unpack_source, "q5_1", "iq4_nl", 96, 75),
    ],
)
def test_sealing_and_unpacking(text, k, v, dim, arch):
    layout = PageLayout.of(formats.get(k), formats.get(v), dim, dim)
    assert build(text(layout, torch.bfloat16), arch).spilled_bytes == 0
