"""The real launchers, on one machine."""

import os
import shutil
import signal
import subprocess
import sys
from importlib.util import find_spec

import psutil
import pytest
import torch

from mattekd import MattekdError
from mattekd.config.settings import Settings
from mattekd.training.distributed import cluster
from mattekd.training.distributed.launch import read_launch
from tests.support import tiny
from tests.support.jobs import assert_same_training, latest
from tests.support.processes import (
    PATIENCE,
    ROOT,
    Ranks,
    free_port,
    launch,
    metrics,
    running,
    train,
    wait_until,
)


@pytest.mark.tiny
def test_ranks_save_and_end_when_the_deepspeed_launcher_is_ended(flags, tmp_path):
    words = ["deepspeed", "--num_accelerators=2", f"--master_port={free_port()}", "--module"]
    settings = flags(
        deepspeed_config="ds_configs/fp32_zero1_clip.json",
        num_workers=1,
        epoch_end=999,
        disable_progress_bar=False,
    )
    # Through a pipe that then breaks, as when a terminal or an ssh connection goes.
    launcher = launch(
        *words,
        "mattekd.train_ds",
        "--deepspeed",
        *settings,
        log=tmp_path / "log",
        stdout=subprocess.PIPE,
    )
    wait_until(lambda: metrics(tmp_path / "run") or launcher.poll() is not None)
    assert launcher.poll() is None, launcher.stdout.read().decode()
    family = psutil.Process(launcher.pid).children(recursive=True)
    assert len(family) == 5  # The inner launcher, two ranks and their workers.
    launcher.terminate()
    launcher.wait()
    launcher.stdout.close()
    wait_until(lambda: not any(map(running, family)))
    assert latest(tmp_path / "run").state["progress"]["step"] == len(metrics(tmp_path / "run"))


@pytest.mark.slow
@pytest.mark.tiny
def test_torchrun(flags, tmp_path):
    words = ["torchrun", "--nproc_per_node=2", f"--master_port={free_port()}", "train_ds.py"]
    launcher = launch(*words, *flags(max_steps=1), log=tmp_path / "log")
    assert launcher.wait(PATIENCE) == 0, (tmp_path / "log").read_text()
    assert "rank_loss_lr/1" in metrics(tmp_path / "run")[0]


@pytest.mark.slow
def test_torchrun_restarts_a_killed_job_from_its_checkpoint(flags, tmp_path):
    words = ["torchrun", "--nproc_per_node=2", "--max-restarts=1", f"--master_port={free_port()}"]
    given = {"model_variant": "tiny", "plugin": tiny.__file__, "max_steps": 30, "epoch_end": 99}
    given |= {"resume": "auto", "checkpoint_save_interval": 2, "passes": "matting"}
    launcher = launch(*words, "train_ds.py", *flags(**given), log=tmp_path / "log")
    wait_until(lambda: len(metrics(tmp_path / "run")) > 3 or launcher.poll() is not None)
    psutil.Process(launcher.pid).children()[-1].kill()
    assert launcher.wait(PATIENCE) == 0, (tmp_path / "log").read_text()
    assert "Resuming" in (tmp_path / "log").read_text()
    train(flags("whole", **given), ranks=2).succeed()
    assert_same_training(tmp_path / "run", tmp_path / "whole")


@pytest.mark.tiny
def test_sruns_variables(flags, tmp_path):
    def srun(rank):
        unset = dict.fromkeys(["RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"])
        return unset | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "SLURM_STEP_NUM_TASKS": 2}

    settings = flags(max_steps=1, distributed_port=free_port())
    assert "2 rank(s) on 1 node(s)" in train(settings, ranks=2, environment=srun).succeed()


@pytest.mark.slow
@pytest.mark.tiny
def test_the_slurm_script_saves_and_requeues_before_its_time_is_up(flags, tmp_path):
    """Slurm's two commands are stand-ins: srun starts one task, and scontrol takes a note."""
    for name, body in (("srun", 'shift; exec "$@"'), ("scontrol", f'echo "$@" > {tmp_path}/asked')):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "42"}
    job = launch(
        "scripts/train.slurm", *flags(epoch_end=999), log=tmp_path / "log", env=environment
    )
    wait_until(lambda: metrics(tmp_path / "run") or job.poll() is not None)
    job.send_signal(signal.SIGUSR1)
    assert job.wait(PATIENCE) == 0, (tmp_path / "log").read_text()
    assert (tmp_path / "asked").read_text() == "requeue 42\n"
    assert latest(tmp_path / "run").state["progress"]["step"] == len(metrics(tmp_path / "run"))


