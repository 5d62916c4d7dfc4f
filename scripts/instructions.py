"""Counts the sm_90 instructions that the decode kernel spends on a value of each format. It needs no GPU.

Run it as `python -m scripts.instructions [FORMAT ...]`, with CUDA's `nvdisasm` on the PATH.
"""

import re
import subprocess
import sys
import tempfile
from typing import NamedTuple

import torch
from cuda.bindings import nvrtc

from kvcache import formats
from kvcache.formats.layout import PAGE, STRIP, PageLayout
from kvcache.kernels.cuda import source
from kvcache.kernels.cuda.shapes import Variant

HEAD_DIM, GROUP = 128, 4


class Built(NamedTuple):
    cubin: bytearray
    registers: int
    spilled_bytes: int


def build(text: str, arch: int = 90) -> Built:
    """Compiles as CuPy does, and reads ptxas's report. A warning is an error."""
    options = [*source.OPTIONS, "-ftz=true", f"-arch=sm_{arch}", "-Xptxas=-v"]
    options += ["--no-cache"]  # a cached result has no report
    _, program = nvrtc.nvrtcCreateProgram((source.hardware() + text).encode(), b"kernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS or b"warning" in log:
        raise RuntimeError(log.decode())
    cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, cubin)
    nvrtc.nvrtcDestroyProgram(program)
    registers, spills = (
        list(map(int, re.findall(rb"(\d+) " + what, log))) for what in (b"registers", b"bytes spill s")
    )
    return Built(cubin, max(registers), max(spills))


def _disassembled(cubin: bytearray) -> tuple[list[str], list[tuple[int, int]]]:
    """The opcodes, and each branch's place and target among them."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        text = subprocess.check_output(["nvdisasm", "-c", file.name], text=True)
    opcodes, labels, branches = [], {}, []
    for label, opcode, operands in re.findall(r"^(?:(\.L_x_\d+):|\s+/\*\w+\*/\s+(?:@\S+ )?([\w.]+)(.*))", text, re.M):
        if label:
            labels[label] = len(opcodes)
            continue
        if opcode.startswith("BRA"):
            branches += [(len(opcodes), target) for target in re.findall(r"\.L_x_\d+", operands)]
        opcodes.append(opcode)
    return opcodes, [(at, labels[target]) for at, target in branches]


def per_strip(cubin: bytearray) -> float:
    """The loop over the body is the shortest that has a strip's fp16 MMAs. Its branches count as often as they run."""
    opcodes, branches = _disassembled(cubin)
    loops = (range(to, at + 1) for at, to in branches if opcodes[to:at].count("HMMA.16816.F32") >= HEAD_DIM // 4)
    shares = dict.fromkeys(min(loops, key=len), 1.0)
    for at, to in branches:
        skipped = [opcode.partition(".")[0] for opcode in opcodes[at:to]]
        if at in shares and to in shares and "HMMA" not in skipped:
            enters_a_page, is_rare = skipped.count("SHFL") > 20, "MUFU" in skipped  # a softcap, or a new peak
            share = STRIP / PAGE if enters_a_page else 0 if is_rare else 1
            shares |= {place: min(shares[place], share) for place in range(at + 1, to)}
    return sum(shares.values())


if __name__ == "__main__":
    print("format      instructions  registers  spilled bytes")
    for fmt in map(formats.get, sys.argv[1:] or [name for name, fmt in formats.FORMATS.items() if fmt.quantized]):
        built = build(source.portable(Variant.of(PageLayout.of(fmt, fmt, HEAD_DIM, HEAD_DIM), GROUP), torch.bfloat16))
        print(
            f"{fmt.name:12}{per_strip(built.cubin) / (2 * HEAD_DIM):12.1f}{built.registers:11}{built.spilled_bytes:15}"
        )
