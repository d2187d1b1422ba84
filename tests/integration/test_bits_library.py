"""The C library and its example, in processes that have no Python."""

import os
import platform
import shutil
import subprocess

import numpy as np
import pytest
import torch

from mattekd.dataset.sources.synthetic import example_clip
from mattekd.export.agreement import check_agreement
from mattekd.export.bits import encode
from mattekd.export.folding import fold
from mattekd.inference import export_bits
from mattekd.inference.bits.building import FLAGS, SOURCES, built_library
from mattekd.inference.bits.native import BitsModel
from mattekd.inference.in_torch import to_bytes
from mattekd.model import load_network
from tests.support.marks import slow
from tests.support.networks import calibrated
from tests.support.processes import ROOT

pytestmark = pytest.mark.skipif(
    not (shutil.which("c++") and shutil.which("cmake")), reason="needs a C++ compiler and CMake"
)
SANITIZERS = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
CHECK = ROOT / "tests/support/check_kernels.cpp"
CLIP = example_clip((35, 21), 2)


def call(*words):
    subprocess.run(words, check=True)


def build(source, folder, *settings):
    call("cmake", "-S", source, "-B", folder, *(f"-D{setting}" for setting in settings))
    call("cmake", "--build", folder)
    return folder


def run(program, *words, frames=CLIP, kernels=""):
    return subprocess.run(
        [*program, *map(str, words)],
        input=np.stack(frames).tobytes(),
        env={"MATTEKD_KERNELS": kernels, "OMP_NUM_THREADS": "1", "PATH": os.environ["PATH"]},
        capture_output=True,
    )


def alphas_of(program, model, frames, *ratio, kernels=""):
    height, width, _ = frames[0].shape
    result = run(program, model, width, height, *ratio, frames=frames, kernels=kernels)
    assert (result.returncode, result.stderr) == (0, b"")
    return np.frombuffer(result.stdout, np.uint8).reshape(len(frames), height, width)


class Example:
    """The example as the export's check sees it. It is given the whole clip so far each time."""

    has_foreground = False

    def __init__(self, program, model):
        self._program, self._model = program, model

    def reset(self):
        self._frames = []

    def __call__(self, src, ratio):
        self._frames += to_bytes(src)
        alpha = alphas_of(self._program, self._model, self._frames, ratio)[-1]
        return src, torch.tensor(alpha / 255).float()[None, None]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    torch.manual_seed(0)
    return calibrated("bimobilenet", tmp_path_factory.mktemp("bits"))


@pytest.fixture(scope="module")
def model(weights):
    weights.with_suffix(".bits").write_bytes(encode(fold(load_network(weights))))
    return weights.with_suffix(".bits")


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    weights = calibrated("bimobilenet_small", tmp_path_factory.mktemp("small"))
    export_bits(weights, weights.with_suffix(".bits"))
    return weights.with_suffix(".bits")


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """The example and the check of the kernels, with ASan and UBSan."""
    flags = (f"CMAKE_{language}_FLAGS={' '.join(SANITIZERS)}" for language in ("C", "CXX"))
    settings = ["CMAKE_BUILD_TYPE=None", "BUILD_SHARED_LIBS=OFF", *flags]
    folder = build(ROOT / "examples/c", tmp_path_factory.mktemp("sanitized"), *settings)
    linked = [folder / "mattekd/libmattekd.a", "-fopenmp", "-o", folder / "check"]
    call("c++", "-std=c++17", *SANITIZERS, f"-I{SOURCES}", CHECK, *linked)
    return folder


@pytest.fixture(scope="module", params=["plain", slow("sanitized")])
def example(request, tmp_path_factory):
    """The example's command. The plain one links to the library that Python compiles."""
    if request.param == "sanitized":
        return [request.getfixturevalue("sanitized") / "matte"]
    program = tmp_path_factory.mktemp("example") / "matte"
    call("cc", f"-I{SOURCES}", ROOT / "examples/c/matte.c", built_library(), "-o", program)
    return [program]


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["portable", "avx2", "avx512", "neon"])
def test_the_kernels_are_exact_and_stay_in_their_buffers(sanitized, model, small_model, kernels):
    refusal = run([sanitized / "matte"], model, 35, 21, kernels=kernels).stderr.decode()
    if "this processor runs portable" in refusal:
        pytest.skip(refusal.strip())
    assert run([sanitized / "check"], kernels=kernels).stdout == f"{kernels} is exact\n".encode()
    for size, ratio in (((1, 1), 1), ((35, 21), 1), ((2, 37), 0.5), ((50, 33), 0.97)):
        frames = np.random.default_rng(0).integers(0, 256, (2, *size, 3), np.uint8)
        for file in (model, small_model):
            alphas_of([sanitized / "matte"], file, frames, ratio, kernels=kernels)


@pytest.mark.slow
def test_the_example_passes_the_check_of_an_export(weights, model, tmp_path):
    example = Example([build(ROOT / "examples/c", tmp_path) / "matte"], model)
    assert check_agreement(load_network(weights).requires_grad_(False), example) > 0
    assert b"python" not in subprocess.check_output(["ldd", tmp_path / "matte"])


def test_the_example_gives_what_python_gives(example, model):
    from_python = BitsModel(model)
    expected = np.stack([from_python.matte(frame, 0.8)[1] for frame in CLIP]).astype(int)
    assert abs(alphas_of(example, model, CLIP, 0.8) - expected).max() <= 1
    assert expected.std() > 5


