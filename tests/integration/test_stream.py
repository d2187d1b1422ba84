import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from mattekd import MattekdError
from mattekd.dataset.sources.synthetic import example_clip
from mattekd.inference import MattingStream, export_onnx, matte_video
from tests.support.networks import calibrated

CLIP = example_clip((96, 64), 4, seed=3)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stream")
    torch.manual_seed(0)
    files = {"weights": calibrated("tiny", folder)}
    for outputs in ("all", "alpha"):
        files[outputs] = folder / f"{outputs}.onnx"
        export_onnx(files["weights"], files[outputs], outputs=outputs)
    (folder / "frames").mkdir()
    for number, frame in enumerate(CLIP):
        Image.fromarray(frame).save(folder / f"frames/{number}.png")
    return files | {"frames": folder / "frames"}


def read(folder):
    return np.stack([np.asarray(Image.open(file), int) for file in sorted(folder.iterdir())])


@pytest.mark.parametrize("kind", ["weights", "all", "alpha"])
@pytest.mark.parametrize("ratio", [None, 0.5])
def test_a_stream_gives_what_infer_writes(files, tmp_path, kind, ratio):
    outputs = {"output_alpha": tmp_path / "pha", "output_foreground": tmp_path / "fgr"}
    options = {"downsample_ratio": ratio, "input_type": "frames", "progress": False}
    matte_video(files["weights"], files["frames"], **outputs, **options)
    stream = MattingStream(files[kind], downsample_ratio=ratio, threads=1)
    foregrounds, alphas = map(np.stack, zip(*map(stream.matte, CLIP), strict=True))
    assert (alphas.dtype, foregrounds.dtype, alphas.shape) == (np.uint8, np.uint8, (4, 64, 96))
    assert alphas.std() > 10
    assert abs(alphas - read(tmp_path / "pha")).max() <= 1
    assert abs(foregrounds - (CLIP * 1.0 if kind == "alpha" else read(tmp_path / "fgr"))).max() <= 1


@pytest.mark.parametrize("kind", ["weights", "all"])
def test_a_stream_remembers_until_a_reset_or_another_size(files, kind):
    stream = MattingStream(files[kind], threads=1)
    first = stream.matte(CLIP[0])[1]
    assert (stream.matte(CLIP[0])[1] != first).any()
    stream.reset()
    assert (stream.matte(CLIP[0])[1] == first).all()
    assert stream.matte(CLIP[0].swapaxes(0, 1))[1].shape == (96, 64)
    assert (stream.matte(Image.fromarray(CLIP[0]))[1] == first).all()


@pytest.mark.parametrize("kind", ["weights", "all"])
def test_a_stream_refuses_what_is_no_frame(files, kind):
    stream = MattingStream(files[kind], threads=1)
    for wrong in (CLIP[0] / 255, CLIP[0][..., 0], CLIP, CLIP[0][:0], None):
        with pytest.raises(MattekdError, match="A frame is RGB"):
            stream.matte(wrong)
    with pytest.raises(MattekdError, match="less than 16 pixels"):
        stream.matte(CLIP[0][:15])
    with pytest.raises(MattekdError, match="at most 1"):
        MattingStream(files[kind], downsample_ratio=2)


def test_an_export_runs_without_torch(files, tmp_path):
    program = (
        "import sys, numpy\n"
        "from mattekd.inference import MattingStream, matte_video\n"
        "MattingStream(sys.argv[1], threads=1).matte(numpy.zeros((32, 32, 3), 'uint8'))\n"
        "matte_video(*sys.argv[1:3], output_composition=sys.argv[3], progress=False)\n"
        "print('torch' in sys.modules)"
    )
    paths = files["all"], files["frames"], tmp_path / "out.mp4"
    assert subprocess.check_output([sys.executable, "-c", program, *paths]) == b"False\n"


def test_infer_blends_the_frame_itself_if_the_file_has_only_alpha(files, tmp_path):
    outputs = {"output_alpha": tmp_path / "pha", "output_composition": tmp_path / "com"}
    matte_video(files["alpha"], files["frames"], **outputs, background="black", progress=False)
    assert abs(read(tmp_path / "com") - CLIP * (read(tmp_path / "pha")[..., None] / 255)).max() <= 1
    with pytest.raises(MattekdError, match="exported with --outputs alpha"):
        matte_video(files["alpha"], files["frames"], output_foreground=tmp_path / "fgr")
