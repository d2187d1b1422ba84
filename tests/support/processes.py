"""Real ranks in real processes. They fork from a server that has done the slow imports."""

import json
import multiprocessing
import os
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, nullcontext, suppress
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import psutil
import torch

from mattekd.config.flags import parse_flags
from mattekd.config.settings import flag
from mattekd.training import command
from mattekd.training.compiling import SECONDS_TO_COMPILE
from mattekd.training.distributed.cluster import Cluster
from mattekd.training.distributed.launch import read_launch
from mattekd.training.job import build_job

ROOT = Path(__file__).parents[2]
PATIENCE = 240

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preload"])
_gpu_server = forkserver.ForkServer()
_gpu_server.set_forkserver_preload(["tests.support.simulated_gpu.preload"])
# multiprocessing has no public way to a second server.
_from_gpu_server = mock.patch.object(
    forkserver, "connect_to_new_process", _gpu_server.connect_to_new_process
)
_started = []


def tiny_flags(data, run, config=None, **settings):
    """Return flags for the smallest run. `config` is the content of a DeepSpeed JSON."""
    values = {
        "prefix": data,
        "log_dir": run / "log",
        "checkpoint_dir": run / "ckpt",
        "backbone_weights": "none",
        "resolution_lr": 64,
        "seq_length_lr": 2,
        "resolution_hr": 128,
        "seq_length_hr": 2,
        "downsample_ratio": 0.5,
        "num_workers": 0,
        "seed": 1,
        "log_train_loss_interval": 1,
        "disable_progress_bar": True,
        "disable_validation": True,
        "disable_mixed_precision": config is None and "deepspeed_config" not in settings,
    }
    if config is not None:
        run.mkdir(parents=True, exist_ok=True)
        values["deepspeed_config"] = run / "ds.json"
        values["deepspeed_config"].write_text(json.dumps(config))
    return [
        flag(name) if value is True else f"{flag(name)}={value}"
        for name, value in (values | settings).items()
        if value is not None and value is not False
    ]


def zero(stage, precision="fp32", **more):
    """Return a DeepSpeed JSON."""
    sections = {
        "fp32": {},
        "fp16": {"fp16": {"enabled": True, "initial_scale_power": 4, "hysteresis": 1}},
        "bf16": {"bf16": {"enabled": True}},
        "autocast": {
            "torch_autocast": {"enabled": True, "dtype": "float16"},
            "fp16": {"initial_scale_power": 4, "hysteresis": 1},
        },
    }
    return {"zero_optimization": {"stage": stage}, **sections[precision], **more}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while True:
        started = time.monotonic()
        if result := condition():
            return result
        assert started < deadline, "timed out"
        time.sleep(max(0.02, 10 * (time.monotonic() - started)))  # Leave the core to the job.


def running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def metrics(run, timed=False):
    path = run / "log/metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [{k: v for k, v in json.loads(line).items() if timed or k != "time"} for line in lines]


class Ranks:
    """Calls `target(*arguments)` on each rank, in a process group of its own."""

    def __init__(
        self,
        target,
        *arguments,
        ranks=1,
        only=None,
        environment=lambda rank: {},
        simulated_gpu=False,
    ):
        self._logs = tempfile.TemporaryDirectory()
        job = {"WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        self.processes = {}
        for rank in range(ranks) if only is None else only:
            variables = {**job, "RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else {}
            output = Path(self._logs.name, str(rank))
            output.touch()
            process = _context.Process(
                target=_run_rank, args=(target, arguments, variables | environment(rank), output)
            )
            with _from_gpu_server if simulated_gpu else nullcontext():
                process.start()
            self.processes[rank] = process
            _remember(process.pid)

    def output(self, rank=0):
        return Path(self._logs.name, str(rank)).read_text()

    def signal(self, number, rank=0):
        os.killpg(self.processes[rank].pid, number)

    def wait_for(self, condition):
        def met():
            ended = not all(process.is_alive() for process in self.processes.values())
            done = condition()
            assert done or not ended, self.output()
            return done

        return wait_until(met)

    def wait(self, rank):
        self.processes[rank].join(PATIENCE)
        return self.processes[rank].exitcode

    def succeed(self):
        """Return rank 0's output, once all ranks have ended well."""
        for rank in self.processes:
            assert self.wait(rank) == 0, "\n".join(map(self.output, self.processes))
        return self.output()

    def fail(self, rank=0):
        """Return the one message that a rank has failed with."""
        status, output = self.wait(rank), self.output(rank)
        assert status == 1, output
        assert "Traceback" not in output, output
        (message,) = (line for line in output.splitlines() if line.startswith("mattekd: error"))
        return message


def train(flags, **options):
    return Ranks(command.main, flags, **options)


def with_job(target, flags, *arguments, **options):
    """Call `target(job, *arguments)` on each rank."""
    return Ranks(_with_job, target, flags, arguments, **options)


def add_up_on_the_gpu():
    assert (torch.ones(2, device="cuda", requires_grad=True) + 1).sum().item() == 4
    torch.ones(2, device="cuda", requires_grad=True).sum().backward()


def launch(*words, log, **options):
    """Start a real command from the checkout."""
    with log.open("a") as output:
        options = {"cwd": ROOT, "stdin": subprocess.DEVNULL, "stdout": output, **options}
        process = subprocess.Popen(
            list(map(str, words)), stderr=subprocess.STDOUT, start_new_session=True, **options
        )
    _remember(process.pid)
    return process


def kill_leftovers():
    while _started:
        process = _started.pop()
        with suppress(psutil.Error):
            for each in [*process.children(recursive=True), process]:
                with suppress(psutil.Error):
                    each.send_signal(signal.SIGKILL)


def _remember(pid):
    with suppress(psutil.Error):
        _started.append(psutil.Process(pid))


def _run_rank(target, arguments, variables, output):
    os.setsid()
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    for name, value in variables.items():
        os.environ.pop(name, None)
        if value is not None:
            os.environ[name] = str(value)
    target(*arguments)


def _with_job(target, flags, arguments):
    settings = parse_flags(flags)[None]
    cluster = Cluster(read_launch(settings), PATIENCE + settings.compile * SECONDS_TO_COMPILE)
    with ExitStack() as cleanup:
        target(build_job(settings, cluster, None, cleanup), *arguments)
    cluster.close()
