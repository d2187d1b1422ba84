"""What `check-data` says of clean data, and of damaged data."""

import shutil

import numpy as np
import pytest
from PIL import Image

from mattekd import cli


def check_data(prefix, tmp_path):
    cli.main(["check-data", "--prefix", str(prefix), f"--sheet={tmp_path}/sheet.png"])


def test_check_data_passes_clean_data(data, tmp_path, capsys):
    check_data(data, tmp_path)
    output = capsys.readouterr().out
    assert "SD/train/fgr: 24 frames read, 0 problems" in output
    assert "only 8 backgrounds" in output
    assert "also in training" not in output
    assert np.asarray(Image.open(tmp_path / "sheet.png")).std() > 20


def test_check_data_lists_every_problem(own_data, tmp_path, capsys):
    cut = own_data / "BackgroundVideos/train/0002/00005.jpg"
    cut.write_bytes(cut.read_bytes()[:700])
    (own_data / "YouTubeVIS/train/JPEGImages/0001/00003.jpg").unlink()
    shutil.copy(own_data / "Backgrounds/train/0001.jpg", own_data / "Backgrounds/valid/new.jpg")
    for number in range(4):
        name = f"ImageMatte/train/pha/000{number}.png"
        Image.new("L", (64, 64), 3).save(own_data / name)
    with pytest.raises(SystemExit, match="3 problem"):
        check_data(own_data, tmp_path)
    output = capsys.readouterr().out
    for expected in (f"{cut}: ", "0001/00003.jpg: No such", "goes above 3", "new.jpg (as in"):
        assert expected in output
