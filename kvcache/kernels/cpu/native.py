"""Machine code for the functions of `jit/`: compiled once, and kept on disk.

Numba's own cache notices an edit to a function's file, but not to the files that it calls into. This one
is keyed on all of them, and a process that finds its code here never imports Numba.
"""

import contextlib
import functools
import hashlib
import os
import tempfile
import threading
from importlib import import_module, metadata
from pathlib import Path

import llvmlite.binding as llvm

ENTRY = "entry"  # the one symbol that an object file exports
_PACKAGE = Path(__file__).parents[2]
# Everything that is compiled, or that gives compiled code a constant.
_SOURCES = ("kernels/cpu/**/*.py", "kernels/call.py", "kernels/refine.py", "spec.py", "formats/layout.py")
_DIGEST_BYTES = hashlib.sha256().digest_size
_lock = threading.Lock()


@functools.cache
def host() -> tuple[str, str]:
    """LLVM's name for this CPU, and its features."""
    try:
        return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system; the name then implies them
        return llvm.get_host_cpu_name(), ""


def target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = {"x86": "static", "ppc": "pic"}.get(target.name[:3], "default")  # what the JIT linker needs
    return target.create_target_machine(*host(), opt=3, reloc=relocation, codemodel="jitdefault", jit=True)


def function(module: str, factory: str, *arguments: object) -> int:
    """The address of the C function that `jit.<module>.<factory>(*arguments)` describes. It stays valid for good."""
    with _lock:
        return _engine(module, factory, arguments).get_function_address(ENTRY)


@functools.cache
def _engine(module: str, factory: str, arguments: tuple[object, ...]) -> llvm.ExecutionEngine:
    key = hashlib.sha256(repr((_fingerprint(), module, factory, arguments)).encode()).hexdigest()
    name = f"{factory}-{key[:32]}.bin"
    code = _read(name)
    if code is None:
        from kvcache.kernels.cpu.jit.compiler import object_code

        code = object_code(getattr(import_module(f"{__package__}.jit.{module}"), factory)(*arguments))
        _write(name, code)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


@functools.cache
def _fingerprint() -> tuple[object, ...]:
    sources = b"".join(path.read_bytes() for pattern in _SOURCES for path in sorted(_PACKAGE.glob(pattern)))
    versions = metadata.version("numba"), llvm.llvm_version_info
    return hashlib.sha256(sources).digest(), versions, llvm.get_process_triple(), host()


def _folder() -> Path:
    """Raises RuntimeError for a user with no home."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kvcache", "cpu")


def _read(name: str) -> bytes | None:
    """A file is a digest and then the code, because LLVM ends the process on a damaged object."""
    try:
        stored = (_folder() / name).read_bytes()
    except (OSError, RuntimeError):
        return None
    digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def _write(name: str, code: bytes) -> None:
    """With nowhere to write, the next process compiles again."""
    with contextlib.suppress(OSError, RuntimeError):
        _folder().mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=_folder(), delete=False) as draft:
            draft.write(hashlib.sha256(code).digest() + code)
        os.replace(draft.name, _folder() / name)
