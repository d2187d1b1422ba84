"""What the launcher, if there is one, says about this process."""

import importlib
import os
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from mattekd.config.sections.run import RunSettings
from mattekd.errors import MattekdError

# The variables for the rank, the number of ranks, and the rank within the node.
_OPEN_MPI = "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"
_MVAPICH = "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"
_PMI = "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"
# Not SLURM_NTASKS, which a batch script also has when it starts a single plain python.
_SLURM = "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"
# Slurm is last, since the others may have been started by it.
_LAUNCHERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK"), _OPEN_MPI, _MVAPICH, _PMI, _SLURM
_RANKS_ON_THIS_NODE = {
    _OPEN_MPI: "OMPI_COMM_WORLD_LOCAL_SIZE",
    _MVAPICH: "MV2_COMM_WORLD_LOCAL_SIZE",
    _PMI: "MPI_LOCALNRANKS",
}
_PROGRAMS = {
    "deepspeed",
    "ds",
    "deepspeed.launcher.launch",
    "deepspeed.launcher.runner",
    "torchrun",
    "torch.distributed.run",
    "pdsh",
}


@dataclass(frozen=True)
class Launch:
    rank: int
    world_size: int
    local_rank: int
    node: str
    address: str
    port: int
    launched: bool
    """False under plain `python`."""


def read_launch(settings: RunSettings, environment: Mapping[str, str] = os.environ) -> Launch:
    begun = [names for names in _LAUNCHERS if names[1] in environment]
    names = max(begun, key=lambda names: all(name in environment for name in names), default=None)
    try:
        rank, world_size, local_rank = (int(environment[n]) for n in names) if names else (0, 1, 0)
        port = int(environment.get("MASTER_PORT", settings.distributed_port))
    except (KeyError, ValueError) as error:
        wanted = ", ".join((*(names or ()), "MASTER_PORT"))
        raise MattekdError(
            f"The launcher's variables ({wanted}) are incomplete: {error}."
        ) from error
    address = environment.get("MASTER_ADDR", settings.distributed_addr)
    if address == "localhost" and "MASTER_ADDR" not in environment:
        if names in _RANKS_ON_THIS_NODE:
            if int(environment.get(_RANKS_ON_THIS_NODE[names], world_size)) < world_size:
                address = _first_host_by_mpi()
        elif int(environment.get("SLURM_STEP_NUM_NODES", 1)) > 1:
            address = _first_host(environment["SLURM_STEP_NODELIST"])
    node = [environment.get(name, "") for name in ("CROSS_RANK", "GROUP_RANK", "SLURM_NODEID")]
    return Launch(
        rank,
        world_size,
        local_rank,
        node=" ".join([socket.gethostname(), *node]),
        address=address,
        port=port,
        launched=names is not None,
    )


def find_launchers() -> list[psutil.Process]:
    """Return the ancestors that this rank must not outlive.

    Other ancestors do not count: the shell behind `nohup python train_ds.py` is meant to end.
    """
    found: list[psutil.Process] = []
    for ancestor in psutil.Process().parents():
        with suppress(psutil.Error):
            words = {Path(word).name for word in ancestor.cmdline()[:4]}
            if words & _PROGRAMS:
                found.append(ancestor)
            elif ancestor.name().startswith("sshd") and found and "@notty" in " ".join(words):
                return [*found, ancestor]  # The connection from the first node's launcher.
    return found


def _first_host_by_mpi() -> str:
    """No variable of mpirun's names the host of rank 0. DeepSpeed also asks mpi4py for it."""
    try:
        world = importlib.import_module("mpi4py.MPI").COMM_WORLD
    except ImportError as error:
        raise MattekdError(
            "mpirun does not say on which node rank 0 runs. Name that node in --distributed-addr "
            "or MASTER_ADDR, or run: pip install mpi4py"
        ) from error
    return world.bcast(socket.gethostname())


def _first_host(node_list: str) -> str:
    """Return gpu07 for Slurm's `gpu[07-09,12],big1`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).partition(",")[0]