def test_a_wrong_flag_is_answered_before_torch_is_imported():
    words = [sys.executable, "-X", "importtime", "-m", "mattekd", "train", "--distil"]
    result = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1
    assert "--distill" in result.stdout + result.stderr
    assert "torch" not in result.stderr


def mpi(prefix, rank, local_rank, local_size):
    values = {"RANK": rank, "SIZE": 4, "LOCAL_RANK": local_rank, "LOCAL_SIZE": local_size}
    names = {name: f"{prefix}_COMM_WORLD_{name}" for name in values}
    if prefix == "PMI":
        own = "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"
        names = dict(zip(values, own, strict=True))
    return {names[name]: str(value) for name, value in values.items()}


SRUN = {"SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "6", "SLURM_LOCALID": "2"}
SRUN |= {"SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NODELIST": "gpu[07-08]"}


@pytest.mark.parametrize("around", [{}, SRUN], ids=["alone", "inside Slurm"])
@pytest.mark.parametrize("prefix", ["OMPI", "MV2", "PMI"])
def test_mpiruns_variables(monkeypatch, prefix, around):
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    found = read_launch(Settings(), around | mpi(prefix, 3, 3, 4))
    assert (found.rank, found.world_size, found.address) == (3, 4, "localhost")
    second_node = around | mpi(prefix, 3, 1, 2)
    found = read_launch(Settings(distributed_addr="first"), second_node)
    assert (found.rank, found.local_rank, found.address) == (3, 1, "first")
    assert read_launch(Settings(), second_node | {"MASTER_ADDR": "first"}).address == "first"
    with pytest.raises(MattekdError, match=r"--distributed-addr.*mpi4py"):
        read_launch(Settings(), second_node)


def test_srun_with_pmi_is_read_as_srun():
    found = read_launch(Settings(), SRUN | {"PMI_RANK": "5", "PMI_SIZE": "6"})
    assert (found.rank, found.world_size, found.local_rank, found.address) == (5, 6, 2, "gpu07")


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which("ompi_info") and find_spec("mpi4py")), reason="needs Open MPI and mpi4py"
)
@pytest.mark.tiny
def test_open_mpi_finds_rank_0(flags, tmp_path):
    words = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2]
    as_on_two_nodes = ["env", "OMPI_COMM_WORLD_LOCAL_SIZE=1", "OMPI_COMM_WORLD_LOCAL_RANK=0"]
    settings = flags(max_steps=1, distributed_port=free_port())
    job = launch(*words, *as_on_two_nodes, "python", "train_ds.py", *settings, log=tmp_path / "log")
    assert job.wait(PATIENCE) == 0, (tmp_path / "log").read_text()
    assert "rank_loss_lr/1" in metrics(tmp_path / "run")[0]


def _count_threads(is_bound):
    os.sched_getaffinity = lambda _: {
        (8 * is_bound * int(os.environ["RANK"])) + i for i in range(8)
    }
    torch.set_num_threads(8)
    joined = cluster.Cluster(read_launch(Settings()), PATIENCE)
    assert torch.get_num_threads() == (8 if is_bound else 4)
    assert os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] == "1"
    joined.close()


@pytest.mark.parametrize("is_bound", [False, True])
def test_ranks_on_gpus_divide_the_cores_that_they_share(simulation, is_bound):
    options = {"ranks": 2, "environment": lambda rank: {"OMP_NUM_THREADS": None}}
    Ranks(_count_threads, is_bound, simulated_gpu=True, **options).succeed()


def test_which_gpu_a_rank_takes(monkeypatch):
    """With a stand-in for CUDA's device list, since tests have no GPUs."""
    notices = []
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(cluster.log, "warning", lambda text, *values: notices.append(text % values))
    monkeypatch.setattr(torch, "ones", lambda *size, device: torch.zeros(*size))
    for name, value in (("device_count", 4), ("set_device", None)):
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)

    def device(**variables):
        return str(cluster._claim_device(read_launch(Settings(), variables)))

    assert device(RANK="6", WORLD_SIZE="8", LOCAL_RANK="2") == "cuda:2"
    assert not notices
    assert device() == "cuda:0"
    assert "uses 1 of 4 GPUs" in notices[0]
    with pytest.raises(MattekdError, match="Local rank 4 has no GPU"):
        device(RANK="4", WORLD_SIZE="8", LOCAL_RANK="4")
