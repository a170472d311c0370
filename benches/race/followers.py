"""A follower of a server that is being trained flat out: its lag, its reads' latency, and its memory."""

import multiprocessing
import os
import time
from multiprocessing.synchronize import Event
from pathlib import Path

import numpy as np
import recore

from .common import heading, line, resident_bytes, sampler, scatter, versus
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


def _measure(source: str, kind: str, rows: int, rounds: int, others: list[int]) -> list[str]:
    """The reader has one core. The follower's thread, the trainer and the server share the rest."""
    cores, context = sorted(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")
    is_ready, is_on, rest = context.Event(), context.Event(), cores[1:] or cores
    os.sched_setaffinity(0, rest)
    for thread in (int(it) for pid in others for it in os.listdir(f"/proc/{pid}/task")):
        os.sched_setaffinity(thread, rest)
    trainer = context.Process(target=_trainer, args=(source, kind, rows, is_ready, is_on), daemon=True)
    trainer.start()
    draw = sampler(kind, rows, KEYS)
    requests, out = [scatter(draw()) for _ in range(4000)], np.zeros((KEYS, WIDTH), np.float32)
    assert is_ready.wait(600)
    before = resident_bytes()
    with recore.follow(source, threads=1) as follower:
        os.sched_setaffinity(0, cores[:1])
        table, lags, held = follower.table("t"), [], []

        def p99(is_training: bool) -> float:
            """Of a read. A lag is the age of the newest step that the follower has."""
            times, start = [], time.monotonic()
            while (now := time.monotonic()) < start + rows / (2e6 if is_training else 1e7):
                table.read(requests[len(times) % len(requests)], out)
                times.append(time.monotonic() - now)
                if is_training and len(times) % 100 == 0:
                    stamped = float(table.read(CLOCK).view(np.float64)[0, 0])
                    lags.append(max(now - max(stamped, start), follower.lag or 0))
            held.append(resident_bytes() - before - 32 * len(times))
            return float(np.quantile(times, 0.99)) * 1e6

        turns = []
        for _ in range(rounds):
            is_on.set()
            busy = p99(True)
            is_on.clear()
            while follower.refresh():
                time.sleep(rows / 1e7)
            turns.append((busy, p99(False)))
        memory = versus(max(held) / 2**20, table.stats()["bytes"] / 2**20)
    trainer.kill()
    trainer.join()
    os.sched_setaffinity(0, cores)
    return [f"{np.quantile(lags, 0.99):.2f} s", versus(*np.median(turns, 0)), memory]


def run(folder: Path, rows: int, rounds: int) -> None:
    columns = "Source", "Keys", "p99 lag", "p99 read in µs, busy / idle", "MiB resident / rows and index"
    heading(f"A follower under full training, {KEYS} keys a read", *columns)
    rounds = (rounds + 7) // 8
    with Server(folder / "shard") as server:
        trained(recore.connect(server.address, timeout=600), rows).store.checkpoint()
        for kind in ("uniform", "zipf"):
            line("a server", kind, *_measure(server.address, kind, rows, rounds, [server.process.pid]))
    line("a directory with a log", "zipf", *_measure(str(folder / "store"), "zipf", rows, rounds, []))
