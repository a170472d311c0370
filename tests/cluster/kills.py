"""Trains on servers that are killed at random, with no code for recovery, and compares with an unbroken run.

Usage: kills.py KILLS [SEED]
"""

import random
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import recore
from shards import LONG, Cluster, Server, contents, together

SHARDS, RANKS = 3, 2
TABLES = {
    "plain": {"width": 32, "optimizer": recore.RowWiseAdagrad(), "init": recore.Uniform()},
    "aging": {"width": 8, "optimizer": recore.Adam(), "dtype": "f16", "ttl_steps": 9, "admit_after": 2},
    "capped": {"width": 5, "optimizer": recore.Adagrad(), "max_rows": 700, "evict": "lfu"},
}


def train(cluster, is_over, seed):
    """Two synchronous ranks, whose gradients depend on every row that they read. Returns the steps."""
    meeting, steps = threading.Barrier(RANKS, timeout=2 * LONG), [0]

    def rank(number):
        store = cluster.connect(transport=["tcp", "shm"][number], ranks=recore.Ranks("job", number, RANKS))
        tables = [store.create_table(name, **settings, exist_ok=True) for name, settings in TABLES.items()]
        ready.wait()
        while meeting.wait() >= 0 and (step := steps[0]) >= 0:
            rng, call = np.random.default_rng([seed, step, number]), recore.Call()
            keys = rng.integers(8000, size=500) ** 2 // 8000
            for table in tables:
                table.lr = 1 / (10 + step % 50)
                call.update(table, keys, np.sin(table.read(keys)) + rng.normal(size=(len(keys), table.width)))
            call.run()
            if number == 0:
                chores(store, tables, step, rng)
                steps[:] = [-1, step + 1] if is_over(step + 1) else [step + 1]
        return store

    def chores(store, tables, step, rng):
        if step % 3 == 0:
            tables[0].delete(rng.integers(8000, size=20))
        if step % 40 == 7:
            store.create_table("brief", 2).write(rng.integers(99, size=9), rng.normal(size=(9, 2)))
        if step % 40 == 27:
            store.drop_table("brief")
        if step % 50 == 9:
            assert store.checkpoint(metadata=step).uid == store.checkpoints()[-1].uid

    def guarded(number):
        try:
            return rank(number)
        except BaseException:
            meeting.abort()
            raise

    ready = threading.Barrier(RANKS, lambda: is_over(0), LONG)
    store, _ = together(lambda: guarded(0), lambda: guarded(1))
    return store, steps[1]


def run(folder, kills, seed):
    with ExitStack() as stack:

        def servers(paths, *options):
            cluster = Cluster([Server(path, options) for path in paths], stack)
            for server in cluster:
                stack.callback(server.port.close)
                stack.callback(server.kill)
            cluster.connect()
            return cluster

        cluster = servers([folder / str(shard) for shard in range(SHARDS)], "--max-log", "1MiB")
        draws, has_failed = random.Random(seed), threading.Event()

        def kill():
            for _ in range(kills):
                if has_failed.wait(draws.expovariate(1 / 0.15)):
                    return
                victims = draws.sample(cluster, draws.choice([1, 1, 1, 2, 3]))
                for action in (Server.kill, Server.start):
                    for server in victims:
                        action(server)

        killer = threading.Thread(target=kill)
        try:
            store, steps = train(
                cluster, lambda step: not killer.is_alive() if step else killer.start(), seed
            )
        finally:
            has_failed.set()
            killer.join()
        unbroken, _ = train(
            servers([folder / f"unbroken-{shard}" for shard in range(SHARDS)], "--no-log"),
            lambda step: step == steps,
            seed,
        )
        assert contents(store) == contents(unbroken)
        return steps


if __name__ == "__main__":
    seed = int(sys.argv[2]) if len(sys.argv) > 2 else random.randrange(2**32)
    print("seed", seed, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        start, steps = time.monotonic(), run(Path(folder), int(sys.argv[1]), seed)
    print(
        f"{steps:,} steps through {sys.argv[1]} kills in {time.monotonic() - start:.0f} s gave the same bits."
    )
