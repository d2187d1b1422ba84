"""`.bits` files from Python. test_bits_library.py has the same runtime without Python."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from mattekd import MattekdError, cli
from mattekd.dataset.sources import synthetic
from mattekd.dataset.sources.synthetic import example_clip
from mattekd.evaluation.comparison import compare
from mattekd.export.bits import encode
from mattekd.export.folding import fold
from mattekd.inference import MattingStream, export_bits, matte_video
from mattekd.inference.bits.building import built_library
from mattekd.inference.bits.native import BitsModel
from mattekd.inference.in_torch import to_floats
from mattekd.inference.loading import load_predictor
from mattekd.model import MattingNetwork, load_network
from mattekd.model.blocks.layers import Sign
from mattekd.model.blocks.ops import rescale
from mattekd.model.blocks.refiners import FastGuidedFilter
from tests.support.networks import CPU, calibrated

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")


def packed(variant, folder):
    torch.manual_seed(0)
    weights = calibrated(variant, folder)
    cli.main(["export", f"--checkpoint={weights}", f"--output={weights.with_suffix('.bits')}"])
    return weights, weights.with_suffix(".bits")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return packed("bimobilenet", tmp_path_factory.mktemp("bits"))


@pytest.fixture(scope="module")
def small_files(tmp_path_factory):
    return packed("bimobilenet_small", tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="module", params=["files", "small_files"])
def either(request):
    return request.getfixturevalue(request.param)


def clear_clips(network, cases):
    """Clips in which no rounding can flip a sign, each with its ratio and PyTorch's result."""
    margins, clips = [], []
    for module in network.requires_grad_(False).modules():
        if isinstance(module, Sign):
            module.register_forward_pre_hook(
                lambda _, x: margins.append(x[0].abs().masked_fill(x[0] == 0, 1).min())
            )
    for count, (size, ratio) in enumerate(cases, 1):
        for seed in range(200):
            margins.clear()
            src = to_floats(example_clip(size, 3, seed), CPU)
            fgr, pha, *_ = network(src[None], downsample_ratio=ratio)
            if min(margins) > 2e-6:
                clips.append((src, ratio, torch.cat([fgr[0], pha[0]], 1)))
            if len(clips) == 3 * count:
                break
    assert len(clips) == 3 * len(cases)
    return clips


@pytest.fixture(scope="module")
def clips(either):
    return clear_clips(load_network(either[0]), [((48, 32), 1), ((35, 17), 1), ((67, 53), 0.5)])


def assert_agrees(predictor, clips):
    for src, ratio, expected in clips:
        predictor.reset()
        torch.testing.assert_close(torch.cat(predictor(src, ratio), 1), expected, rtol=0, atol=1e-4)


def test_compare_keeps_a_memory_for_each_ratio_of_one_file(files, tmp_path):
    flags = ["--clips=1", "--frames=4", "--size", "96", "64", f"--output={tmp_path / 'set'}"]
    synthetic.generate(tmp_path / "data", size=64, clips=1, frames=4)
    people, scenes = (tmp_path / "data" / n for n in ("VideoMatte240K_JPEG_SD", "Backgrounds"))
    cli.main(["compose", f"--foregrounds={people}", f"--backgrounds={scenes}", *flags])
    scoring = [f"--true-dir={tmp_path / 'set'}", f"--json={tmp_path / 'alone.json'}"]
    cli.main(["evaluate", f"--checkpoint={files[1]}", "--metrics=pha_mad", *scoring])
    alone = json.loads((tmp_path / "alone.json").read_text())["pha_mad"]
    report = compare([files[1]], tmp_path / "set", tmp_path, true_dir=tmp_path / "set")
    assert report.rows[0].mad == pytest.approx(alone, rel=1e-4)


@pytest.mark.parametrize("kernels", ["portable", "avx2", "avx512", "neon"])
def test_the_network_agrees_with_pytorch(either, clips, monkeypatch, kernels):
    monkeypatch.setenv("MATTEKD_KERNELS", kernels)
    try:
        predictor = load_predictor(either[1])
    except MattekdError as error:
        if "this processor runs portable" not in str(error):
            raise
        pytest.skip(str(error))
    assert_agrees(predictor, clips)


