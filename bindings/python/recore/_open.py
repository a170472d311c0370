"""Opening a store in this process, and finding one that is open."""

import os
import warnings
from typing import Any, Literal

from . import _arguments as arguments
from . import _exit, _native
from ._checkpoint import Which, list_checkpoints, which
from ._errors import NoStoreError, NotFoundError
from ._settings import to_json
from ._store import Store, abandon


def log_options(log: bool | None, sync: str | None, max_log: int | str | None) -> dict[str, Any]:
    sync = None if sync is None else arguments.choice("sync", sync, "second", "always")
    return {"log": None if log is None else bool(log), "sync": sync, "max_log": max_log}


def open(
    path: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    memory: int | str | None = None,
    read_only: bool = False,
    create: bool = True,
    *,
    name: str | None = None,
    checkpoint: Which | None = None,
    keep: int | None = None,
    index: Literal["memory", "ssd"] = "memory",
    io: Literal["auto", "nvme"] = "auto",
    follow: float | None = None,
    log: bool | None = None,
    sync: Literal["second", "always"] | None = None,
    max_log: int | str | None = None,
) -> Store:
    """Opens a store. It lives until it is closed, or nothing refers to it or its tables.

    Args:
        path: The directory of its checkpoints and cold rows. Without one, it is new, and in memory only. A
            frozen file is mapped, or downloaded first from an `s3://` URL, and is read-only.
        threads: The most that one call uses; the number of cores unless given.
        memory: A budget for rows, optimizer state and index, in bytes or as text like "8GiB". With a path,
            rows beyond it stay on disk. Without, a call that would pass it raises `OutOfMemoryError`.
        read_only: Any number of readers may have a directory open, beside one writer.
        create: Whether a writer makes the store if there is none.
        name: For `find`; a fresh one unless given.
        checkpoint: Where to open, in place of the head. That deletes no later checkpoint.
        keep: How many of the newest checkpoints stay, besides named ones: 2 at first, and remembered.
        index: Where the index of cold rows is kept: "ssd" if the keys alone would pass the budget.
        io: With "nvme", cold rows are read by NVMe passthrough, or else `UnavailableError` says why not.
        follow: Seconds between a reader's checks for a new checkpoint: 1 unless given, and 0 for none.
        log: Makes every change that has returned outlast a crash of the process. The next two turn it on.
        sync: With "second", the default, a power loss takes at most a second of changes; with "always", none.
        max_log: The size of the log at which the store saves by itself, in place of one that suits it.
    """
    options = {
        "path": None if path is None else arguments.path(path),
        "threads": threads,
        "memory": memory,
        "read_only": bool(read_only),
        "create": bool(create),
        "name": None if name is None else arguments.name(name),
        "checkpoint": None if checkpoint is None else which(checkpoint),
        "keep": None if keep is None else arguments.integer("keep", keep, 1, 2**32 - 1),
        "index": arguments.choice("index", index, "memory", "ssd"),
        "io": arguments.choice("io", io, "auto", "nvme"),
        "follow": None if follow is None else arguments.number("follow", follow),
        **log_options(log, sync, max_log),
    }
    try:
        store = Store(_native.Store.open(to_json("options", options)))
    except NotFoundError as cause:
        if path is None or list_checkpoints(arguments.path(path)) is not None:
            raise  # It is the checkpoint that is missing.
        raise NoStoreError(str(cause)) from None
    if store.path is not None:
        for fallback in store.stats()["fallbacks"]:
            warnings.warn(fallback, RuntimeWarning, stacklevel=2)
        _exit.abandon_on_failure(store, abandon)
    return store


def find(name: str = "default") -> Store:
    """The store that is open in this process under `name`, whether Python or C opened it.

    If none has yet been named "default", that one is opened now: in memory, unless `RECORE_STORE` holds a
    directory, servers' addresses, or a JSON object of `open`'s or `connect`'s options. It stays open until
    the process exits, when one with a directory takes a checkpoint.
    """
    return Store(_native.Store.find(arguments.name(name)))
