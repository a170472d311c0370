"""`recore serve` processes, and ways to look at what they hold."""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import recore

RECORE = str(Path(sys.executable).with_name("recore"))

# For a deadline that must pass, and for one that must not.
SHORT, LONG = 1, 60

# Enough to fall on every shard.
KEYS = np.arange(200)
ONES = np.ones((len(KEYS), 4), np.float32)


def command(*arguments):
    return subprocess.run([RECORE, *map(str, arguments)], capture_output=True, text=True, timeout=LONG)


class Server:
    """A process that can be started again at the same address."""

    def __init__(self, path, options, environment=(), under=()):
        self.path, self.options, self.environment, self.under = path, options, dict(environment), under
        # A socket that is bound but does not listen keeps others from drawing the port meanwhile.
        self.port = socket.socket()
        self.port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.port.bind(("127.0.0.1", 0))
        self.address = "{}:{}".format(*self.port.getsockname())
        self.start()

    def start(self):
        options = ["--listen", self.address, *(["--path", self.path] if self.path else []), *self.options]
        self.process = subprocess.Popen(
            [*self.under, RECORE, "serve", *map(str, options)],
            env={**os.environ, **self.environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        assert self.process.stdout.readline() == f"Listening at {self.address}\n", self.kill()

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        errors = self.process.communicate(timeout=LONG)[1]
        assert self.process.returncode == 0, errors
        return errors

    def kill(self):
        self.process.kill()
        return "" if self.process.stderr.closed else self.process.communicate()[1]

    def restart(self, how=signal.SIGTERM):
        self.stop(how)
        self.start()

    def crash(self):
        self.kill()
        self.start()

    def freeze(self):
        freeze(self.process)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)


def freeze(process):
    """`waitid` could wait for ever: a thread that is exiting waits for its io_uring workers, which stop."""
    process.send_signal(signal.SIGSTOP)
    wait_until(lambda: "State:\tT" in Path(f"/proc/{process.pid}/status").read_text())


class Cluster(list):
    """Servers, in the order of their shards."""

    def __init__(self, servers, stack):
        super().__init__(servers)
        self.stack = stack

    @property
    def addresses(self):
        return [server.address for server in self]

    @property
    def paths(self):
        return [server.path for server in self]

    def connect(self, servers=None, timeout=LONG, **options):
        store = recore.connect(self.addresses if servers is None else servers, timeout=timeout, **options)
        self.stack.callback(store.close, save=False)
        return store

    def stop(self):
        for server in self:
            server.stop()

    def start(self):
        for server in self:
            server.start()


def counter(store, name="t", **settings):
    """A table whose values count the times that `count` has named their key."""
    return store.create_table(name, ONES.shape[1], recore.SGD(1), exist_ok=True, **settings)


def hasty_counter(cluster, servers=None, **options):
    """One with a short deadline. A patient client makes it, since that may wait for the disk."""
    counter(cluster.connect())
    return cluster.connect(servers, SHORT, **options).table("t")


def count(table):
    table.update(KEYS, -ONES)


def counted(table):
    """How many times `count` was applied. It must be the same on every shard."""
    assert np.unique(table.read(KEYS)).tolist() == [table.steps]
    return table.steps


def contents(store):
    """All that a store holds, bit for bit."""

    def of(table):
        keys = np.sort(np.concatenate([np.empty(0, np.int64), *(keys for keys, _ in table.scan())]))
        of_tiers = "bytes", "cold_bytes", "rows_in_memory"
        stats = {name: n for name, n in table.stats().items() if name not in of_tiers}
        return stats, table.lr, [part.tobytes() for part in (keys, *table.read(keys, state=True))]

    return {name: of(store.table(name)) for name in store.tables()}


def keys_on(shard, shards, count):
    """The first keys that fall on a shard, as docs/internals/format.md gives it."""
    x = np.arange(count * shards * 2 + 100, dtype=np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
    partitions = ((x ^ x >> np.uint64(31)) >> np.uint64(54)).astype(int)
    return np.flatnonzero(partitions * shards // 1024 == shard)[:count]


def together(*calls):
    """Gives each call's result, from a thread of its own."""
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


def wait_until(is_so):
    deadline = time.monotonic() + LONG
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.002)