def test_the_plain_guided_filter_agrees_with_pytorch(either, tmp_path):
    network = load_network(either[0])
    network.refiner = FastGuidedFilter()
    (tmp_path / "plain.bits").write_bytes(encode(fold(network), None, network.variant))
    # It divides by a variance near 0, so the yardstick is what 32 bits cost PyTorch itself.
    predictor, ours, theirs = load_predictor(tmp_path / "plain.bits"), [], []
    for src, ratio, single in clear_clips(network, [((90, 61), 0.37)]):
        exact = torch.cat(network.double()(src[None].double(), downsample_ratio=ratio)[:2], 2)[0]
        predictor.reset()
        ours.append((torch.cat(predictor(src, ratio), 1) - exact).abs().max())
        theirs.append((single - exact).abs().max())
    assert max(ours) < 2 * max(theirs) < 0.01


def test_a_side_is_not_lost_to_a_rounding(files):
    assert rescale(torch.zeros(1, 1, 20, 180), 0.35).shape[2:] == (7, 63) != (7, int(180 * 0.35))
    assert_agrees(
        load_predictor(files[1]), clear_clips(load_network(files[0]), [((180, 20), 0.35)])
    )


@pytest.mark.parametrize("ratio", [1, 0.6])
def test_bytes_give_what_floats_give_on_any_number_of_threads(either, ratio):
    of_bytes, of_floats, alpha_only = (BitsModel(either[1], threads) for threads in (2, 1, 1))
    for wider in example_clip((70, 40), 3):
        frame = wider[:, 5:, ::-1]
        fgr, pha = of_bytes.matte(frame, ratio)
        planes = np.vstack(
            of_floats.matte_floats(frame.transpose(2, 0, 1) / np.float32(255), ratio)
        )
        assert (
            abs(np.dstack([fgr, pha]) - 255 * planes.transpose(1, 2, 0)).max() < 0.501 < pha.std()
        )
        rgb, alone = np.ascontiguousarray(frame), np.empty_like(pha)
        arguments = rgb.ctypes.data, 65, 40, 3 * 65, ratio, alone.ctypes.data, None
        assert alpha_only._library.mattekd_matte(alpha_only._model, *arguments) == 0
        assert np.array_equal(alone, pha)


def test_a_reset_or_another_size_begins_a_new_clip(either):
    model, (frame, later) = BitsModel(either[1]), example_clip((48, 32), 2)
    first = model.matte(frame)[1]
    model.matte(later)
    assert not np.array_equal(model.matte(frame)[1], first)
    for interrupt in (model.reset, lambda: model.matte(frame[:20])):
        model.matte(later)
        interrupt()
        assert np.array_equal(model.matte(frame)[1], first)


def test_a_frame_size_sets_the_default_ratio(files, tmp_path):
    content, path = encode(fold(load_network(files[0])), frame_size=40), tmp_path / "small.bits"
    path.write_bytes(content)
    (frame,) = example_clip((80, 48), 1)
    assert np.array_equal(BitsModel(path).matte(frame)[1], BitsModel(files[1]).matte(frame, 0.5)[1])
    assert load_predictor(path).default_ratio((80, 48)) == 0.5
    assert BitsModel(files[1]).frame_size == 512
    path.write_bytes(content.replace(b'"frame_size":"40"', b'"frame_size":"41"'))
    with pytest.raises(MattekdError, match="is damaged"):
        BitsModel(path)


@pytest.mark.parametrize(
    ("frame", "ratio", "message"),
    [
        (np.zeros((8, 8, 4), np.uint8), 1, r"\(H, W, 3\) of uint8"),
        (np.zeros((8, 8, 3)), 1, "of float64"),
        (np.zeros((0, 8, 3), np.uint8), 1, "at least 1"),
        (np.zeros((1, 1_000_001, 3), np.uint8), 1, "at most one million"),
        (np.zeros((8, 8, 3), np.uint8), 0.1, "to nothing"),
        *((np.zeros((8, 8, 3), np.uint8), r, "between 0 and 1") for r in (-1, 1.5, np.nan)),
    ],
)
def test_a_bad_frame_or_ratio_is_refused(files, frame, ratio, message):
    with pytest.raises(MattekdError, match=message):
        BitsModel(files[1]).matte(frame, ratio)


