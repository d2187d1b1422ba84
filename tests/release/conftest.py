import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from filelock import FileLock

RELEASE = "8667796"
TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="session")
def _written(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "stored"
    with FileLock(f"{folder}.lock"):  # xdist's workers share one copy.
        if not (folder / "results.pt").exists():
            _write(folder)
    return folder


def _write(folder):
    archive = subprocess.run(["git", "archive", RELEASE], cwd=TESTS.parent, capture_output=True)
    if archive.returncode:
        pytest.skip(f"The release, commit {RELEASE}, is not in this clone.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder / "release", filter="tar")
    (folder / "release/tests/release").symlink_to(TESTS / "release")
    subprocess.run(
        [sys.executable, "-m", "tests.release.write_fixtures"],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(folder / "release")},
        stdout=subprocess.DEVNULL,
        check=True,
    )


@pytest.fixture
def stored(_written, monkeypatch):
    """The folder that the release's code has written, which is made the current one."""
    monkeypatch.chdir(_written)
    return _written


@pytest.fixture
def released(stored):
    """The release's commands, functions, networks and settings, as it described them."""
    return json.loads((stored / "interface.json").read_text())
