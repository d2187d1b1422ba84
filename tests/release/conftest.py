import fcntl
import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.release.interface import FIRST, SECOND

HERE = Path(__file__).parent


@contextmanager
def _locked(folder):
    """xdist's workers share one copy."""
    with folder.with_suffix(".lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _written(release, cache):
    """Return the folder that a release has written. It is kept until what wrote it changes."""
    scripts = ("interface", "program", "writing", f"write_{release}")
    tools = sys.version, version("torch"), shutil.which("c++"), cache  # Runs store their paths.
    made_of = [tools, *((HERE / f"{name}.py").read_text() for name in scripts)]
    folder = cache / f"{release}-{hashlib.sha256(repr(made_of).encode()).hexdigest()[:12]}"
    with _locked(folder):
        if not (folder / "results.pt").exists():  # It is written last.
            shutil.rmtree(folder, ignore_errors=True)
            _write(release, folder)
    return folder


def _write(release, folder):
    archive = subprocess.run(["git", "archive", release], cwd=HERE.parents[1], capture_output=True)
    if archive.returncode:
        pytest.skip(f"The release, commit {release}, is not in this clone.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder / "release", filter="tar")
    shutil.copytree(HERE, folder / "release/tests/release", dirs_exist_ok=True)
    subprocess.run(
        [sys.executable, "-m", f"tests.release.write_{release}"],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(folder / "release")},
        stdout=subprocess.DEVNULL,
        check=True,
    )


@pytest.fixture(params=[FIRST, SECOND])
def release(request):
    return request.param


@pytest.fixture
def stored(release, pytestconfig, monkeypatch):
    """The folder that the release's code has written, made the current one. Only read it."""
    folder = _written(release, pytestconfig.cache.mkdir("releases").resolve())
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def released(stored):
    """The release's commands, functions, networks and settings, as it described them."""
    return json.loads((stored / "interface.json").read_text())


@pytest.fixture
def student(stored):
    """The folder of `mattekd distill`, as it was left and where it was left. It may be changed."""
    folder = stored / "student"
    with _locked(folder):
        shutil.rmtree(folder, ignore_errors=True)
        yield shutil.copytree(stored / "student-as-left", folder)
