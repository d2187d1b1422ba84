"""The checks of the devices, and of the connections between the ranks."""

import os
import socket
import time
from collections import Counter
from collections.abc import Iterator
from statistics import median

import torch
import torch.distributed as dist

from mattekd.errors import MattekdError
from mattekd.training.distributed.cluster import Cluster
from mattekd.training.reporting.announcement import versions

_VARIABLES = ("NCCL_", "TORCH_NCCL_", "GLOO_", "CUDA_VISIBLE_DEVICES", "DS_ACCELERATOR")
_GRADIENT_VALUES = 2**22
"""About as many as a student has parameters."""


def check_devices(cluster: Cluster) -> Iterator[str]:
    own = {**versions(), "CUDA": torch.version.cuda or "none"}
    software = cluster.gather(", ".join(f"{name} {number}" for name, number in own.items()))
    yield software[0]
    described = cluster.gather(f"{socket.gethostname()}: {_describe(cluster)}")
    yield from (f"{count} rank(s) on {what}" for what, count in Counter(described).items())
    yield from (f"{k}={v}" for k, v in sorted(os.environ.items()) if k.startswith(_VARIABLES))
    for rank, each in enumerate(software):
        if each != software[0]:
            raise MattekdError(f"Rank {rank} has other versions than rank 0: {each}.")


def _describe(cluster: Cluster) -> str:
    if not cluster.on_gpu:
        return f"the CPU, with {torch.get_num_threads()} thread(s)"
    card = torch.cuda.get_device_properties(cluster.device)
    return f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"


def check_collectives(cluster: Cluster) -> Iterator[str]:
    yield f"{dist.get_backend()}, {cluster.world_size} rank(s) on {len(cluster.nodes)} node(s)"
    for what, size, rounds in (("BatchNorm's sums", 256, 21), ("gradients", _GRADIENT_VALUES, 5)):
        with cluster.together(f"exchanging {what}"):
            seconds = _time_sums(cluster, size, rounds)
        slowest = max(cluster.gather(seconds))
        yield f"{4 * size / 1024:g} KiB, the size of {what}, are summed in {1000 * slowest:.2f} ms"


def _time_sums(cluster: Cluster, size: int, rounds: int) -> float:
    expected = cluster.world_size * (cluster.world_size + 1) / 2
    times, right = [], True
    for _ in range(rounds):
        values = torch.full((size,), cluster.rank + 1.0, device=cluster.device)
        cluster.any(False)
        start = time.perf_counter()
        dist.all_reduce(values)
        values[0].item()  # Waits for the device.
        times.append(time.perf_counter() - start)
        right &= bool((values == expected).all())
    if not right:  # Only now, since the other ranks would wait in the next round.
        raise MattekdError("An all-reduce returned a wrong sum.")
    return median(times)
