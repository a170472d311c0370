"""Where a rank's shard listens, and how many threads it gets."""

from __future__ import annotations

import math
import os
import socket
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

import recore


class Host(NamedTuple):
    """The host that a rank runs on."""

    kernel: str
    #: Containers on one kernel each have their own loopback.
    network: int
    cores: set[int]
    #: Its address on the way to MASTER_ADDR, unless that is loopback or unknown.
    address: str | None
    #: The cores' worth of time that its container or job may use, which the ranks there share.
    quota: float = math.inf

    @classmethod
    def local(cls) -> Host:
        kernel, network = socket.gethostname(), 0
        quota = math.inf
        with suppress(OSError):
            quota = cpu_quota(Path("/proc/self/cgroup").read_text(), Path("/sys/fs/cgroup"))
        with suppress(OSError):
            kernel += Path("/proc/sys/kernel/random/boot_id").read_text()
            network = os.stat("/proc/self/ns/net").st_ino
        return cls(
            kernel, network, os.sched_getaffinity(0), _local_address_to(os.environ.get("MASTER_ADDR")), quota
        )

    def threads(self, hosts: list[Host]) -> int:
        neighbours = [other for other in hosts if other.kernel == self.kernel]
        sharers = sum(bool(other.cores & self.cores) for other in neighbours)
        return max(1, int(min(len(self.cores) / sharers, self.quota / len(neighbours))))

    def reachable_at(self, hosts: list[Host]) -> str:
        """Empty if loopback will do."""
        if all((other.kernel, other.network) == (self.kernel, self.network) for other in hosts):
            return ""
        # The master's own name often stands for loopback there, so use its route to another host.
        for address in filter(None, [self.address, *(_local_address_to(other.address) for other in hosts)]):
            return address
        raise recore.InvalidArgumentError(
            "the ranks are on several hosts, and MASTER_ADDR does not show this one's address; give host="
        )


def cpu_quota(memberships: str, root: Path) -> float:
    """The tightest limit, in cores, of the cgroups in /proc/self/cgroup and of those above them."""
    quota = math.inf
    for line in memberships.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, files = root, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = root / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            with suppress(OSError, ValueError):  # No limit is "max" in version 2, and -1 in version 1.
                time, period = map(int, " ".join((mount / level / it).read_text() for it in files).split())
                quota = min(quota, time / period if time > 0 else math.inf)
    return quota


def _local_address_to(other: str | None) -> str | None:
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(other, 1, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)  # This sends nothing: it only picks the route.
                own = ip_address(probe.getsockname()[0])
                if not (own.is_loopback or own.is_link_local):
                    return str(own)
    return None
