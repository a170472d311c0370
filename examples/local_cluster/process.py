"""A server's process, which can be started again at the same address."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

PATIENCE = 60.0


def program(name: str) -> str:
    return str(Path(sys.executable).with_name(name))


def reserve_address(cleanup: ExitStack, host: str = "127.0.0.1") -> str:
    """A socket that is bound but does not listen keeps others from drawing the port."""
    port = cleanup.enter_context(socket.socket())
    port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    port.bind((host, 0))
    return "{}:{}".format(*port.getsockname())


def wait_until(is_so: Callable[[], object], describe: Callable[[], object] = str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not is_so():
        if time.monotonic() > deadline:
            raise TimeoutError(describe())
        time.sleep(0.05)


class Process:
    """Its data is in `path`, and its output beside that."""

    def __init__(
        self, address: str, path: Path, command: Sequence[object], environment: Mapping[str, str] = {}
    ) -> None:
        self.address, self.path, self.log = address, path, path.with_suffix(".log")
        self.command, self.environment = list(map(str, command)), environment
        self.start()

    def start(self) -> None:
        with self.log.open("a") as log:
            environment = {**os.environ, **self.environment}
            self.process = subprocess.Popen(self.command, env=environment, stdout=log, stderr=log)

    @property
    def is_running(self) -> bool:
        return self.process.poll() is None

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait(PATIENCE)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def freeze(self) -> None:
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.process.send_signal(signal.SIGCONT)
