"""Against TFRA's cuckoo hash table, which takes 64-bit keys too. Runs in TFRA's own environment."""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import recore

from .common import BATCH, BEGIN, Entrant, Ids, heading, line, race, sampler, scatter, versus

WIDTH, THREADS = 64, 2


def new_table() -> Any:
    import tensorflow as tf
    from tensorflow_recommenders_addons import dynamic_embedding as de

    tf.config.threading.set_intra_op_parallelism_threads(THREADS)
    return de.CuckooHashTable(tf.int64, tf.float32, default_value=[0.0] * WIDTH, checkpoint=False)


def _seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def run(rows: int, rounds: int) -> None:
    import tensorflow as tf

    peer, table = new_table(), recore.open(threads=THREADS).create_table("t", WIDTH)
    values = np.random.default_rng(1).standard_normal((BATCH, WIDTH), np.float32)
    peer_values, batches = tf.constant(values), max(1, rows // BATCH)
    ours, theirs = [], []
    for start in range(0, batches * BATCH, BATCH):
        keys = scatter(np.arange(start, start + BATCH))
        ours.append(_seconds(partial(table.write, keys, values)))
        theirs.append(_seconds(partial(peer.insert, tf.constant(keys), peer_values)))
    rows = batches * BATCH

    print(BEGIN, end="")
    heading(
        f"A table growing to {rows:,} rows, {THREADS} threads (M keys/s, recore / TFRA)", "Work", "Result"
    )
    line("insert, from empty", versus(rows / sum(ours) / 1e6, rows / sum(theirs) / 1e6))
    spikes = (f"{max(seconds) / statistics.median(seconds):.1f}x" for seconds in (ours, theirs))
    line("slowest insert batch over the median", " / ".join(spikes))

    def peer_read(ids: Ids) -> Callable[[], Any]:
        return partial(peer.lookup, tf.constant(scatter(ids)))

    for distribution in ("uniform", "zipf"):
        entrants: dict[str, Entrant] = {
            "ours": lambda ids: partial(table.read, scatter(ids)),
            "peer": peer_read,
        }
        rate = race(entrants, sampler(distribution, rows, BATCH), rounds)
        line(f"read, {distribution}", versus(rate["ours"], rate["peer"]))


if __name__ == "__main__":
    run(*map(int, sys.argv[1:]))
