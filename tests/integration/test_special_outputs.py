"""No command puts a plain file in the place of a link or a pipe."""

import os
from pathlib import Path

import pytest

from mattekd import cli

COMMANDS = {
    "out.png": "infer --checkpoint={weights} --input-source={picture} --output-alpha=out.png",
    "0000.png": "infer --checkpoint={weights} --input-source={picture} --output-alpha=.",
    "out.pth": "convert {weights} out.pth",
    "out.onnx": "export --checkpoint={weights} --output=out.onnx",
    "out.bits": "export --checkpoint={weights} --output=out.bits",
    "out.json": "evaluate --checkpoint={weights} --true-dir={truth} --json=out.json",
    "out.csv": "evaluate --checkpoint={weights} --true-dir={truth} --csv=out.csv",
    "report.html": "compare {weights} {weights} --footage={picture} --output=.",
    "check-data.png": "check-data --prefix={data}",
}


@pytest.mark.parametrize("kind", ["link", "pipe"])
@pytest.mark.parametrize("name", COMMANDS)
def test_a_link_or_a_pipe_is_refused_and_kept(constant, data, tmp_path, monkeypatch, name, kind):
    monkeypatch.chdir(tmp_path)
    Path("original").write_text("kept")
    if kind == "link":
        Path(name).symlink_to("original")
    else:
        os.mkfifo(name)
    paths = {
        "weights": constant[1],
        "data": data,
        "picture": data / "Backgrounds/train/0000.jpg",
        "truth": data / "VideoMatte240K_JPEG_SD/valid",
    }
    with pytest.raises(SystemExit, match=f"{name} is a .*{kind}"):
        cli.main([word.format(**paths) for word in COMMANDS[name].split()])
    assert Path(name).is_symlink() or Path(name).is_fifo()
    assert Path("original").read_text() == "kept"
