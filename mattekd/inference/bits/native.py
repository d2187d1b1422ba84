"""Building and loading the kernels. They compile on first use, so installing needs no compiler."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
from ctypes import c_int, c_void_p
from functools import cache
from pathlib import Path

from mattekd.errors import MattekdError
from mattekd.storage import atomic

SOURCE = Path(__file__).with_name("kernels.cpp")
FLAGS = ("-std=c++17", "-O3", "-ffp-contract=fast", "-fno-exceptions", "-Wno-psabi")
INSTRUCTION_SETS = {
    "portable": ("-DMATTEKD_PORTABLE",),
    "neon": (),
    "avx2": ("-mavx2", "-mfma"),
    "avx512": ("-mavx2", "-mfma", "-mavx512f", "-mavx512vl", "-mavx512vpopcntdq"),
}


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Map(ctypes.Structure):
    _fields_ = [("data", c_void_p), *_fields(c_int, "height width channels stride")]


class Signs(ctypes.Structure):
    _fields_ = [("data", c_void_p), *_fields(c_int, "height width stride")]


class Packing(ctypes.Structure):
    _fields_ = [("signs", Signs), ("first_byte", c_int), ("thresholds", c_void_p)]


class Convolution(ctypes.Structure):
    _fields_ = [
        ("out", Map),
        *_fields(c_int, "kernel step activation"),
        *_fields(c_void_p, "weights padding scale offset slope after"),
        *_fields(Map, "shortcut addend"),
        ("where", c_void_p),
        ("gated", c_int),
    ]


def usable_instruction_sets() -> list[str]:
    """Return those that this processor has, with the fastest last."""
    if platform.machine() in ("aarch64", "arm64"):
        return ["portable", "neon"]
    try:
        features = set(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return ["portable"]
    needs = {"avx2": {"avx2", "fma"}, "avx512": {"avx512vl", "avx512_vpopcntdq"}}
    return ["portable", *(name for name, needed in needs.items() if needed <= features)]


def load_kernels(instruction_set: str | None = None) -> ctypes.CDLL:
    usable = usable_instruction_sets()
    name = instruction_set or os.environ.get("MATTEKD_KERNELS") or usable[-1]
    if name not in usable:
        raise MattekdError(
            f"MATTEKD_KERNELS is {name}, and this processor runs {', '.join(usable)}."
        )
    return _load(name)


@cache
def _load(instruction_set: str) -> ctypes.CDLL:
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    command = [*compiler, *FLAGS, *INSTRUCTION_SETS[instruction_set], "-shared", "-fPIC"]
    sources = b"".join(path.read_bytes() for path in (SOURCE, SOURCE.with_name("popcount.h")))
    key = hashlib.sha256(sources + repr((command, platform.machine())).encode()).hexdigest()[:16]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mattekd")
    if not (library := folder / f"kernels-{instruction_set}-{key}.so").exists():
        with atomic.staged(library) as partial:
            _compile([*command, str(SOURCE), "-o", str(partial)])
    return ctypes.CDLL(str(library))


def _compile(command: list[str]) -> None:
    need = "A .bits file needs a C++17 compiler, GCC or Clang, which $CXX may name"
    for threading in (["-fopenmp"], []):  # Without OpenMP, the kernels use one thread.
        try:
            result = subprocess.run([*command, *threading], capture_output=True, text=True)
        except OSError as error:
            raise MattekdError(f"{need}. {command[0]} was not found.") from error
        if result.returncode == 0:
            return
    raise MattekdError(f"{need}. {command[0]} failed: {result.stderr.strip()[-400:]}")
