"""Compiling the C library on first use, so that installing needs no compiler.

It has the sources and the flags of runtime/CMakeLists.txt, but needs no CMake.
"""

import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mattekd.cores import usable_cores
from mattekd.errors import MattekdError
from mattekd.storage import atomic

log = logging.getLogger(__name__)

SOURCES = Path(__file__).with_name("runtime")
FLAGS = ("-std=c++17", "-O3", "-ffp-contract=fast", "-Wno-psabi", "-fPIC", "-fvisibility=hidden")
_AVX2 = ("-mavx2", "-mfma")
_X86 = {"avx2": _AVX2, "avx512": (*_AVX2, "-mavx512f", "-mavx512vl", "-mavx512vpopcntdq")}
_ARM: dict[str, tuple[str, ...]] = {"neon": ()}
_INSTRUCTION_SETS = {"x86_64": _X86, "amd64": _X86, "aarch64": _ARM, "arm64": _ARM}
_NEED = "A .bits file needs a C++17 compiler, GCC or Clang, which $CXX may name"


def built_library() -> Path:
    """Return the library's place in the user's cache, once it is there."""
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    units = _units(platform.machine())
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]*")))
    key = hashlib.sha256(sources + repr((compiler, FLAGS, units)).encode()).hexdigest()[:16]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mattekd")
    if not (library := folder / f"libmattekd-{key}.so").exists():
        log.info("Compiling the 1-bit runtime into %s. That is needed only once.", folder)
        with atomic.staged(library) as partial:
            try:
                _build([*compiler, *FLAGS, "-fopenmp"], units, partial)
            except MattekdError:  # Without OpenMP, the kernels use one thread.
                _build([*compiler, *FLAGS], units, partial)
    return library


def _units(machine: str) -> list[tuple[str, ...]]:
    """Return the source and the flags of each object file."""
    instruction_sets = {"portable": (), **_INSTRUCTION_SETS.get(machine, {})}
    kernels = [("kernels.cpp", f"-DMATTEKD_{k.upper()}", *v) for k, v in instruction_sets.items()]
    others = sorted(path.name for path in SOURCES.glob("*.cpp") if path.stem != "kernels")
    return [*kernels, *((name,) for name in others)]


def _build(compiler: Sequence[str], units: Sequence[Sequence[str]], library: Path) -> None:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(usable_cores()) as pool:
        objects = [f"{folder}/{number}.o" for number in range(len(units))]
        commands = (
            [*compiler, "-c", str(SOURCES / source), *flags, "-o", name]
            for (source, *flags), name in zip(units, objects, strict=True)
        )
        list(pool.map(_run, commands))
        _run([*compiler, "-shared", *objects, "-o", str(library)])


def _run(command: Sequence[str]) -> None:
    try:
        result = subprocess.run(command, capture_output=True, text=True)
    except OSError as error:
        raise MattekdError(f"{_NEED}. {command[0]} was not found.") from error
    if result.returncode:
        raise MattekdError(f"{_NEED}. {command[0]} failed: {result.stderr.strip()[-400:]}")
