"""What the PyTorch and TensorFlow adapters both do with tables and stores."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._errors import (
    ClosedError,
    ForkedError,
    InvalidArgumentError,
    LostUpdatesError,
    NotFoundError,
    OutOfMemoryError,
)
from ._settings import SETTINGS, Constant, Init, Zeros, encode, to_json
from ._store import Store, Table

_WRITE_BYTES = 64 << 20

#: The table setting for each keyword of a layer. In both frameworks, `dtype` is that of the results.
LAYER_KEYWORDS = {"row_dtype" if name == "dtype" else name: name for name in SETTINGS}


def pop_settings(keywords: dict[str, Any]) -> dict[str, Any]:
    """Takes `create_table`'s settings out of a layer's keywords. None counts as not given."""
    given = {setting: keywords.pop(keyword, None) for keyword, setting in LAYER_KEYWORDS.items()}
    return {name: value for name, value in given.items() if value is not None}


def is_open(table: Table) -> bool:
    """False once it is dropped or its store is closed. A later table may then have its name."""
    try:
        _ = table.lr
    except (NotFoundError, ClosedError, ForkedError):
        return False
    return True


def is_read_only(store: Store) -> bool:
    return bool(store.stats().get("read_only"))


def is_copy(store: Store) -> bool:
    """Whether it is a follower or a frozen file. Loading a model leaves its rows as they are."""
    return store.path is None and store.servers is None and is_read_only(store)


def accepts_init(table: Table) -> bool:
    """Whether it was made with no initializer, and so takes that of a layer."""
    return table._info()["inherits"]["init"] and not is_read_only(table.store)


def offer_init(table: Table, init: Init, what: str = "init") -> None:
    """The table takes it only if it has no initializer of its own, and no rows."""
    table._native.offer(to_json(what, {"init": encode("init", init, Init)}))


def offer_size(table: Table, size: int | None) -> None:
    """A layer's size is a hint that the ids below it are dense."""
    if size and size > (table.dense_keys or 0) and not is_read_only(table.store):
        table._native.offer(to_json("the size", {"dense_keys": size}))


def needs_seed(init: Init | None) -> bool:
    return getattr(init, "seed", 0) is None


def check_max_rows(table: Table, rows: int) -> None:
    if table.max_rows is not None and rows > table.max_rows:
        raise InvalidArgumentError(f"the save has {rows} rows, but the table has max_rows={table.max_rows}")


def sorted_keys(table: Table) -> NDArray[np.int64]:
    keys = np.concatenate([np.empty(0, np.int64), *(batch[0].copy() for batch in table.scan())])
    keys.sort()
    return keys


def check_memory_for(what: str, table: Table, row_bytes: int) -> None:
    """Refuses at once a copy of the rows that would end with the process being killed."""
    needed, memory = len(table) * row_bytes, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        raise OutOfMemoryError(
            f"{what} holds table {table.name!r} in memory, which takes {needed} bytes of this machine's "
            f"{memory}; serve it from a frozen file, which may be larger than memory"
        )


def sorted_rows(table: Table) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """For a portable model: its keys in order, and their rows. Two more rows follow:
    that of some key that has none, and zeros."""
    check_memory_for("a portable model", table, 16 + 4 * table.width)
    keys = sorted_keys(table)
    rows = np.zeros((len(keys) + 2, table.width), np.float32)
    table.read(keys, rows[:-2])
    absent = np.setdiff1d(np.arange(len(keys) + 1), keys, assume_unique=True)[:1]
    table.read(absent, rows[-2:-1])
    return keys, rows


def has_random_init(table: Table) -> bool:
    return not isinstance(table.init, Zeros | Constant)


def batches(table: Table, rows: int) -> Iterator[slice]:
    """Splits that many rows into slices, each small enough for one write."""
    shards = table.store.stats()["shards"] if table.store.servers else []
    # One shard may get all of a write's rows, with headers besides.
    most = min([_WRITE_BYTES, *(shard["max_call"] // 2 for shard in shards)])
    size = max(1, most // (8 + 4 * (table.width + table.state_width)))
    return (slice(start, start + size) for start in range(0, rows, size))


def is_at(store: Store, uid: str) -> bool:
    """Whether the store holds exactly what that checkpoint does."""
    current = store.current_checkpoint()
    return current is not None and current.uid == uid and not store.stats()["changed"]


def rollback_to(store: Store, uid: str) -> None:
    # An embedded reader that is there already would still follow its writer, away from the dense weights.
    # A server that was restarted may hold more than its head, with nothing changed since.
    if not is_at(store, uid) or store.stats()["read_only"] != bool(store.servers):
        store.rollback(uid)
    elif store.servers:
        # Another worker may have rolled it back. This one is loading the same save, and need not be told.
        for name in store.tables()[:1]:
            with suppress(LostUpdatesError):
                store.table(name).contains([0])


@contextmanager
def decoding(what: str) -> Iterator[None]:
    """For a block that parses something saved. `what` ends with its verb, as in "its reference is"."""
    try:
        yield
    except (ValueError, TypeError, KeyError, AttributeError) as cause:
        raise InvalidArgumentError(f"{what} damaged, or from a later release ({cause!r})") from None
