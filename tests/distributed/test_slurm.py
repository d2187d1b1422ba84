"""scripts/train.slurm under a real Slurm, whose daemons the test starts on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.jobs import latest
from tests.support.processes import ROOT, free_port, launch, metrics, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        os.getuid() != 0 or not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))),
        reason="needs root, Slurm and MUNGE",
    ),
]
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={home}/munge,cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1 GraceTime={grace}
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


@pytest.fixture
def slurm(request, tmp_path):
    """Yield a function that runs one of Slurm's commands, and returns what it printed."""
    with tempfile.TemporaryDirectory() as name:  # A socket's path must be short.
        home, host = Path(name), socket.gethostname().partition(".")[0]
        home.chmod(0o755)
        values = {"home": home, "host": host, "ports": [free_port(), free_port()]}
        (home / "conf").write_text(CONFIG.format(**values, grace=getattr(request, "param", 0)))
        (home / "key").write_bytes(os.urandom(64))
        (home / "key").chmod(0o400)
        options = {"env": os.environ | {"SLURM_CONF": str(home / "conf")}}

        def run(*words):
            return subprocess.check_output(list(map(str, words)), cwd=ROOT, text=True, **options)

        files = [f"--{each}-file={home}/{each}" for each in ("key", "pid", "seed")]
        log = tmp_path / "daemons"
        daemons = [launch("munged", "-F", f"--socket={home}/munge", *files, log=log)]
        wait_until((home / "munge").exists, 20)
        daemons += [launch(each, "-D", log=log, **options) for each in ("slurmctld", "slurmd")]
        wait_until(lambda: "idle\n" in run("sinfo", "--noheader", "--format=%t"), 60)
        try:
            yield run
        finally:
            run("scancel", "--me", "--signal=KILL")
            wait_until(lambda: not run("squeue", "--noheader"), 60)
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait(30)


def submit(slurm, flags, tmp_path):
    """Start two ranks, and return the job's number once they train."""
    script = (ROOT / "scripts/train.slurm").read_text()
    (tmp_path / "job").write_text(script.replace("#SBATCH --gpus-per-node=4\n", ""))
    shape = ["--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=2"]
    words = ["sbatch", "--parsable", *shape, f"--output={tmp_path}/output", tmp_path / "job"]
    given = {"model_variant": "tiny", "plugin": tiny.__file__, "checkpoint_save_interval": 10**6}
    job = slurm(*words, *flags(**given, epoch_end=9999)).strip()
    wait_until(lambda: metrics(tmp_path / "run"))
    return job


def assert_it_saves_and_resumes(tmp_path, signal):
    output = tmp_path / "output"
    wait_until(lambda: output.read_text().count("Versions:") == 2)
    assert f"received {signal}" in output.read_text()
    assert "Resuming from" in output.read_text()
    saved = latest(tmp_path / "run").state["progress"]["step"]
    wait_until(lambda: len(metrics(tmp_path / "run")) > saved + 1)
    steps = [row["step"] for row in metrics(tmp_path / "run")]
    assert steps == list(range(len(steps)))


def test_a_job_near_its_time_limit_saves_and_requeues_itself(slurm, flags, tmp_path):
    job = submit(slurm, flags, tmp_path)
    assert "CPUs=4 " in slurm("scontrol", "show", "step", f"{job}.0")
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=3")
    assert_it_saves_and_resumes(tmp_path, "SIGUSR1")


@pytest.mark.parametrize("slurm", [0, 20], indirect=True, ids=["at once", "with grace"])
def test_a_pre_empted_job_saves_and_comes_back(slurm, flags, tmp_path):
    submit(slurm, flags, tmp_path)
    slurm("sbatch", "--partition=urgent", "--ntasks=4", f"--output={tmp_path}/other", "--wrap=true")
    assert_it_saves_and_resumes(tmp_path, "SIGTERM")
