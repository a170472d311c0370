"""SEED FAULTS [KIND...]: records a cluster's history under random faults, and checks that it is linearizable.

It runs under `unshare -Urn`, as the host of etcd and the clients, and the router between the servers' hosts.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import recore
from hosts import ip
from local_cluster.cluster import LocalCluster
from local_cluster.etcd import Etcd
from local_cluster.process import wait_until

CHECKER = Path(__file__).parents[3] / "target/debug/examples/check_history"
HOSTS, KEYS, ETCD = 4, 24, "10.1.0.1"
IDLE = np.arange(30_000)


def make_host(stack, number):
    """At 10.0.`number`.2, where this host is 10.0.`number`.1."""
    host = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec sleep 1d"], stdout=subprocess.PIPE)
    stack.enter_context(host).stdout.readline()
    stack.callback(host.kill)
    ip(f"link add name to{number} type veth peer name eth0 netns {host.pid}")
    for device, end, side in ((f"to{number}", 1, None), ("eth0", 2, host)):
        ip(f"address add 10.0.{number}.{end}/24 dev {device}", side)
        ip(f"link set dev {device} up", side)
    ip("link set dev lo up", host)
    ip(f"route add default via 10.0.{number}.1", host)
    return host


@contextmanager
def cut(host, *destinations):
    """In that direction only."""
    for it in destinations:
        ip(f"route add blackhole {it}/32", host)
    yield
    for it in destinations:
        ip(f"route del blackhole {it}/32", host)


@contextmanager
def between(begin, end):
    begin()
    yield
    end()


class Faults:
    """Each takes a server's number, and lasts for a `with` block."""

    def __init__(self, cluster, etcd, hosts, rng):
        self.cluster, self.etcd, self.hosts, self.rng = cluster, etcd, hosts, rng
        self.servers = cluster.servers

    def peers_of(self, at):
        return [f"10.0.{other}.2" for other in range(HOSTS) if other != at]

    def kill(self, at):
        return between(self.servers[at].kill, self.servers[at].start)

    def stop(self, at):
        return between(self.servers[at].stop, self.servers[at].start)

    def freeze(self, at):
        return between(self.servers[at].freeze, self.servers[at].thaw)

    def isolate(self, at):
        """Only clients still reach it."""
        return cut(self.hosts[at], ETCD, *self.peers_of(at))

    def cut_from(self, at):
        """What it sends to some of the others is lost."""
        everyone = [ETCD, f"10.0.{at}.1", *self.peers_of(at)]
        return cut(self.hosts[at], *self.rng.sample(everyone, self.rng.randint(1, len(everyone))))

    def cut_to(self, at):
        return cut(None, f"10.0.{at}.2")

    def freeze_etcd(self, at):
        return between(self.etcd.members[0].freeze, self.etcd.members[0].thaw)

    def replace(self, at):
        """Its disk is lost, so the others must be whole."""
        self.cluster.settle()
        server = self.servers[at]
        return between(server.kill, lambda: (shutil.rmtree(server.path), server.start()))

    def drain(self, at):
        self.cluster.settle()
        server = self.servers[at]

        def remove():
            done = self.cluster.run("cluster", "remove", self.cluster.url, server.address)
            assert done.returncode == 0, done.stderr
            server.kill()

        return between(remove, server.start)

    #: These may overlap with one another.
    SMALL = ("kill", "freeze", "isolate", "cut_from", "cut_to", "freeze_etcd", "stop")
    ALL = (*SMALL, "kill", "freeze", "isolate", "cut_from", "replace", "drain")

    def inject(self, count, kinds):
        while count:
            faults = [self.rng.choice(kinds)]
            if count > 1 and faults[0] in self.SMALL and self.rng.random() < 0.3:
                faults.append(self.rng.choice([it for it in kinds if it in self.SMALL]))
            with ExitStack() as healing:
                for kind, at in zip(faults, self.rng.sample(range(HOSTS), 2), strict=False):
                    print(f"{time.strftime('%T')} {kind} {at}", flush=True)
                    healing.enter_context(getattr(self, kind)(at))
                    time.sleep(self.rng.choice([self.rng.random() / 2, 2 + 2 * self.rng.random()]))
            count -= len(faults)
            # The next then often comes during a move.
            self.cluster.settle() if self.rng.random() < 0.3 else time.sleep(1.5 * self.rng.random())


