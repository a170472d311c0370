"""A follower of a server that is being trained flat out: its lag, its reads' latency, and its memory."""

import multiprocessing
import os
import time
from contextlib import suppress
from multiprocessing.synchronize import Event
from pathlib import Path

import numpy as np
import recore

from .common import Ids, heading, line, resident_bytes, sampler, scatter, versus
from .training import WIDTH, Server, batches, train, trained

KEYS = 500
#: The trainer writes the time to this row after each step.
CLOCK = [-1]


def _trainer(source: str, kind: str, rows: int, is_ready: Event, is_on: Event) -> None:
    """On a server, or else in a directory of its own."""
    store = recore.connect(source) if ":" in source else recore.open(source, log=True, threads=1)
    table, keys = store.table("t") if store.tables() else trained(store, rows), batches(kind, rows)
    stamp = np.zeros((1, WIDTH), np.float32)

    def is_over() -> bool:
        stamp.view(np.float64)[0, 0] = time.monotonic()
        table.write(CLOCK, stamp)
        return not is_on.is_set()

    is_over()
    if not store.servers:
        store.checkpoint()
    is_ready.set()
    while is_on.wait():
        train(table, keys, is_over)


def _pin(pids: list[int], cores: list[int]) -> None:
    for thread in (int(it) for pid in pids for it in os.listdir(f"/proc/{pid}/task")):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread, cores)


def _lags(table: recore.Table, seconds: float) -> list[float]:
    """The age of the newest step that it shows, or its own figure if that is larger, every 10 ms."""
    lags, start = [], time.monotonic()
    while (now := time.monotonic()) < start + seconds:
        stamped = float(table.read(CLOCK).view(np.float64)[0, 0])
        lags.append(max(now - max(stamped, start), table.store.lag or 0))
        time.sleep(0.01)
    return lags


def _p99(table: recore.Table, requests: list[Ids], seconds: float) -> float:
    times, start, out = [0.0], time.monotonic(), np.zeros((KEYS, WIDTH), np.float32)
    while (now := time.monotonic()) < start + seconds:
        table.read(requests[len(times) % len(requests)], out)
        times.append(time.monotonic() - now)
    return float(np.quantile(times, 0.99)) * 1e6


def _measure(source: str, kind: str, rows: int, rounds: int, others: list[int]) -> list[str]:
    cores, context = sorted(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")
    is_ready, is_on, draw = context.Event(), context.Event(), sampler(kind, rows, KEYS)
    trainer = context.Process(target=_trainer, args=(source, kind, rows, is_ready, is_on), daemon=True)
    trainer.start()
    requests, pids = [scatter(draw()) for _ in range(4000)], [os.getpid(), trainer.pid or 0, *others]
    assert is_ready.wait(600)
    before = resident_bytes()
    with recore.follow(source, threads=1) as follower:
        table = follower.table("t")
        is_on.set()
        lags, held = _lags(table, rounds * rows / 2e6), resident_bytes() - before

        # The reader has one core. The follower's thread, the trainer and the server share the rest.
        _pin(pids, cores[1:] or cores)
        os.sched_setaffinity(0, cores[:1])
        turns = []
        for _ in range(rounds):
            is_on.set()
            busy = _p99(table, requests, rows / 5e6)
            is_on.clear()
            while follower.refresh():
                time.sleep(rows / 2e7)
            turns.append((busy, _p99(table, requests, rows / 1e7)))
        memory = f"**{held / table.stats()['bytes']:.2f}x**"
    _pin(pids, cores)
    trainer.kill()
    trainer.join()
    return [f"{np.quantile(lags, 0.99):.2f} s", versus(*np.median(turns, 0)), memory]


def run(folder: Path, rows: int, rounds: int) -> None:
    columns = "Source", "Keys", "p99 lag", "p99 read in µs, busy / idle", "Resident / rows and index"
    heading(f"A follower under full training, {KEYS} keys a read", *columns)
    rounds = (rounds + 7) // 8
    with Server(folder / "shard") as server:
        trained(recore.connect(server.address, timeout=600), rows).store.checkpoint()
        for kind in ("uniform", "zipf"):
            line("a server", kind, *_measure(server.address, kind, rows, rounds, [server.process.pid]))
    line("a directory with a log", "zipf", *_measure(str(folder / "store"), "zipf", rows, rounds, []))
