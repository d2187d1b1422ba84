"""`mattekd demo`."""

import json
import re

import pytest

from mattekd import cli
from mattekd.model import load_network
from tests.support.processes import ROOT, metrics
from tests.support.videos import frames_of


@pytest.mark.slow
def test_the_demo_distils_under_the_launcher_and_goes_on_to_footage(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(ROOT)
    cli.main(["demo", f"--output={tmp_path}"])
    printed = capfd.readouterr().out
    assert re.search(r"\$ deepspeed .* train_ds\.py --deepspeed_config=.* --distill ", printed)
    assert load_network(tmp_path / "student.pth").variant == "bimobilenet"
    assert metrics(tmp_path / "student")[0]["train_lr_distill"] > 0
    errors = {name: float(mad) for name, mad in re.findall(r"(.+): MAD ([\d.]+)", printed)}
    assert max(errors["teacher"], errors["student"]) < errors["empty matte"] / 3
    assert not (tmp_path / "footage").exists()

    cli.main(["demo", f"--output={tmp_path}", "--with-footage"])
    rows = json.loads((tmp_path / "distilled/report.json").read_text())["rows"]
    assert rows[1]["mad"] < rows[-1]["mad"] / 2
    assert "student.onnx" in (tmp_path / "distilled/report.html").read_text()
    assert len(frames_of(tmp_path / "matted.mp4")) == 24
