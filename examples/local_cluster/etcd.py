"""etcd's members, on this machine."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from .process import Process, program, reserve_address, wait_until


class Etcd(ExitStack):
    """`flags` are etcd's own. If they give it a certificate, its clients must use TLS."""

    def __init__(
        self, directory: Path, members: int = 1, flags: Sequence[str] = (), host: str = "127.0.0.1"
    ) -> None:
        super().__init__()
        directory.mkdir(parents=True, exist_ok=True)
        peers = {f"etcd-{number}": f"http://{reserve_address(self)}" for number in range(members)}
        scheme = "https" if any(flag.startswith("--cert-file") for flag in flags) else "http"
        self.members: list[Process] = []
        with ExitStack() as started:
            for name, peer in peers.items():
                address = reserve_address(self, host)
                settings = {
                    "name": name,
                    "data-dir": directory / name,
                    "listen-client-urls": f"{scheme}://{address}",
                    "advertise-client-urls": f"{scheme}://{address}",
                    "listen-peer-urls": peer,
                    "initial-advertise-peer-urls": peer,
                    "initial-cluster": ",".join(map("=".join, peers.items())),
                }
                command = [program("etcd"), *(f"--{flag}={it}" for flag, it in settings.items()), *flags]
                self.members.append(Process(address, directory / name, command))
                started.callback(self.members[-1].kill)
            logs = [member.log for member in self.members]
            wait_until(lambda: all("ready to serve" in log.read_text() for log in logs), logs[0].read_text)
            self.push(started.pop_all())
        self.address = ",".join(member.address for member in self.members)
