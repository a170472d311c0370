"""A run of training that is the same each time, with every kind of state that a checkpoint must hold.

As a program, it trains on from the store's last checkpoint, and prints the step of each one that succeeds.
"""

import hashlib
import itertools
import json
import sys

import numpy as np
import recore

TABLES = {
    "plain": {"width": 64, "optimizer": recore.RowWiseAdagrad(), "init": recore.Uniform()},
    "aging": {"width": 8, "optimizer": recore.Adam(), "dtype": "f16", "ttl_steps": 9, "admit_after": 2},
    "capped": {
        "width": 5,
        "dtype": "bf16",
        "max_rows": 700,
        "evict": "lfu",
        "admit_after": 3,
        "admit_keys": 1,
    },
}


def tables_of(store):
    return [store.create_table(name, **settings, exist_ok=True) for name, settings in TABLES.items()]


def step(tables, number, size=1000):
    rng, call = np.random.RandomState(number), recore.Call()  # Its stream never changes.
    keys = rng.randint(8 * size, size=size) ** 2 // (8 * size)
    for table in tables:
        table.lr = 1 / (1 + number)
        call.update(table, keys, table.read(keys) + rng.randint(-9, 9, (size, table.width)) / 8)
    call.run()
    tables[0].delete(rng.randint(8 * size, size=size // 20))


def digest(tables):
    result = hashlib.sha256()
    for table in tables:
        keys = np.sort(
            np.concatenate([np.empty(0, np.int64), *(keys for keys, _ in table.scan())]).view(np.uint64)
        )
        counts = [
            table.stats()[name] for name in ("steps", "expired_rows", "evicted_rows", "unadmitted_keys")
        ]
        for part in (keys, *table.read(keys, state=True), np.array([table.lr, *counts])):
            result.update(part.tobytes())
    return result.hexdigest()


def main(path, options):
    store = recore.open(path, **json.loads(options))
    tables, pending = tables_of(store), None
    print("open", flush=True)
    for number in itertools.count(tables[0].steps):
        step(tables, number)
        if pending is None or pending.done():
            if pending:
                print(pending.result().metadata, flush=True)
            pending = store.checkpoint(wait=False, metadata=number + 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
