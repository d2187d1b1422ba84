"""The real launchers, on one machine."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from mattekd import MattekdError
from mattekd.config.settings import Settings
from mattekd.training.distributed import cluster
from mattekd.training.distributed.launch import read_launch
from tests.support.jobs import latest
from tests.support.processes import (
    PATIENCE,
    ROOT,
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


@pytest.mark.tiny
def test_torchrun(flags, tmp_path):
    words = ["torchrun", "--nproc_per_node=2", f"--master_port={free_port()}", "train_ds.py"]
    launcher = launch(*words, *flags(max_steps=1), log=tmp_path / "log")
    assert launcher.wait(PATIENCE) == 0, (tmp_path / "log").read_text()
    assert "rank_loss_lr/1" in metrics(tmp_path / "run")[0]


@pytest.mark.tiny
def test_sruns_variables(flags, tmp_path):
    def srun(rank):
        unset = dict.fromkeys(["RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"])
        return unset | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "SLURM_STEP_NUM_TASKS": 2}

    settings = flags(max_steps=1, distributed_port=free_port())
    assert "2 rank(s) on 1 node(s)" in train(settings, ranks=2, environment=srun).succeed()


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


@pytest.mark.parametrize(("flag", "status"), [("--help", 0), ("--distil", 1)])
def test_flags_are_answered_before_torch_is_imported(flag, status):
    words = [sys.executable, "-X", "importtime", "-m", "mattekd", "train", flag]
    result = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == status
    assert "--distill" in result.stdout + result.stderr
    assert "torch" not in result.stderr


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
