"""train_ds.py is the code that runs."""

import sys

import pytest

from tests.support.processes import PATIENCE, ROOT, launch, metrics


def test_help_loads_no_torch(tmp_path):
    process = launch(sys.executable, "-X", "importtime", "train_ds.py", "-h", log=tmp_path / "log")
    assert process.wait(PATIENCE) == 0
    imported = {line.split("|")[-1].strip() for line in (tmp_path / "log").read_text().splitlines()}
    assert "mattekd.config.flags" in imported
    assert "torch" not in imported


@pytest.mark.slow
@pytest.mark.parametrize("teacher", ["tiny"], indirect=True)
@pytest.mark.parametrize("stand_ins", ["tiny"], indirect=True)
def test_an_edited_copy_runs_its_own_step(flags, distilling, stand_ins, tmp_path):
    text = (ROOT / "train_ds.py").read_text()
    edited = text.replace('terms["distill"] = distill_loss', 'terms["distill"] = -distill_loss')
    (tmp_path / "mine.py").write_text(edited)
    words = sys.executable, tmp_path / "mine.py", *flags(max_steps=1, **distilling)
    assert launch(*words, log=tmp_path / "log").wait(PATIENCE) == 0
    assert metrics(tmp_path / "run")[0]["train_lr_distill"] < 0
