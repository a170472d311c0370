"""What the frameworks share when they save or load a whole table."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from ._errors import LostUpdatesError
from ._store import Store
from ._table import Table

_WRITE_BYTES = 64 << 20


def sorted_keys(table: Table) -> NDArray[np.int64]:
    keys = np.concatenate([np.empty(0, np.int64), *(batch[0].copy() for batch in table.scan())])
    keys.sort()
    return keys


def batches(table: Table, rows: int) -> Iterator[slice]:
    """Of that many rows, each small enough for one write."""
    shards = table.store.stats()["shards"] if table.store.servers else []
    # One shard may get all of a write's rows, with headers besides.
    most = min([_WRITE_BYTES, *(shard["max_call"] // 2 for shard in shards)])
    size = max(1, most // (8 + 4 * (table.width + table.state_width)))
    return (slice(start, start + size) for start in range(0, rows, size))


def is_at(store: Store, uid: str) -> bool:
    """Whether the store holds just what that checkpoint does."""
    current = store.current_checkpoint()
    return current is not None and current.uid == uid and not store.stats()["changed"]


def go_to(store: Store, uid: str) -> None:
    # An embedded reader that is there already would still follow its writer, away from the dense weights.
    # A server that was restarted may hold more than its head, with nothing changed since.
    if not is_at(store, uid) or store.stats()["read_only"] != bool(store.servers):
        store.rollback(uid)
    elif store.servers:
        # Another worker may have rolled it back. This one is loading the same save, and need not be told.
        for name in store.tables()[:1]:
            with suppress(LostUpdatesError):
                store.table(name).contains([0])
