"""How ranks find each other, beside whatever group the training loop uses."""

import os
import pickle
import socket
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil
from torch import distributed

from leanloop.system.console import log
from leanloop.system.errors import UserError

T = TypeVar("T")
PATIENCE = timedelta(hours=2)  # the others wait while one rank indexes
INTERFACE = "GLOO_SOCKET_IFNAME"


@dataclass(frozen=True)
class Meeting:
    """A place in the job's store. Each use of it needs a name of its own."""

    store: Any
    rank: int
    size: int

    @classmethod
    def of_default_group(cls) -> Self | None:
        if not (distributed.is_available() and distributed.is_initialized()):
            return None
        store = distributed.distributed_c10d._get_default_store()
        return cls(store, distributed.get_rank(), distributed.get_world_size())

    def named(self, name: str) -> Self:
        return replace(self, store=distributed.PrefixStore(name, self.store))

    def gather(self, value: T, timeout: timedelta = PATIENCE) -> list[T]:
        keys = [str(rank) for rank in range(self.size)]
        self.store.set(keys[self.rank], pickle.dumps(value))
        self.store.wait(keys, timeout)
        return [pickle.loads(self.store.get(key)) for key in keys]

    def gloo_group(self) -> Any:
        keep_gloo_off_loopback(self)
        return distributed.ProcessGroupGloo(self.store, self.rank, self.size, PATIENCE)


def keep_gloo_off_loopback(meeting: Meeting) -> None:
    """gloo listens at the host name's address, which other machines cannot reach if it is loopback.

    Every rank must call this, even one whose interface is named already.
    """
    if len(set(meeting.named("networks").gather(_network()))) == 1:
        return
    usual = _local_address(socket.gethostname(), is_own=True)
    to_master = _local_address(os.environ.get("MASTER_ADDR", "localhost"))
    others = meeting.named("addresses").gather(to_master or usual)
    problem = ""
    if not (os.environ.get(INTERFACE) or usual):
        # On the master itself, MASTER_ADDR may be loopback too, so it takes the way to another rank.
        address = to_master or next(filter(None, map(_local_address, filter(None, others))), None)
        if interface := _interface_with(address):
            os.environ[INTERFACE] = interface
            log.info(f"gloo would listen on loopback, so this run uses {INTERFACE}={interface}.")
        else:
            problem = f"gloo would listen on loopback on {socket.gethostname()}"
    if problem := max(meeting.named("problems").gather(problem)):
        raise UserError(
            f"{problem}, where the other machines cannot reach it. Set {INTERFACE} there to the "
            "network interface that they can reach, such as eth0."
        )


def _network() -> str:
    """The same for ranks that share a loopback interface. Only Linux tells."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink(
            "/proc/self/ns/net"
        )
    return ""


def _local_address(host: str, is_own: bool = False) -> str | None:
    """From which this machine would reach `host`, unless that is loopback. Nothing is sent.

    With `is_own`, an address of `host` counts only if this machine could listen at it.
    """
    with suppress(OSError):
        for family, kind, _, _, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                if is_own:
                    probe.bind((target[0], 0, *target[2:]))
                else:
                    probe.connect(target)
                address: str = probe.getsockname()[0]
                return None if ip_address(address).is_loopback else address
    return None


def _interface_with(address: str | None) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    return None
