import functools
import gc
import os
import shutil
import signal
import socket
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

# Before torch is imported. No test may download from the real hosts, or read the user's cache.
_refusing = socket.socket()  # It holds a port and never listens.
_refusing.bind(("127.0.0.1", 0))
os.environ["MATTEKD_DOWNLOAD_MIRROR"] = f"http://127.0.0.1:{_refusing.getsockname()[1]}"
os.environ["TORCH_HOME"] = tempfile.mkdtemp(prefix="mattekd-tests-")
if "PYTEST_XDIST_WORKER" not in os.environ:  # Workers share it, and compile the bit kernels once.
    os.environ["XDG_CACHE_HOME"] = os.environ["TORCH_HOME"]
os.environ.setdefault("DS_ACCELERATOR", "cpu")
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
# A shell starts a background job with Ctrl-C ignored, and the tests' processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Cores of their own for each xdist worker: gloo's ranks spin when another test's push them aside.
if "PYTEST_XDIST_WORKER" in os.environ and sys.platform == "linux":
    _cores, _share = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER"][2:])
    os.sched_setaffinity(
        0, _cores[_share :: int(os.environ["PYTEST_XDIST_WORKER_COUNT"])] or _cores
    )
if sys.platform == "linux":  # Nor may their threads interrupt each other on a core that they share.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

import pytest
import torch

from mattekd.config.flags import parse_flags
from mattekd.dataset.sources import synthetic
from mattekd.model import MattingNetwork
from mattekd.storage.weights import write_weights
from mattekd.training.distributed.cluster import Cluster
from mattekd.training.distributed.launch import read_launch
from mattekd.training.job import build_job
from tests.support import processes, tiny, videos


def pytest_configure(config):
    """Keep the compiled bit kernels between runs. A library is named after its sources."""
    if "PYTEST_XDIST_WORKER" not in os.environ and hasattr(config, "cache"):
        Path(os.environ["XDG_CACHE_HOME"], "mattekd").symlink_to(config.cache.mkdir("kernels"))


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # Otherwise each full collection visits every object of the imports.


def pytest_unconfigure():
    shutil.rmtree(os.environ["TORCH_HOME"], ignore_errors=True)


@pytest.fixture(autouse=True)
def _seeded_and_tidy():
    torch.manual_seed(0)
    yield
    processes.kill_leftovers()


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """All seven sets: 12 training samples of two frames, and 3 for validation."""
    root = tmp_path_factory.mktemp("data")
    synthetic.generate(root, size=64, clips=4, frames=6)
    return root


@pytest.fixture
def own_data(data, tmp_path):
    """A copy that a test may spoil."""
    return Path(shutil.copytree(data, tmp_path / "data"))


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("tiny"):
        names = [name for name in ("stand_ins", "teacher") if name in metafunc.fixturenames]
        sizes = [
            pytest.param(*[size] * len(names), id=size, marks=marks)
            for size, marks in (("tiny", ()), ("full", pytest.mark.slow))
        ]
        metafunc.parametrize(names, sizes, indirect=True, scope="function")


@pytest.fixture
def stand_ins(request):
    """In a test marked `tiny`, the variants that `flags` names in place of the real ones."""
    if getattr(request, "param", "full") == "full":
        return {}
    return {"mobilenetv3": "tiny", "bimobilenet": "tiny_binary"}


@pytest.fixture(scope="session")
def _teachers(tmp_path_factory):
    @functools.cache
    @torch.random.fork_rng(devices=[])
    def write(variant):
        torch.manual_seed(1)
        network = MattingNetwork(variant)
        for module in network.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1
        with torch.no_grad():
            network(torch.rand(4, 2, 3, 128, 128), downsample_ratio=0.5)
        path = tmp_path_factory.mktemp("teacher") / "teacher.pth"
        write_weights(path, network.state_dict())
        return path

    return write


@pytest.fixture(scope="session")
def teacher(_teachers, request):
    """A mobilenetv3 file, or a tiny one, whose BatchNorm statistics fit its random weights."""
    return _teachers("tiny" if getattr(request, "param", "full") == "tiny" else "mobilenetv3")


@pytest.fixture(scope="session")
def dinov2(tmp_path_factory):
    """The folder of a small DINOv2 with random weights."""
    import transformers

    torch.manual_seed(2)
    sizes = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "patch_size": 14}
    folder = tmp_path_factory.mktemp("dinov2")
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def footage(data, tmp_path_factory):
    """A video of ten frames, and four pictures in a subfolder."""
    root = tmp_path_factory.mktemp("footage")
    videos.write_video(root / "clip.mp4", videos.counting_frames(10))
    shutil.copytree(data / "SuperviselyPersonDataset/img", root / "trip/day 1")
    (root / "trip/again").symlink_to(root)
    return root


@pytest.fixture
def flags(data, tmp_path, stand_ins):
    """Return the flags of a tiny run in tmp_path/<run>, with these settings on top."""

    def flags_of(run="run", **settings):
        if stand_ins:
            variant = stand_ins[settings.get("model_variant", "mobilenetv3")]
            settings |= {"model_variant": variant, "plugin": tiny.__file__}
        return processes.tiny_flags(data, tmp_path / run, **settings)

    return flags_of


@pytest.fixture
def distilling(teacher):
    return {"distill": True, "teacher_checkpoint": teacher}


@pytest.fixture(scope="session")
def cluster():
    joined = Cluster(read_launch(parse_flags([])[None]), timeout=86400)
    yield joined
    joined.close()


@pytest.fixture(scope="session")
def simulation():
    """Skip a test where the simulated GPU cannot run."""
    if torch.version.cuda is None:
        pytest.skip("The simulated GPU needs torch's CUDA wheel.")
    try:
        processes.Ranks(processes.add_up_on_the_gpu, simulated_gpu=True).succeed()
    except (AssertionError, EOFError, OSError):
        if torch.__version__.startswith("2.14."):
            raise
        pytest.skip("The simulated GPU uses private names of torch 2.14.")


@pytest.fixture
def make_job(cluster, flags):
    """Return a function that builds a job in this process, with the real engine."""
    with ExitStack() as cleanup:
        yield lambda **settings: build_job(
            parse_flags(flags(**settings))[None], cluster, None, cleanup
        )