def test_the_example_explains_what_went_wrong(example, model):
    for words, message in (
        ([model], "Usage"),
        (["none.bits", 35, 21], "Cannot read none.bits: No such file"),
        ([model, 34, 21], "ends inside a frame"),
        ([model, 35, 21, 2], "between 0 and 1"),
    ):
        result = run(example, *words)
        assert result.returncode in (1, 2)
        assert message in result.stderr.decode()


def damaged(content, rng):
    """Half of the damage is to the header, which is a small part of the file."""
    end = rng.choice([8 + int.from_bytes(content[:8], "little"), len(content)])
    if rng.random() < 0.25:
        return content[: rng.integers(end)]
    changed = bytearray(content)
    for place in rng.integers(0, rng.choice([8, end], p=[0.05, 0.95]), rng.integers(1, 4)):
        # Digits and JSON's marks get further into the reader than other bytes.
        choices = range(256) if rng.random() < 0.3 else b'0123456789"[]{},:'
        changed[place] = rng.choice([byte for byte in choices if byte != content[place]])
    return changed


@pytest.mark.parametrize(
    ("example", "count"), [("plain", 40), slow("sanitized", 2000)], indirect=["example"]
)
def test_damaged_files_are_refused_cleanly(example, model, tmp_path, count):
    content, path = model.read_bytes(), tmp_path / "bad.bits"
    for seed in range(count):
        path.write_bytes(damaged(content, np.random.default_rng(seed)))
        result = run(example, path, 35, 21)
        (line,) = result.stderr.decode().splitlines()
        assert (result.returncode, result.stdout) == (1, b""), seed
        assert line.startswith(f"{path} "), seed


def test_weights_of_any_value_are_safe_to_run(example, weights, tmp_path):
    rng, layers = np.random.default_rng(0), fold(load_network(weights))
    scrambled = {
        name: {
            k: np.frombuffer(rng.bytes(a.nbytes), a.dtype).reshape(a.shape)
            for k, a in parts.items()
        }
        for name, parts in layers.items()
    }
    (tmp_path / "noise.bits").write_bytes(encode(scrambled))
    assert alphas_of(example, tmp_path / "noise.bits", CLIP, 0.8).shape == (2, 21, 35)


@pytest.mark.slow
def test_the_installed_library_serves_c_and_python(model, tmp_path, monkeypatch):
    call("cmake", "--install", build(SOURCES, tmp_path / "build"), "--prefix", tmp_path)
    (library,) = tmp_path.glob("lib*/libmattekd.so")
    exported = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    assert exported.count(" T ") == exported.count(" T mattekd_") == 8
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", f"-I{tmp_path}/include"]
    call(
        "cc",
        *flags,
        ROOT / "examples/c/matte.c",
        library,
        f"-Wl,-rpath,{library.parent}",
        "-o",
        tmp_path / "matte",
    )
    compiled_by_python = BitsModel(model)
    monkeypatch.setenv("MATTEKD_LIBRARY", str(library))
    for each in (compiled_by_python, BitsModel(model)):
        alphas = [each.matte(frame, 0.8)[1] for frame in CLIP]
        assert np.array_equal(alphas, alphas_of([tmp_path / "matte"], model, CLIP, 0.8))


ELSEWHERE = {
    "neon": ("aarch64-linux-gnu-g++", ["-static"], ["qemu-aarch64"]),
    "avx512": ("c++", ["-mavx2", "-mfma"], []),  # With its one instruction emulated.
}
needs_qemu = pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-g++")),
    reason="needs qemu-user and g++-aarch64-linux-gnu",
)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulations are for x86-64")
@pytest.mark.parametrize(
    "kernels",
    [pytest.param("neon", marks=needs_qemu), pytest.param("avx512", marks=pytest.mark.slow)],
)
def test_emulated_kernels_are_exact(tmp_path, kernels):
    compiler, flags, emulator = ELSEWHERE[kernels]
    chosen = [f"-DMATTEKD_{kernels.upper()}", f"-DCHECKED={kernels}_kernels", f"-I{SOURCES}"]
    sources = [CHECK, SOURCES / "kernels.cpp", SOURCES / "program.cpp"]
    call(compiler, *FLAGS, "-O1", *flags, *chosen, *sources, "-o", tmp_path / "check")
    assert run([*emulator, tmp_path / "check"]).stdout == f"{kernels} is exact\n".encode()


@pytest.mark.slow
@needs_qemu
def test_the_example_is_built_for_arm_and_gives_the_same_matte(model, tmp_path):
    target = ["CMAKE_SYSTEM_NAME=Linux", "CMAKE_SYSTEM_PROCESSOR=aarch64"]
    compilers = [
        "CMAKE_C_COMPILER=aarch64-linux-gnu-gcc",
        "CMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
    ]
    build(ROOT / "examples/c", tmp_path, *target, *compilers)
    program = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", tmp_path / "matte"]
    from_python = BitsModel(model)
    expected = np.stack([from_python.matte(frame, 0.8)[1] for frame in CLIP]).astype(int)
    assert abs(alphas_of(program, model, CLIP, 0.8, kernels="neon") - expected).max() <= 1
