"""The package as users get it: from each kind of source, away from the checkout, and inside it."""

import os
import subprocess
import sys
import tomllib
import zipfile
from itertools import chain

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from PIL import Image

from tests.support.processes import ROOT, metrics

PIP = [sys.executable, "-m", "pip", "--quiet"]
LINKED = ["dataset", "distill", "ds_configs", "model", "train_ds.py", "train_loss.py"]


def git(folder, *words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    return subprocess.check_output(["git", *identity, *words], cwd=folder, text=True)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository whose one commit is the working tree."""
    folder = tmp_path_factory.mktemp("repository")
    git(folder, "init", "--quiet")
    git(folder, f"--work-tree={ROOT}", "add", "--all")
    git(folder, "commit", "--quiet", "--message=All")
    git(folder, "checkout", "--quiet", ".")
    return folder


def from_git_url(repository, tmp_path):
    return f"git+{repository.as_uri()}"


def from_sdist(repository, tmp_path):
    build = [sys.executable, "-m", "build", "--sdist", "--outdir", tmp_path, repository]
    subprocess.run(build, check=True)
    return next(tmp_path.glob("*.tar.gz"))


def from_zip(repository, tmp_path):
    git(repository, "archive", "--format=zip", f"--output={tmp_path}/source.zip", "HEAD")
    return tmp_path / "source.zip"


def from_checkout_without_links(repository, tmp_path):
    git(tmp_path, "clone", "--quiet", "--config=core.symlinks=false", repository, "checkout")
    assert (tmp_path / "checkout/mattekd/model").is_file()
    return tmp_path / "checkout"


def whole_wheel(source, repository, tmp_path):
    """Build a wheel, and check that it holds every tracked file of the package."""
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, source], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    tracked = git(repository, "ls-files", "mattekd", *LINKED).splitlines()
    expected = {
        f"mattekd/{name.removeprefix('mattekd/')}": (repository / name).read_bytes()
        for name in tracked
        if not (repository / name).is_symlink()
    }
    with zipfile.ZipFile(wheel) as files:
        about = files.read(next(n for n in files.namelist() if n.endswith("/METADATA")))
        found = {name: files.read(name) for name in files.namelist() if ".dist-info/" not in name}
    assert sorted(found) == sorted(expected)
    assert [name for name in found if found[name] != expected[name]] == []
    assert b"Requires-Dist: deepspeed" in about
    return wheel


def install(source, repository, tmp_path):
    """Install a whole wheel, and return the options that run it."""
    wheel, site = whole_wheel(source, repository, tmp_path), tmp_path / "site"
    subprocess.run([*PIP, "install", "--no-deps", "--target", site, wheel], check=True)
    (tmp_path / "elsewhere").mkdir()
    options = {"cwd": tmp_path / "elsewhere", "env": os.environ | {"PYTHONPATH": str(site)}}
    where = [sys.executable, "-c", "import mattekd; print(mattekd.__file__)"]
    assert subprocess.check_output(where, text=True, **options).startswith(str(site))
    return options


def test_a_wheel_of_an_archive_is_whole(repository, tmp_path):
    assert whole_wheel(from_zip(repository, tmp_path), repository, tmp_path).match("mattekd-*")


@pytest.mark.slow
@pytest.mark.parametrize("source", [from_git_url, from_sdist, from_checkout_without_links])
def test_a_wheel_is_whole_and_trains_outside_the_checkout(repository, flags, tmp_path, source):
    options = install(source(repository, tmp_path), repository, tmp_path)
    settings = flags(max_steps=1, passes="matting", deepspeed_config="ds_configs/fp32.json")
    command = [tmp_path / "site/bin/mattekd", "train", "--config=recipes/bimatting/stage1.yaml"]
    subprocess.run([*command, *settings], check=True, **options)
    assert metrics(tmp_path / "run")[0]["train_lr_total"] > 0
    assert (tmp_path / "run/ckpt/epoch-0.pth").exists()


@pytest.mark.slow
def test_the_installed_demo_runs(repository, tmp_path):
    options = install(repository, repository, tmp_path)
    subprocess.run([tmp_path / "site/bin/mattekd", "demo", "--steps", "1"], check=True, **options)
    with Image.open(options["cwd"] / "demo/result.png") as picture:
        rows = np.split(np.asarray(picture), 4)  # Input, truth, teacher and student.
    assert all(row[len(row) // 4 :].std() > 0 for row in rows)


@pytest.mark.slow
def test_an_editable_install_runs_the_checkout(repository, tmp_path):
    site = tmp_path / "site"
    subprocess.run([*PIP, "install", "--no-deps", "--target", site, "-e", repository], check=True)
    code = f"import site; site.addsitedir('{site}'); from importlib.util import find_spec; "
    code += "print(find_spec('mattekd.dataset').origin, find_spec('mattekd.train_loss').origin)"
    found = subprocess.check_output([sys.executable, "-IS", "-c", code], text=True)
    assert found == f"{repository}/mattekd/dataset/__init__.py {repository}/mattekd/train_loss.py\n"


def test_a_checkout_without_links_runs_in_place(repository, tmp_path):
    checkout = from_checkout_without_links(repository, tmp_path)
    options = {"cwd": checkout, "env": os.environ | {"PYTHONPATH": ""}, "text": True}
    code = "import importlib.util as u; print(u.find_spec('mattekd.train_loss').origin)"
    found = subprocess.check_output([sys.executable, "-c", code], **options)
    assert found == f"{checkout}/train_loss.py\n"
    assert "--distill" in subprocess.check_output([sys.executable, "train_ds.py", "-h"], **options)


def test_the_lock_holds_an_admitted_version_of_every_requirement():
    lines = (ROOT / "constraints.txt").read_text().splitlines()[1:]
    locked = {canonicalize_name(name): pin for name, pin in (line.split("==") for line in lines)}
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    for line in chain((ROOT / "requirements.txt").read_text().splitlines(), *extras.values()):
        if not line.startswith(("#", "mattekd")):
            needed = Requirement(line)
            assert locked[canonicalize_name(needed.name)] in needed.specifier, line


def test_only_the_names_at_the_top_are_linked():
    links = [path.name for path in (ROOT / "mattekd").iterdir() if path.is_symlink()]
    assert sorted(links) == LINKED


SAME_MODULES = """
from model.blocks.layers import BinaryConv2d
import dataset.sampling, distill.terms.base, model
import mattekd.dataset.sampling, mattekd.distill.terms, mattekd.model.blocks.layers as layers

assert BinaryConv2d is layers.BinaryConv2d is model.blocks.layers.BinaryConv2d
assert model.MattingNetwork is mattekd.model.MattingNetwork
assert dataset.sampling is mattekd.dataset.sampling
assert distill.terms.base.Term is mattekd.distill.terms.Term
assert layers.__spec__.name == "mattekd.model.blocks.layers"
"""


def test_in_the_checkout_a_short_name_gives_the_same_classes():
    subprocess.run([sys.executable, "-c", SAME_MODULES], cwd=ROOT, check=True)