def make_call(table, rng, keys, writes):
    """Gives each key, with what was done to it."""
    values = np.array([[rng.randrange(1, 1000)] for _ in keys])
    kind = rng.choice(["read", "write", "add", "add", "add", "delete"]) if writes else "read"
    if kind == "read":
        rows, found = table.read(keys, found=True)
        results = [int(row[0]) if is_found else None for row, is_found in zip(rows, found, strict=True)]
    elif kind == "delete":
        results = [bool(table.delete(keys[:1]))]
    else:
        table.write(keys, values) if kind == "write" else table.update(keys, -values)
        results = values[:, 0].tolist()
    return [{"key": key, kind: result} for key, result in zip(keys, results, strict=False)]


def record(url, seed, writes, is_over, failures):
    """It ends at a call that fails, and adds that to `failures`, with the keys that it may have changed."""
    history, rng = [], random.Random(seed)
    with recore.connect(url, timeout=120) as store:
        table = store.table("t")
        while not is_over.wait(rng.random() / 30):
            keys, began = rng.sample(range(KEYS), rng.choice([1, 1, 3])), time.monotonic_ns()
            try:
                done = make_call(table, rng, keys, writes)
            except recore.Error as cause:
                failures.append((cause, keys if writes else []))
                break
            history += ({**it, "began": began, "ended": time.monotonic_ns()} for it in done)
    return history


def save(store, is_over):
    """A checkpoint may fail, if the map changes meanwhile."""
    while not is_over.wait(3):
        try:
            store.checkpoint()
        except recore.Error as cause:
            print(f"no checkpoint: {cause!r}")
    return []


def check(calls, failures, folder):
    unknown = {key for _, keys in failures for key in keys}
    history = "".join(json.dumps(call) + "\n" for call in calls if call["key"] not in unknown)
    (folder / "history.jsonl").write_text(history)
    subprocess.run([CHECKER], input=history, text=True, check=True)
    assert not failures, failures


def main(stack, folder, seed, count, kinds):
    assert not subprocess.check_output(["ip", "link", "show", "up"]), "it needs a new network namespace"
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    ip("link set dev lo up")
    ip(f"address add {ETCD}/32 dev lo")
    hosts = [make_host(stack, number) for number in range(HOSTS)]
    etcd = stack.enter_context(Etcd(folder, host=ETCD))
    cluster = stack.enter_context(
        LocalCluster(f"etcd://{etcd.address}/faults", folder, flags=["--threads=1"])
    )
    for number, host in enumerate(hosts):
        under = "nsenter", "--net", "--target", host.pid
        cluster.add(address=f"10.0.{number}.2:7411", under=under, recore=os.environ.get("PLANTED_RECORE"))
    cluster.settle()
    store = stack.enter_context(recore.connect(cluster.url, timeout=120))
    table, idle = store.create_table("t", 1, recore.SGD(1)), store.create_table("idle", 16)
    idle.write(IDLE, rows := np.random.default_rng(seed).random((len(IDLE), 16), np.float32))

    is_over, failures = threading.Event(), []
    with ThreadPoolExecutor(8) as pool:
        clients = [
            pool.submit(record, cluster.url, seed * 8 + at, at < 3, is_over, failures) for at in range(6)
        ]
        clients.append(pool.submit(save, store, is_over))
        try:
            wait_until(lambda: len(table) > KEYS // 2)
            Faults(cluster, etcd, hosts, random.Random(seed)).inject(count, kinds)
            cluster.settle()
        finally:
            # Whatever else went wrong, the history may show why.
            is_over.set()
            check([call for client in clients for call in client.result()], failures, folder)
    assert (idle.read(IDLE) == rows).all() and len(idle) == len(IDLE)
    store.rollback(store.checkpoints()[0])
    assert (store.table("idle").read(IDLE) == rows).all()


if __name__ == "__main__":
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    os.environ |= {"RECORE_TOKEN": "shared secret", "RECORE_LOG": "info"}
    print(f"The logs are in {(folder := Path(tempfile.mkdtemp()))}, until it has passed", flush=True)
    with ExitStack() as stack:
        main(stack, folder, int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:] or Faults.ALL)
    shutil.rmtree(folder)
