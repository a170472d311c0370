"""Valkey, or else Redis, driven by its own benchmark."""

import csv
import random
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

NAME = "valkey" if shutil.which("valkey-server") else "redis"


class Peer:
    def __init__(self, pid: int, port: int, rows: int, row_bytes: int) -> None:
        self.pid, self.port = pid, port
        self._where, self._rows, self._row_bytes = ["-h", "127.0.0.1", "-p", str(port)], rows, row_bytes

    def ask(self, *words: str) -> str:
        return subprocess.run(
            [f"{NAME}-cli", *self._where, *words], capture_output=True, text=True
        ).stdout.strip()

    def fill(self) -> None:
        """Under the keys that the benchmark draws."""
        command = b"*3\r\n$3\r\nSET\r\n$16\r\nkey:%%012d\r\n$%d\r\n%s\r\n" % (
            self._row_bytes,
            b"x" * self._row_bytes,
        )
        pipe = [f"{NAME}-cli", *self._where, "--pipe"]
        with subprocess.Popen(pipe, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as loader:
            assert loader.stdin
            loader.stdin.writelines(command % row for row in range(self._rows))
        assert self.ask("dbsize") == str(self._rows)

    def _benchmark(self, *arguments: object) -> tuple[float, float]:
        """Its commands a second, and their 99th percentile in seconds."""
        command = [f"{NAME}-benchmark", *self._where, "--csv", "-c", 1, "-r", self._rows, *arguments]
        (result,) = csv.DictReader(subprocess.check_output(list(map(str, command)), text=True).splitlines())
        return float(result["rps"]), float(result["p99_latency_ms"]) / 1e3

    def read(self, keys: int, calls: int) -> tuple[float, float]:
        """Calls a second, and their 99th percentile."""
        return self._benchmark("-n", calls, "MGET", *["key:__rand_int__"] * keys)

    def write(self, keys: int, calls: int) -> tuple[float, float]:
        """Likewise, where a call is a pipeline of SETs."""
        rate, p99 = self._benchmark("-n", calls * keys, "-P", keys, "-d", self._row_bytes, "-t", "set")
        return rate / keys, p99

    def write_and_wait(self, keys: int, seconds: float) -> float:
        """Calls a second, where a call is an MSET and a WAIT for one replica. They are encoded beforehand."""
        pair = b"$16\r\nkey:%%012d\r\n$%d\r\n%s\r\n" % (self._row_bytes, b"x" * self._row_bytes)
        begin, end = b"*%d\r\n$4\r\nMSET\r\n" % (1 + 2 * keys), b"*3\r\n$4\r\nWAIT\r\n$1\r\n1\r\n$1\r\n0\r\n"
        draws = (
            [pair % random.randrange(self._rows) for _ in range(keys)] for _ in range(int(500 * seconds) + 1)
        )
        calls = [b"".join([begin, *pairs, end]) for pairs in draws]
        with socket.create_connection(("127.0.0.1", self.port)) as server:
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            start = time.perf_counter()
            for call in calls:
                server.sendall(call)
                assert server.recv(9, socket.MSG_WAITALL) == b"+OK\r\n:1\r\n"
            return len(calls) / (time.perf_counter() - start)


def logging(sync: str) -> tuple[str, ...]:
    """The options for a log that grows as large as ours before it is rewritten."""
    return "--appendonly", "yes", "--appendfsync", sync, "--auto-aof-rewrite-min-size", "4gb"


@contextmanager
def serving(rows: int, row_bytes: int, *options: str) -> Iterator[Peer]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [f"{NAME}-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", *options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            peer = Peer(server.pid, port, rows, row_bytes)
            while peer.ask("ping") != "PONG":
                assert server.poll() is None, f"{NAME}-server did not start"
                time.sleep(0.05)
            peer.fill()
            yield peer
        finally:
            server.kill()


@contextmanager
def replicated(rows: int, row_bytes: int, folder: Path, *options: str) -> Iterator[Peer]:
    """A primary with one replica."""

    def start(name: str, rows: int) -> AbstractContextManager[Peer]:
        (folder / name).mkdir(parents=True)
        own = "--dir", str(folder / name), "--repl-diskless-sync-delay", "0"
        return serving(rows, row_bytes, *own, *options)

    with start("primary", rows) as primary, start("replica", 0) as replica:
        replica.ask("replicaof", "127.0.0.1", str(primary.port))
        while "master_link_status:up" not in replica.ask("info", "replication"):
            time.sleep(0.05)
        yield primary


def version() -> str:
    words = subprocess.check_output([f"{NAME}-server", "--version"], text=True).split()
    return f"{NAME.title()} {next(word[2:] for word in words if word.startswith('v='))}"
