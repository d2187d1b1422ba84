"""Waiting for all ranks to turn up, and naming those that do not."""

import ipaddress
import itertools
import os
import socket
import time
from datetime import timedelta

import psutil
import torch.distributed as dist

from mattekd.errors import MattekdError, first_line, listing
from mattekd.training.distributed.launch import Launch

_POLL_SECONDS = 0.1
# A process may train many times. Its store is kept, or a quick rank could reach rank 0's old one.
_stores: dict[tuple[str, int], dist.TCPStore] = {}
_meetings = itertools.count()


def meet(launch: Launch, timeout: float) -> dist.Store:
    """Return the job's key-value store, once every rank has reached it."""
    if dist.is_initialized():
        _require_same_ranks(launch)
    if launch.world_size == 1:
        return dist.HashStore()
    prefix = f"mattekd/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_meetings)}"
    if dist.is_initialized():
        return dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
    deadline = time.monotonic() + timeout
    where = f"{launch.address}:{launch.port}"
    # torchrun's agent serves the store itself, and keeps it when it restarts the ranks.
    serves = launch.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if not serves and not _answers(launch, deadline):
        raise MattekdError(
            f"Rank 0 did not answer at {where} within --distributed-timeout ({timeout:g} s)."
        )
    try:
        limit = timedelta(seconds=timeout)
        if (place := (launch.address, launch.port)) not in _stores:
            # Multi-tenant, so that the program's own init_process_group can share the port.
            _stores[place] = dist.TCPStore(
                *place, None, serves, limit, wait_for_workers=False, multi_tenant=True
            )
        store = dist.PrefixStore(prefix, _stores[place])
        store.set(f"joined/{launch.rank}", _own_address_towards(launch.address))
        missing = list(range(launch.world_size))
        while missing := [rank for rank in missing if not store.check([f"joined/{rank}"])]:
            if time.monotonic() > deadline:
                raise MattekdError(
                    f"Rank(s) {listing(missing)} of {launch.world_size} did not join {where} "
                    f"within --distributed-timeout ({timeout:g} s)."
                )
            time.sleep(_POLL_SECONDS)
    except (dist.DistError, OSError) as error:
        raise MattekdError(f"The ranks could not meet at {where}: {first_line(error)}") from error
    keys = [f"joined/{rank}" for rank in range(launch.world_size)]
    _choose_interface([address.decode() for address in store.multi_get(keys)])
    return store


def _require_same_ranks(launch: Launch) -> None:
    if (dist.get_rank(), dist.get_world_size()) != (launch.rank, launch.world_size):
        raise MattekdError(
            f"This is rank {dist.get_rank()} of {dist.get_world_size()} in the process group that "
            f"exists, but {launch.rank} of {launch.world_size} by the environment. "
            "Set RANK, WORLD_SIZE and LOCAL_RANK, as a launcher does."
        )


def _answers(launch: Launch, deadline: float) -> bool:
    # torch would retry for twice its timeout, and print a stack trace each time.
    while (left := deadline - time.monotonic()) > 0:
        try:
            socket.create_connection((launch.address, launch.port), min(left, 5)).close()
        except OSError:
            time.sleep(5 * _POLL_SECONDS)
        else:
            return True
    return False


def _own_address_towards(host: str) -> str:
    found = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    family, kind, _, _, target = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # A datagram socket only looks the route up; nothing is sent.
        return probe.getsockname()[0]


def _choose_interface(addresses: list[str]) -> None:
    """Point gloo at the network that the ranks met on. It would go by the host name alone."""
    peer = min(addresses, key=lambda address: ipaddress.ip_address(address).is_loopback)
    own = _own_address_towards(peer)
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
