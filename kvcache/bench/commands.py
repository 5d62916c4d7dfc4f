"""What a new process costs: starting, the first token, and reading a long audit log."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from kvcache.bench import peaks
from kvcache.bench.case import SMOL, Case
from kvcache.bench.results import BYTES, Result
from kvcache.bench.rig import Rig, stepping
from kvcache.bench.timing import Contender, race
from kvcache.bench.upkeep import GROWTH
from kvcache.errors import UnsupportedError
from kvcache.spec import dtype_name

LOG_BYTES = 100_000_000
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_KVCACHE = "-m", "kvcache"
_COMPILE_CACHES = "XDG_CACHE_HOME", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH"  # ours, CuPy's and NVRTC's
_ANY_MISS = "1000000%"  # a busy machine is no failure here
_PARSE = "import json, sys\nfor line in open(sys.argv[1], 'rb'): json.loads(line)"


class Finished(NamedTuple):
    seconds: float
    peak: int
    output: str


def python(*arguments: object, **environment: str) -> Finished:
    """A new interpreter, which downloads no model."""
    command, start = [sys.executable, *map(str, arguments)], time.perf_counter()
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", **environment}
    with (
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process,
        peaks.of_process(process.pid) as peak,
    ):
        output, errors = (stream.decode(errors="replace") for stream in process.communicate())
        if process.returncode:
            raise RuntimeError(f"{' '.join(command[1:])} ended with {process.returncode}: {errors[-200:]}")
        return Finished(time.perf_counter() - start, peak(), output)


def _call(function: str, *arguments: object, **environment: str) -> Finished:
    """Prints the result of a function of `hf/rivals.py`."""
    return python("-c", f"from kvcache.hf import rivals; print(rivals.{function}(*{arguments!r}))", **environment)


def _one_run(rig: Rig, path: Path) -> str:
    """A real log, of a cache that grows and spills."""
    case = Case(rig.case.measure, 2048, model=SMOL._replace(layers=4), spilled=0.5)
    small = Rig(case, rig.device)
    with small.cache(case.model.layers, case.tokens, audit=path) as cache:
        for call in [*stepping(cache, small.noise(1)).calls] * 200:
            call()
    return path.read_text()


def start(rig: Rig) -> Iterator[Result]:
    with TemporaryDirectory() as folder:
        _one_run(rig, log := Path(folder, "run.jsonl"))
        commands = {
            "import kvcache": ("-c", "import kvcache"),
            "kvcache --help": (*_KVCACHE, "--help"),
            "kvcache audit": (*_KVCACHE, "audit", log),
            "import torch": ("-c", "import torch"),
        }
        times = race({name: Contender([partial(python, *line)]) for name, line in commands.items()}, rig.wall_time)
    peer = times.pop("import torch")
    for name, seconds in times.items():
        yield Result(seconds, peer, "import torch", name)


def first_token(rig: Rig) -> Iterator[Result]:
    """From a model that is ready, through `attach`, to the end of its first decode step."""
    import kvcache.hf  # noqa: F401 - it says so if transformers is missing

    given = tuple(rig.model), dtype_name(rig.dtype), str(rig.device)
    with TemporaryDirectory() as folder:
        empty = {name: os.path.join(folder, name) for name in _COMPILE_CACHES}
        cold, warm, stock = (float(_call("first_tokens", *given, ours, **empty).output) for ours in (True, True, False))
    yield Result(cold, stock, "DynamicCache", "nothing compiled")
    yield Result(warm, stock, "DynamicCache", "kernels on disk")


def generate_command(rig: Rig) -> Iterator[Result]:
    """From the shell to the end of a short answer, with a real model."""
    from kvcache.hf import rivals

    if not rivals.downloaded(MODEL):
        raise UnsupportedError(f"{MODEL} is not on this machine. Fetch it with `hf download {MODEL}`.")
    prompt, count, device = "Tell me a long story.", 16, str(rig.device)
    flags = "--prompt", prompt, "--max-new-tokens", count, "--device", device
    both = {
        "ours": Contender([partial(python, *_KVCACHE, "generate", MODEL, *flags)]),
        "stock": Contender([partial(_call, "answer", MODEL, prompt, count, device)]),
    }
    times = race(both, rig.wall_time)
    yield Result(times["ours"], times["stock"], "transformers alone")


def audit_log(rig: Rig) -> Iterator[Result]:
    """`audit --check --html` on copies of a real run."""
    with TemporaryDirectory() as folder:
        log, page = Path(folder, "run.jsonl"), Path(folder, "run.html")
        run = _one_run(rig, log)
        name = json.loads(run.partition("\n")[0])["run"]

        def audit(nbytes: int) -> Finished:
            with log.open("w") as file:
                file.writelines(run.replace(name, f"{copy:012x}") for copy in range(max(nbytes // len(run), 1)))
            return python(*_KVCACHE, "audit", log, "--check", "--margin", _ANY_MISS, "--html", page)

        usual, long, parsed = audit(LOG_BYTES // GROWTH), audit(LOG_BYTES), python("-c", _PARSE, log)
    size, against = f"{LOG_BYTES / 1e6:g} MB", f"{GROWTH} times a tenth of it"
    yield Result(long.seconds, parsed.seconds, "json.loads of each line", size)
    yield Result(long.seconds, GROWTH * usual.seconds, against, size)
    yield Result(long.peak, GROWTH * usual.peak, against, f"{size}, peak memory", unit=BYTES)
