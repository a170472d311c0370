"""The same seeded calls on a cluster and on an embedded store, while something happens to the cluster."""

from concurrent.futures import ThreadPoolExecutor

import calls
import numpy as np
import recore
from shards import contents


def rows_of(store):
    """All that it holds. A cluster only estimates the dropped rows, and pending gradients are a client's."""
    others = "expired_rows", "evicted_rows", "unadmitted_keys", "pending_keys"
    store.flush()
    return {
        name: ({what: it for what, it in stats.items() if what not in others}, *rest)
        for name, (stats, *rest) in contents(store).items()
    }


class Player:
    def __init__(self, store, seed, idle_rows):
        self.store, self.rng = store, np.random.default_rng(seed)
        self.tables = calls.create_tables(store, self.rng)
        idle = store.create_table("unused", 16, recore.SGD(1))
        idle.write(np.arange(idle_rows), self.rng.random((idle_rows, 16)))

    def call(self):
        try:
            result = calls.make_call(self.store, self.tables, self.rng)
        except recore.NonFiniteError as cause:
            return type(cause)
        # A cluster's sums have the same bits too.
        is_call = isinstance(result, tuple) and isinstance(result[1], list)
        return (result[0], [it.rows.tobytes() for it in result[1]]) if is_call else result


class Mirror:
    def __init__(self, store, seed=0, idle_rows=20_000):
        self.store = store
        self.remote, self.local = Player(store, seed, idle_rows), Player(recore.open(), seed, idle_rows)
        self.play(30)

    def play(self, count):
        for _ in range(count):
            assert self.remote.call() == self.local.call()

    def play_during(self, *actions):
        """Each action in turn. No call may fail."""
        with ThreadPoolExecutor(1) as pool:
            for action in actions:
                done = pool.submit(action)
                while not done.done():
                    self.play(1)
                done.result()
        self.play(10)
        self.check()

    def check(self, store=None):
        self.store.flush()
        assert rows_of(store or self.store) == rows_of(self.local.store)
