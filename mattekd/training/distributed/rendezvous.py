"""Waiting for all ranks to turn up, and naming those that do not."""

import ipaddress
import os
import socket
import time
from datetime import timedelta

import psutil
import torch.distributed as dist

from mattekd.errors import MattekdError, first_line, listing
from mattekd.training.distributed.launch import Launch

_POLL_SECONDS = 0.1


def meet(launch: Launch, timeout: float) -> dist.Store:
    """Return the job's key-value store, once every rank has reached it."""
    if launch.world_size == 1:
        return dist.HashStore()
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
        tcp = dist.TCPStore(
            launch.address, launch.port, None, serves, limit, wait_for_workers=False
        )
        store = dist.PrefixStore(f"mattekd/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", tcp)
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
