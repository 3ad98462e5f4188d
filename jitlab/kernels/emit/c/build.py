"""From C to Python callables: one compiler call per graph, and a disk cache of the results."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from jitlab.core.errors import JitlabError
from jitlab.kernels.emit.c import cache, library
from jitlab.kernels.emit.signature import UNNAMED, CLauncher, GeneratedKernel

# No fast-math, and no contraction into FMAs either: `x * y - max(x * y)` has to reach zero.
FLAGS = [
    *("-O2", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fwrapv"),
    *("-fno-strict-aliasing", "-fno-stack-protector", "-fno-asynchronous-unwind-tables"),
    *("-Werror=implicit-function-declaration", "-Wno-psabi", "-pipe", "-fPIC"),
]
# Symbols are left for the loader to find in the process. Searching libraries doubles link time.
_LINK = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-nostdlib"]
_PROCESS = os.getpid()
"""OpenMP's threads do not survive a fork, and a child that asked for them would wait for ever."""


class Processor(NamedTuple):
    vector_bytes: int
    flags: tuple[str, ...]


PROCESSORS = {
    "AVX512": Processor(64, ("-march=skylake-avx512", "-mprefer-vector-width=512")),
    "AVX2": Processor(32, ("-march=haswell",)),
    "DEFAULT": Processor(16, ()),
}


class BuildError(JitlabError):
    """The C compiler is missing, or refused a kernel."""


def processor() -> Processor:
    """The instruction set that eager mode uses here. On arm64 that is NEON, which needs no flag."""
    return PROCESSORS.get(torch.backends.cpu.get_cpu_capability(), PROCESSORS["DEFAULT"])


def machine() -> tuple[Any, ...]:
    """All that tells this processor from another, as plain data."""
    return processor(), *sorted(torch.cpu.get_capabilities().items())


def multiplies_pairs() -> bool:
    """Whether this processor has the instruction that multiplies and adds pairs of bfloat16."""
    return processor().vector_bytes == 64 and torch.cpu.get_capabilities()["avx512_bf16"]


def translation_unit(kernels: list[GeneratedKernel], vector_bytes: int) -> str:
    # The compiler's messages then count lines from the top of the kernel.
    parts = [f'#line 1 "{kernel.name}"\n{kernel.source}' for kernel in kernels]
    parts.append('#line 1 "launchers"')
    parts += map(launcher_source, kernels)
    return library.with_helpers("\n".join(parts), vector_bytes)


def compiler_stamp() -> tuple[list[str], str | None, int]:
    """The words of `CC`, the file that the first names, and when that file was installed."""
    words = shlex.split(os.environ.get("CC") or "cc")
    found = shutil.which(words[0])
    return words, found, Path(found).stat().st_mtime_ns if found else 0


def build(kernels: list[GeneratedKernel], directory: Path) -> dict[str, Callable[..., None]]:
    """Compile the kernels, unless `directory` already has them."""
    target = processor()
    unit = translation_unit(kernels, target.vector_bytes)
    (compiler, *options), found, installed = compiler_stamp()
    if not found:
        raise BuildError(
            f"No C compiler: {compiler!r} was not found. Install gcc or clang, or set CC."
        )
    command = [found, *FLAGS, *target.flags, *options, "-shared", *_LINK]
    key = repr((unit, command, installed, platform.machine(), sys.platform))
    path = directory / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
    if cache.read(path):
        cache.note_use(path)
    else:
        _compile(command, unit, path)
    shared = ctypes.CDLL(str(path))
    library.link(shared, unit)
    return {kernel.name: _callable(shared, kernel.name, _launcher(kernel)) for kernel in kernels}


def _compile(command: list[str], unit: str, path: Path) -> None:
    """Compile `unit` to `path`, which appears whole or not at all, even if interrupted."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        workspace = tempfile.TemporaryDirectory(dir=path.parent, ignore_cleanup_errors=True)
    except OSError as error:
        advice = "Set JITLAB_CACHE_DIR to a directory that you can write to."
        raise BuildError(f"Cannot write the kernel cache: {error}. {advice}") from error
    with workspace as folder:
        Path(folder, "kernels.c").write_text(unit)
        arguments = [*command, "kernels.c", "-o", "kernels.so"]
        done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise BuildError(f"{Path(command[0]).name} could not compile it:\n{done.stderr}")
        cache.add(Path(folder, "kernels.so"), path)


def launcher_source(kernel: GeneratedKernel) -> str:
    return _launcher(kernel).source.replace(UNNAMED, kernel.name)


def _launcher(kernel: GeneratedKernel) -> CLauncher:
    assert isinstance(kernel.launcher, CLauncher)
    return kernel.launcher


def _callable(shared: ctypes.CDLL, name: str, launcher: CLauncher) -> Callable[..., None]:
    launch = getattr(shared, f"{name}_launch")
    tensors = launcher.tensors
    pack = struct.Struct("P" * tensors + launcher.numbers).pack
    address, threads, process = torch.Tensor.data_ptr, torch.get_num_threads, os.getpid

    def kernel(*args: Any) -> None:
        addresses = list(map(address, args[:tensors]))
        if 0 in addresses and any(x.numel() and not address(x) for x in args[:tensors]):
            raise JitlabError(f"{name} was given a tensor that has no storage.")
        team = threads() if process() == _PROCESS else 1
        if status := launch(pack(*addresses, *args[tensors:]), team):
            failed = launcher.steps[status >> 2] if launcher.steps else name
            if status & 3 == 1:
                raise IndexError(f"index out of range in {failed}")
            raise MemoryError(f"{failed} could not allocate its scratch memory")

    kernel.__name__ = kernel.__qualname__ = name
    return kernel