def test_the_file_is_small_and_mattes(files, tmp_path):
    assert files[1].stat().st_size <= 800_000
    Image.fromarray(example_clip((48, 32), 1)[0]).save(tmp_path / "in.png")
    for model in files:
        matte_video(model, tmp_path / "in.png", output_alpha=tmp_path / f"{model.suffix[1:]}.png")
    ours, theirs = (np.asarray(Image.open(tmp_path / f"{n}.png"), int) for n in ("bits", "pth"))
    assert abs(ours - theirs).max() <= 1 < ours.std()


def test_a_stream_gives_the_matte_of_the_weights_without_torch(files):
    (frame,) = example_clip((48, 32), 1)
    ours, theirs = (np.dstack(MattingStream(model).matte(frame)).astype(int) for model in files)
    assert abs(ours - theirs).max() <= 1 < ours[..., 3].std()
    with pytest.raises(MattekdError, match="runs on the CPU"):
        MattingStream(files[1], device="cuda")
    program = (
        "import sys, numpy\n"
        "from mattekd.inference import MattingStream\n"
        "MattingStream(sys.argv[1]).matte(numpy.zeros((32, 32, 3), 'uint8'))\n"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, files[1]]) == b"False\n"


def test_a_damaged_file_is_refused(files, teacher, tmp_path):
    content, path = files[1].read_bytes(), tmp_path / "bad.bits"
    header = 8 + int.from_bytes(content[:8], "little")
    about = json.loads(content[8:header])["__metadata__"]
    assert (about["format"], about["version"]) == ("mattekd bits", "1")
    layers = fold(load_network(files[0]))
    cases = [
        *((content[:n], "is damaged") for n in (0, 5, 100, header, len(content) - 1)),
        (content + b"\0", "is damaged"),
        (content[:-9] + bytes([content[-9] ^ 1]) + content[-8:], "is damaged"),
        (teacher.read_bytes(), "is damaged"),
        (content.replace(b'"version":"1"', b'"version":"4"'), "Upgrade mattekd"),
        (encode(layers | {"block3.wide": layers["block1.wide"]}), "does not hold the layers"),
        (encode({k: v for k, v in layers.items() if k != "stem"}), "does not hold the layers"),
    ]
    for bad, message in cases:
        path.write_bytes(bad)
        with pytest.raises(MattekdError, match=message):
            BitsModel(path)
    for unreadable, reason in (
        (tmp_path / "nö.bits", "nö.bits: No such file"),
        (tmp_path, "Is a dir"),
    ):
        with pytest.raises(MattekdError, match=f"Cannot read .*{reason}"):
            BitsModel(unreadable)
    with pytest.raises(MattekdError, match="Only bimobilenet"):
        export_bits(teacher, path)


def test_the_small_variant_has_a_version_and_layers_of_its_own(files, small_files, tmp_path):
    content, path = small_files[1].read_bytes(), tmp_path / "bad.bits"
    assert len(content) < 300_000
    large, small = (fold(load_network(weights)) for weights, _ in (files, small_files))
    for bad, message in (
        (content.replace(b'"version":"3"', b'"version":"1"'), "is damaged"),
        (encode(small), "does not hold the layers of bimobilenet[.]"),
        (encode(large, None, "bimobilenet_small"), "does not hold the layers of bimobilenet_small"),
    ):
        path.write_bytes(bad)
        with pytest.raises(MattekdError, match=message):
            BitsModel(path)
    with pytest.raises(MattekdError, match="default widths only"):
        fold(MattingNetwork("bimobilenet_small", widths={"decode2": 16}))


def test_a_missing_compiler_is_named_and_a_built_library_needs_none(files, monkeypatch):
    library = built_library()
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(MattekdError, match="no-such-compiler was not found"):
        built_library()
    monkeypatch.setenv("MATTEKD_LIBRARY", str(library))
    assert BitsModel(files[1]).frame_size == 512
    monkeypatch.setenv("MATTEKD_LIBRARY", "libm.so.6")
    with pytest.raises(MattekdError, match="Cannot load MATTEKD_LIBRARY"):
        BitsModel(files[1])
