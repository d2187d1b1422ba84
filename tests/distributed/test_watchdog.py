"""The watchdog, on real ranks that only exchange messages."""

import os
import re
import signal
import time

import pytest
import torch.distributed as dist

from mattekd.config.settings import Settings
from mattekd.training.distributed import watchdog
from mattekd.training.distributed.cluster import Cluster
from mattekd.training.distributed.failures import explain
from mattekd.training.distributed.launch import read_launch
from mattekd.training.distributed.watchdog import Watchdog
from tests.support.processes import PATIENCE, Ranks, wait_until


def _join(timeout):
    """The short timeout starts only once the ranks have met, however long that takes."""
    cluster = Cluster(read_launch(Settings()), PATIENCE)
    store = dist.PrefixStore("short", cluster.watchdog._store)
    cluster.watchdog.close()
    cluster.any(False)
    cluster.watchdog = Watchdog(store, cluster.rank, 2, timeout)
    wait_until(lambda: store.check(["status/0", "status/1"]))
    return cluster


def _stall(rank, how):
    cluster = _join(timeout=2)
    if cluster.rank == rank:
        # Its own watchdog would end it in the same moment, and break the other rank's collective.
        watchdog.abort = lambda *_: time.sleep(PATIENCE)
        os.kill(os.getpid(), signal.SIGSTOP) if how == "stopped" else time.sleep(PATIENCE)
    cluster.watchdog.note("waiting")
    cluster.any(False)


@pytest.mark.parametrize(
    ("rank", "how", "message"),
    [
        (1, "stopped", r"Rank 1 on \S+ died or was stopped"),
        (0, "stopped", "Rank 0 does not answer"),
        (1, "busy", r"rank 1 on \S+, which is starting"),
    ],
)
def test_a_rank_that_stalls_is_named(rank, how, message):
    failure = Ranks(_stall, rank, how, ranks=2).fail(1 - rank)
    assert re.search(rf"No progress within --distributed-timeout \(2 s\)\..*{message}", failure)


def _leave_the_other_rank_waiting(how):
    cluster = _join(timeout=6)
    cluster.watchdog.look_after_peers()
    if cluster.rank == 0:
        time.sleep(PATIENCE)  # As in a collective of NCCL. gloo would raise.
    if how == "fails":
        cluster.watchdog.report_failure("Out of memory.")
    os._exit(1)


def test_a_rank_that_fails_ends_those_that_wait_for_it():
    failure = Ranks(_leave_the_other_rank_waiting, "fails", ranks=2).fail()
    assert re.search(r"Lost contact.*Rank 1 on \S+ failed: Out of memory\.", failure)


def test_a_rank_that_dies_is_named_to_those_that_wait_for_it():
    ranks = Ranks(_leave_the_other_rank_waiting, "dies", ranks=2)
    named = r"Rank 1 on \S+ has been silent for seconds, while starting"
    wait_until(lambda: re.search(named, ranks.output()))


@pytest.mark.parametrize("hides_gpus", [False, True])
def test_the_cause_of_an_error_in_nccl_is_kept(cluster, monkeypatch, hides_gpus):
    monkeypatch.setattr(cluster.watchdog, "explain_lost_contact", lambda: "Lost contact.")
    monkeypatch.setattr(os, "environ", {"SLURM_GPUS_PER_TASK": "1"} if hides_gpus else {})
    error = dist.DistBackendError(
        "NCCL error in: ProcessGroupNCCL.cpp:3356, unhandled system error\nncclSystemError: "
        "System call failed.\nLast error:\nsocketStartConnect: Connect to node2 failed\n"
    )
    message = explain(error, cluster.watchdog)
    assert "(socketStartConnect: Connect to node2 failed" in message
    assert ("--gpu-bind=none" in message) == hides_gpus
