import json
import platform
import shutil
import subprocess

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from mattekd import MattekdError, cli
from mattekd.dataset.sources.synthetic import example_clip
from mattekd.inference import export_bits, matte_video
from mattekd.inference.bits import native
from mattekd.inference.bits.format import encode, read_bits
from mattekd.inference.bits.network import as_tensor
from mattekd.inference.bits.predictor import BitsPredictor
from mattekd.inference.bits.program import Program
from mattekd.inference.predictors import to_floats
from mattekd.model import load_network
from mattekd.model.blocks.layers import Sign
from mattekd.model.blocks.ops import halve, rescale
from tests.integration.test_export import CPU, calibrated
from tests.support.processes import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")


@pytest.fixture(scope="module", params=native.usable_instruction_sets())
def kernels(request):
    return native.load_kernels(request.param)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    torch.manual_seed(0)
    weights = calibrated("bimobilenet", tmp_path_factory.mktemp("bits"))
    cli.main(["export", f"--checkpoint={weights}", f"--output={weights.with_suffix('.bits')}"])
    return weights, weights.with_suffix(".bits")


def random_map(program, rng, size, channels):
    values = program.new_map(size, channels)
    values[:] = rng.integers(-8, 8, values.shape)
    return values


def test_a_binary_convolution_equals_the_float_one_exactly(kernels):
    for seed in range(60):
        rng, program = np.random.default_rng(seed), Program(kernels)
        widths = rng.integers(1, 300 if seed % 10 == 0 else 30, rng.integers(1, 4)).tolist()
        size, outputs = rng.integers(1, 14, 2).tolist(), int(rng.integers(1, 50))
        side, step, doubled = 1 + 2 * (seed % 2), 1 + seed // 2 % 2, len(widths) > 1
        sizes = [[-(-n // 2) for n in size] if doubled else size, size, size]
        maps = [random_map(program, rng, *shape) for shape in zip(sizes, widths, strict=False)]
        weights = rng.random((outputs, side, side, sum(widths))) < 0.5
        layer = {
            "threshold": rng.integers(-3, 3, sum(widths)).astype("f") + 0.01,
            "bits": np.packbits(weights, axis=3, bitorder="little"),
            "scale": np.ones(outputs, "f"),
            "offset": np.zeros(outputs, "f"),
        }
        out = program.convolve(program.pack(maps, layer)[0], layer, step)
        program.run(1 + seed % 2)

        parts = [as_tensor(values) for values in maps]
        if doubled:
            parts[0] = rescale(parts[0], 2)[..., : size[0], : size[1]]
        signs = (torch.cat(parts, 1) - torch.tensor(layer["threshold"]).view(-1, 1, 1)).sign()
        plain = torch.tensor(2.0 * weights - 1).float().movedim(-1, 1)
        assert torch.equal(as_tensor(out), F.conv2d(signs, plain, None, step, side // 2)), seed


def test_a_float_convolution_and_all_that_is_fused_into_it(kernels):
    for seed in range(24):
        rng, program = np.random.default_rng(seed), Program(kernels)
        size, outputs = rng.integers(1, 14, 2).tolist(), 8 * (1 + seed % 2)
        x, shortcut, addend = (random_map(program, rng, size, n) for n in (5, outputs, outputs))
        layer = {
            k: rng.normal(size=outputs).astype("f") for k in ("scale", "offset", "slope", "after")
        }
        layer["weights"] = rng.normal(0, 0.1, (outputs, 3, 3, 5)).astype("f")
        mask = rng.uniform(-1, 1, size).clip(0).astype("f")
        name = ("prelu", "sigmoid", "tanh")[seed % 3]
        scale, offset, slope, after = (
            torch.tensor(v).view(-1, 1, 1) for v in list(layer.values())[:4]
        )
        y = F.conv2d(as_tensor(x), torch.tensor(layer["weights"]).movedim(-1, 1), padding=1)
        y = y * scale + offset + as_tensor(shortcut)
        y = F.prelu(y, slope.flatten()) + after if name == "prelu" else getattr(y, name)()
        expected = y * torch.tensor(mask) + as_tensor(addend)
        options = {"shortcut": shortcut, "where": mask, "gated": True, "activation": name}
        half = program.halve(program.convolve(x, layer, out=addend, addend=addend, **options))
        program.run(1)
        torch.testing.assert_close(as_tensor(addend), expected)
        torch.testing.assert_close(as_tensor(half), halve(expected))


CHECKS = {
    "avx2 under ASan": (
        "c++",
        "-mavx2 -mfma -fsanitize=address,undefined -fno-sanitize-recover=all",
    ),
    "avx512": ("c++", " ".join(native.INSTRUCTION_SETS["avx512"])),
    "emulated avx512": ("c++", "-DMATTEKD_EMULATE_AVX512"),
    "neon under qemu": ("aarch64-linux-gnu-g++", "-static"),
}


@pytest.mark.parametrize("name", CHECKS)
def test_kernels_that_python_cannot_load(tmp_path, name):
    (compiler, flags), runner = CHECKS[name], ["qemu-aarch64"] * ("qemu" in name)
    if platform.machine() != "x86_64" or not all(map(shutil.which, [compiler, *runner])):
        pytest.skip(f"this machine cannot build {name}")
    options = [*native.FLAGS, "-O1", *flags.split(), f"-I{native.SOURCE.parent}"]
    subprocess.run(
        [compiler, *options, ROOT / "tests/support/check_kernels.cpp", "-o", tmp_path / "check"],
        check=True,
    )
    if name.split()[0] not in (*native.usable_instruction_sets(), "emulated", "neon"):
        pytest.skip(f"{name} compiles, and this processor cannot run it")
    assert subprocess.check_output([*runner, tmp_path / "check"]) == b"exact\n"


@pytest.fixture(scope="module")
def clear_clips(files):
    """Clips in which no rounding can flip a sign, each with its ratio and PyTorch's result."""
    network, margins, clips = load_network(files[0]).requires_grad_(False), [], []
    for module in network.modules():
        if isinstance(module, Sign):
            module.register_forward_pre_hook(
                lambda _, x: margins.append(x[0].abs().masked_fill(x[0] == 0, 1).min())
            )
    for count, (size, ratio) in enumerate((((48, 32), 1), ((35, 17), 1), ((67, 53), 0.5)), 1):
        for seed in range(200):
            margins.clear()
            src = to_floats(example_clip(size, 3, seed), CPU)
            fgr, pha, *_ = network(src[None], downsample_ratio=ratio)
            if min(margins) > 2e-6:
                clips.append((src, ratio, torch.cat([fgr[0], pha[0]], 1)))
            if len(clips) == 3 * count:
                break
    assert len(clips) == 9
    return clips


@pytest.mark.parametrize("instruction_set", native.usable_instruction_sets())
def test_the_network_agrees_with_pytorch(files, clear_clips, instruction_set):
    predictor = BitsPredictor(files[1], instruction_set)
    for src, ratio, expected in clear_clips:
        predictor.reset()
        torch.testing.assert_close(torch.cat(predictor(src, ratio), 1), expected, rtol=0, atol=1e-4)


def test_the_file_is_small_and_mattes(files, tmp_path):
    assert files[1].stat().st_size <= 800_000
    Image.fromarray(example_clip((48, 32), 1)[0]).save(tmp_path / "in.png")
    for model in files:
        matte_video(model, tmp_path / "in.png", output_alpha=tmp_path / f"{model.suffix[1:]}.png")
    ours, theirs = (np.asarray(Image.open(tmp_path / f"{n}.png"), int) for n in ("bits", "pth"))
    assert abs(ours - theirs).max() <= 1 < ours.std()


def test_a_damaged_file_is_refused(files, teacher, tmp_path):
    content, path = files[1].read_bytes(), tmp_path / "bad.bits"
    header = 8 + int.from_bytes(content[:8], "little")
    about = json.loads(content[8:header])["__metadata__"]
    assert (about["format"], about["version"]) == ("mattekd bits", "1")
    layers = read_bits(files[1])
    layers["block3.wide"] = layers["block1.wide"]
    cases = [
        *((content[:n], "is damaged") for n in (0, 5, 100, header, len(content) - 1)),
        (content[:-9] + bytes([content[-9] ^ 1]) + content[-8:], "is damaged"),
        (teacher.read_bytes(), "is damaged"),
        (content.replace(b'"version":"1"', b'"version":"2"'), "Upgrade mattekd"),
        (encode(layers), "does not hold the layers"),
    ]
    for bad, message in cases:
        path.write_bytes(bad)
        with pytest.raises(MattekdError, match=message):
            read_bits(path)
    with pytest.raises(MattekdError, match="Only bimobilenet"):
        export_bits(teacher, path)


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(MattekdError, match="no-such-compiler was not found"):
        native._load.__wrapped__("portable")
