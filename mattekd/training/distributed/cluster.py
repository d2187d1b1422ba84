"""The job's ranks, and the small messages that keep them in step."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from mattekd.cores import usable_cores
from mattekd.errors import MattekdError, first_line
from mattekd.training.distributed.launch import Launch
from mattekd.training.distributed.rendezvous import meet
from mattekd.training.distributed.watchdog import Watchdog

log = logging.getLogger(__name__)

T = TypeVar("T")


class Cluster:
    """Joins the job. Methods that talk to other ranks must be called by all of them."""

    def __init__(self, launch: Launch, timeout: float, in_process: bool = False) -> None:
        """A process group that the calling program has made is used, and left as it is."""
        self.rank, self.world_size = launch.rank, launch.world_size
        self.leads_node = launch.local_rank == 0
        self.device = _claim_device(launch)
        self._earlier_groups = set(_groups())
        store = meet(launch, timeout)
        limit = timedelta(seconds=timeout + 30)  # The watchdog goes first: it can name the cause.
        backend = "nccl" if self.on_gpu else "gloo"
        if self.on_gpu:  # BatchNorm's group and DeepSpeed's run at once, and could deadlock.
            os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
        if not self._earlier_groups:
            dist.init_process_group(backend, None, limit, self.world_size, self.rank, store)
        self.watchdog = Watchdog(store, self.rank, self.world_size, timeout, in_process)
        if self.on_gpu:
            self.watchdog.look_after_peers()
        # On the CPU, so that a message never waits for the GPU's queue.
        self._control = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=limit))
        self._undo = ExitStack()
        self._undo.enter_context(_default_timeout(limit))
        nodes = self.gather(launch.node)
        self.nodes = [
            [r for r, node in enumerate(nodes) if node == n] for n in dict.fromkeys(nodes)
        ]
        self.cores = usable_cores()
        # Ranks that a launcher has bound to cores of their own have nothing to share.
        place = launch.node, os.sched_getaffinity(0) if sys.platform == "linux" else None
        sharing = self.gather(place).count(place)
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(min(torch.get_num_threads(), self.cores) // sharing, 1))

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self._control)
        return values

    def broadcast(self, value: T, source: int = 0) -> T:
        box = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(box, source, self._control)
        return box[0]

    def any(self, value: bool) -> bool:
        flag = torch.tensor(int(value))
        if self.world_size > 1:
            dist.all_reduce(flag, group=self._control)
        return bool(flag)

    @contextmanager
    def together(self, activity: str) -> Iterator[None]:
        """Wait for all ranks at the block's end, and raise any rank's error on all of them."""
        self.watchdog.note(activity)
        message = None
        try:
            yield
        except MattekdError as error:
            message = str(error)
        except OSError as error:
            message = f"{error.filename or 'A file'}: {first_line(error)}, while {activity}."
        self.watchdog.note(f"waiting for the others to finish {activity}")
        messages = self.gather(message)
        for rank, failure in enumerate(messages):
            if failure is not None:
                raise MattekdError(failure if all(messages) else f"On rank {rank}: {failure}")

    def first_found(self, activity: str, look: Callable[[], T | None]) -> T | None:
        """Have one rank of each node look on its disk, and return the first node's find to all."""
        with self.together(activity):
            own = look() if self.leads_node else None
        finders = self.gather(own is not None)
        return self.broadcast(own, finders.index(True)) if any(finders) else None

    def batchnorm_group(self, scope: str) -> dist.ProcessGroup | None:
        """Return the ranks that share statistics with this one, or None if it is alone."""
        if scope == "off" or self.world_size == 1:
            return None
        # A group of its own, since DeepSpeed's reductions overlap with the backward pass.
        teams = self.nodes if scope == "node" else [list(range(self.world_size))]
        group = cast(dist.ProcessGroup, dist.new_subgroups_by_enumeration(teams)[0])
        return group if group.size() > 1 else None

    def close(self) -> None:
        self.any(False)  # Rank 0 serves the store, so it must not leave first.
        self.leave()

    def leave(self) -> None:
        """Drop the groups made since joining, without waiting for the other ranks."""
        self.watchdog.close()
        self._undo.close()
        for group in reversed(_groups()):  # The default group, which takes all with it, is last.
            if group not in self._earlier_groups:
                dist.destroy_process_group(group)


def _groups() -> list[dist.ProcessGroup]:
    """Return this process's groups, oldest first. torch has no public list of them."""
    return list(dist.distributed_c10d._world.pg_map)


@contextmanager
def _default_timeout(limit: timedelta) -> Iterator[None]:
    """A new group does not inherit its parent's timeout, and DeepSpeed gives its own none."""
    defaults = vars(dist.distributed_c10d)
    before = {name: defaults[name] for name in ("default_pg_timeout", "default_pg_nccl_timeout")}
    defaults.update(dict.fromkeys(before, limit))
    try:
        yield
    finally:
        defaults.update(before)


def visible_gpus() -> int:
    # Not `is_available`, which an old driver makes false: the job would train on the CPU.
    return 0 if os.environ.get("DS_ACCELERATOR") == "cpu" else torch.cuda.device_count()


def _claim_device(launch: Launch) -> torch.device:
    gpus = visible_gpus()
    # With --gpus-per-task, Slurm shows each rank its own GPU only.
    index = 0 if gpus == 1 and "SLURM_LOCALID" in os.environ else launch.local_rank
    os.environ["LOCAL_RANK"] = str(index)  # DeepSpeed reads its device from here.
    if gpus == 0:
        return torch.device("cpu")
    if index >= gpus:
        raise MattekdError(f"Local rank {index} has no GPU: this node shows {gpus}.")
    if gpus > 1 and not launch.launched:
        log.warning("Plain python uses 1 of %d GPUs. `deepspeed train_ds.py …` uses all.", gpus)
    device = torch.device("cuda", index)
    try:
        torch.cuda.set_device(index)
        torch.ones(1, device=device).item()  # Fails if torch has no kernels for this card.
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        raise MattekdError(
            f"torch {torch.__version__}, built for CUDA {torch.version.cuda}, cannot use GPU "
            f"{index}: {first_line(error).rstrip('.')}. Install a torch that fits the driver and "
            "the card, or set DS_ACCELERATOR=cpu to train on the CPU."
        ) from error
    return device
