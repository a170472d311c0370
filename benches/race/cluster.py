"""What replication costs, and how training fares while a cluster changes."""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from ctypes import CDLL, byref, c_int
from functools import partial
from pathlib import Path

import recore
from local_cluster.cluster import LocalCluster
from local_cluster.etcd import Etcd
from local_cluster.process import wait_until

from . import servers, valkey
from .common import BATCH, Ids, fill, heading, line, medians, versus
from .training import Server, after, batches, train, trained


def _cpu_seconds(pids: Sequence[int]) -> float:
    clocks = [c_int() for _ in pids]
    for pid, clock in zip(pids, clocks, strict=True):
        CDLL(None).clock_getcpuclockid(pid, byref(clock))
    return sum(time.clock_gettime(clock.value) for clock in clocks)


def _start(etcd: Etcd, folder: Path, servers: int, replicas: int) -> LocalCluster:
    with ExitStack() as started:
        cluster = started.enter_context(
            LocalCluster(f"etcd://{etcd.address}/{folder.name}", folder, replicas)
        )
        for _ in range(servers):
            cluster.add()
        cluster.settle()
        started.pop_all()
    return cluster


def _steps(etcd: Etcd, folder: Path, rows: int, rounds: int) -> None:
    title = f"CPU time of a step on 3 servers with 2 replicas, in ms: {BATCH:,} keys, {rows:,} rows"
    heading(title, "Keys", "Over 1 replica", "Over a fixed list")
    with ExitStack() as stack:
        entrants = []
        for replicas in (2, 1):
            cluster = stack.enter_context(_start(etcd, folder / f"replicas-{replicas}", 3, replicas))
            entrants.append(([cluster.url], [it.process.pid for it in (*cluster.servers, *etcd.members)]))
        fixed = [stack.enter_context(Server(folder / f"fixed-{at}")) for at in range(3)]
        entrants.append(([it.address for it in fixed], [it.process.pid for it in fixed]))
        tables = [trained(stack.enter_context(recore.connect(it, "tcp", 600)), rows) for it, _ in entrants]

        def turn(table: recore.Table, pids: list[int], keys: list[Ids]) -> float:
            steps, start = table.steps, _cpu_seconds([*pids, os.getpid()])
            train(table, keys, after(min(2, rows / 1e6)))
            return (_cpu_seconds([*pids, os.getpid()]) - start) / (table.steps - steps) * 1e3

        for kind in ("uniform", "zipf"):
            keys = batches(kind, rows)
            turns = [
                partial(turn, table, pids, keys) for table, (_, pids) in zip(tables, entrants, strict=True)
            ]
            replicated, *others = medians(turns, rounds)
            line(kind, *(versus(replicated, it) for it in others))


def _writes(etcd: Etcd, folder: Path, rows: int, rounds: int) -> None:
    title = (
        f"Replicated writes: one client, {servers.KEYS} keys of {4 * servers.WIDTH} B a call, {rows:,} rows"
    )
    heading(title, "Beside `MSET` and `WAIT`, with one replica", "Million keys a second")
    drive, seconds = servers.driver(rows), min(1, rows / 1e6)
    with _start(etcd, folder / "writes", 2, 2) as cluster, recore.connect(cluster.url, "tcp") as store:
        fill(store.create_table(f"recstore/{servers.WIDTH}", servers.WIDTH), rows)
        for log, options in ("no log", ()), ("`appendfsync everysec`", valkey.logging("everysec")):
            directory = folder / f"valkey-{len(options)}"
            with valkey.replicated(rows, 4 * servers.WIDTH, directory, *options) as peer:
                entrants: list[Callable[[], float]] = [
                    lambda: drive(store, True, 1, seconds)[0],
                    partial(peer.write_and_wait, servers.KEYS, seconds),
                ]
                rates = [rate * servers.KEYS / 1e6 for rate in medians(entrants, rounds)]
            line(f"{valkey.version()}, {log}", versus(*rates))


def _ordering(etcd: Etcd, folder: Path, calls: int) -> None:
    heading(
        "CPU time of a write of one key, in µs", "Servers", "The leader's", "Each other's", "The client's"
    )
    for count in (4, 16):
        with (
            _start(etcd, folder / f"order-{count}", count, 2) as cluster,
            recore.connect(cluster.url, "tcp") as store,
        ):
            table, leader = store.create_table("t", 1), store.stats()["shards"][0]["address"]
            pids = [it.process.pid for it in sorted(cluster.servers, key=lambda it: it.address != leader)]
            start = [_cpu_seconds([pid]) for pid in (*pids, os.getpid())]
            for key in range(calls):
                table.write([key], [[1]])
            ends = [_cpu_seconds([pid]) for pid in (*pids, os.getpid())]
            first, *others, own = [
                (end - began) / calls * 1e6 for began, end in zip(start, ends, strict=True)
            ]
            line(count, *(f"{it:.0f}" for it in (first, statistics.mean(others), own)))


def _during(table: recore.Table, keys: list[Ids], change: Callable[[], object]) -> tuple[float, float, float]:
    """The steps a second, the longest step, and the seconds that the change took."""
    with ThreadPoolExecutor(1) as pool:
        ends, done = [time.perf_counter()], pool.submit(change)
        while not done.done() or len(ends) < 2:
            train(table, keys, lambda: True)
            ends.append(time.perf_counter())
        done.result()
    seconds = ends[-1] - ends[0]
    return (len(ends) - 1) / seconds, max(map(float.__sub__, ends[1:], ends)), seconds


def _changes(etcd: Etcd, folder: Path, rows: int, rounds: int) -> None:
    title = f"Training while a cluster of 3 servers changes: zipf keys, {rows:,} rows"
    heading(title, "Change", "Steps a second, over before", "Longest step", "Until it is settled")
    with _start(etcd, folder / "changes", 3, 2) as cluster, recore.connect(cluster.url, "tcp", 600) as store:
        table, keys = trained(store, rows), batches("zipf", rows)
        store.checkpoint()

        def settle_after(change: Callable[[], object]) -> None:
            change()
            while not cluster.is_settled():
                time.sleep(0.5)

        def fail(fault: str) -> None:
            server = next(it for it in cluster.servers if it.is_running)
            getattr(server, fault)()
            wait_until(lambda: all(it["address"] != server.address for it in store.stats()["shards"]))
            server.kill()

        changes: list[tuple[str, Callable[[], object]]] = [
            ("A fourth joins", cluster.add),
            ("One of four is killed", partial(fail, "kill")),
            ("A fourth joins", cluster.add),
            ("One of four freezes", partial(fail, "freeze")),
        ]
        results: dict[str, list[tuple[float, ...]]] = {name: [] for name, _ in changes}
        for name, change in changes * rounds:
            before = train(table, keys, after(min(5, rows / 5e5)))
            results[name].append((before, *_during(table, keys, partial(settle_after, change))))
        for name, turns in results.items():
            before_each, rates, longest, seconds = zip(*turns, strict=True)
            ratio = versus(statistics.mean(rates), statistics.mean(before_each))
            line(name, ratio, f"{max(longest):.2f} s", f"{statistics.mean(seconds):.1f} s")


def run(folder: Path, rows: int, rounds: int) -> None:
    with Etcd(folder) as etcd:
        _steps(etcd, folder, rows // 5, (rounds + 1) // 4 + 1)
        _writes(etcd, folder, rows // 10, (rounds + 2) // 3)
        _ordering(etcd, folder, rows // 2000)
        _changes(etcd, folder, rows // 2, rounds // 12 + 1)
