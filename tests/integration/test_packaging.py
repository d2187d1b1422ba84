"""The package as users install it, away from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest
from PIL import Image

from tests.support.processes import ROOT

PIP = [sys.executable, "-m", "pip", "--quiet"]


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_the_installed_demo_runs(tmp_path, source):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        ignored = shutil.ignore_patterns(".*", "*.egg-info", "build", "demo", "run")
        copy = shutil.copytree(ROOT, tmp_path / "copy", symlinks=True, ignore=ignored)
        subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, copy], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    subprocess.run([*PIP, "install", "--no-deps", "--target", site, requirement], check=True)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {
        "bin",
        "mattekd",
    }
    assert (site / "mattekd/ds_configs/fp16.json").is_file()
    assert (site / "mattekd/inference/bits/popcount.h").is_file()

    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}, "text": True}
    where = "import mattekd.config.flags as module; print(module.__file__)"
    assert subprocess.check_output([sys.executable, "-c", where], **options).startswith(str(site))
    subprocess.run([site / "bin/mattekd", "demo", "--steps", "1"], check=True, **options)
    with Image.open(tmp_path / "demo/result.png") as picture:
        assert picture.height == 4 * 128
    assert (tmp_path / "demo/matted.mp4").stat().st_size > 1000
