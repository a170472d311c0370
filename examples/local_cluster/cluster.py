"""`recore serve --cluster` processes, on this machine."""

import json
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from .process import Process, program, reserve_address, wait_until


class LocalCluster(ExitStack):
    """All its servers get `flags`. `access` are those that a command needs to reach them."""

    def __init__(
        self,
        url: str,
        directory: Path,
        replicas: int = 2,
        flags: Sequence[object] = (),
        access: Sequence[str] = (),
    ) -> None:
        super().__init__()
        directory.mkdir(parents=True, exist_ok=True)
        self.url, self.directory, self.flags, self.access = url, directory, flags, access
        self.servers: list[Process] = []
        create = [program("recore"), "cluster", "create", url, f"--replicas={replicas}"]
        subprocess.run(create, check=True, stdout=subprocess.DEVNULL)

    def add(
        self,
        *flags: object,
        path: Path | None = None,
        address: str | None = None,
        under: Sequence[object] = (),
        environment: Mapping[str, str] = {},
        recore: str = "",
    ) -> Process:
        """Starts a server, which passes for one on a host of its own.

        `under` is a command that runs it, and `recore` is another build of the command.
        """
        name = f"server-{len(self.servers)}"
        path, address = path or self.directory / name, address or reserve_address(self)
        own = ["--cluster", self.url, "--listen", address, "--path", path, "--host", name]
        command = [*under, recore or program("recore"), "serve", *own, *self.flags, *flags]
        self.servers.append(server := Process(address, path, command, environment))
        self.callback(server.kill)
        return server

    def run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run([program("recore"), *arguments, *self.access], capture_output=True, text=True)

    def status(self) -> dict[str, Any]:
        """Empty if etcd does not answer."""
        return dict(json.loads(self.run("status", "--json", self.url).stdout or "{}"))

    def is_settled(self) -> bool:
        """Whether the servers that run are its members, and hold the partitions that they should."""
        if not ((status := self.status()).get("healthy") and status["cluster"]["settled"]):
            return False
        members = {it["address"] for it in status["shards"] if it["member"]["state"] == "member"}
        return members == {server.address for server in self.servers if server.is_running}

    def settle(self) -> None:
        wait_until(self.is_settled, self.describe)

    def describe(self) -> str:
        status = self.run("status", self.url)
        logs = (f"{server.log.name}:\n{server.log.read_text()[-3000:]}" for server in self.servers)
        return "\n".join([status.stdout, status.stderr, *logs])
