"""A store of named tables."""

from __future__ import annotations

import json
import os
import sys
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal, NoReturn, overload

from . import _arguments as arguments
from . import _exit, _native
from ._call import Future
from ._checkpoint import Checkpoint, Which, label, which
from ._errors import Error, InvalidArgumentError, NoStoreError, NotFoundError
from ._profiler import run_as
from ._settings import Init, Optimizer, encode_settings, to_json
from ._table import Table


class Store:
    """Named tables. Get one from `recore.open` or `recore.connect`.

    Leaving a `with` block closes it: with a checkpoint, unless an exception other than `sys.exit(0)` is
    leaving too. One that is never closed is saved once nothing refers to it, or else at exit, unless an
    exception ends the program.

    Attributes:
        name: What `recore.find`, framework ops and C code in this process know it by.
        path: Its directory, or None if it is in memory only. On servers, it is shard 0's, on that host.
        servers: Their addresses, or None if it is embedded.
    """

    def __init__(self, native: _native.Store) -> None:
        self._native = native
        _exit.watch_child()
        stats = self.stats()
        self.name: str = stats["name"]
        self.path: str | None = stats.get("path")
        self.servers: list[str] | None = [shard["address"] for shard in stats.get("shards", [])] or None

    def __repr__(self) -> str:
        if self.servers:
            return f"Store({self.name!r}, servers={self.servers!r})"
        return f"Store({self.name!r})" if self.path is None else f"Store({self.name!r}, path={self.path!r})"

    def __reduce__(self) -> NoReturn:
        raise InvalidArgumentError("a store cannot be pickled or copied; use checkpoint() or scan()")

    def __enter__(self) -> Store:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close() if _exit.is_success(error) else _abandon(self)

    def create_table(
        self,
        name: str,
        width: int,
        optimizer: Optimizer | None = None,
        init: Init | None = None,
        dtype: Literal["f32", "f16", "bf16", "int8"] = "f32",
        admit_after: int = 1,
        ttl_steps: int | None = None,
        max_rows: int | None = None,
        evict: Literal["lru", "lfu"] = "lru",
        exist_ok: bool = False,
        *,
        nonfinite: Literal["refuse", "skip", "allow"] = "refuse",
        admit_keys: int = 500_000,
    ) -> Table:
        """Makes an empty table, which grows as keys are written or trained.

        Args:
            optimizer: Unless given, that of the PyTorch optimizer that steps it, and until then `SGD()`.
            init: What a key reads as before it has a row. Unless given, that of the first PyTorch layer
                to get the table while it is empty, and until then `Zeros()`.
            dtype: How values are held; calls always give and take float32. "int8" cannot be trained.
            admit_after: A step gives a key a row on this occurrence of it. Earlier gradients are dropped.
            ttl_steps: A row is deleted once this many steps have gone by since it was written or trained.
            max_rows, evict: Rows beyond this many are deleted: those written or trained least recently
                ("lru") or least often ("lfu").
            exist_ok: Return the table of that name, if it has this width, and has these settings or was made
                with them.
            nonfinite: A NaN or infinite gradient makes the call "refuse", makes the table "skip" that
                whole step, or is applied: "allow".
            admit_keys: For `admit_after`, about how many of the latest keys without a row are remembered.
        """
        settings = encode_settings(
            {
                "optimizer": optimizer,
                "init": init,
                "nonfinite": nonfinite,
                "dtype": dtype,
                "admit_after": admit_after,
                "admit_keys": admit_keys,
                "ttl_steps": ttl_steps,
                "max_rows": max_rows,
                "evict": evict,
            }
        )
        width = arguments.integer("width", width, 1, 65536)
        native = self._native.create_table(arguments.name(name), width, settings, bool(exist_ok))
        return Table(self, name, native)

    def table(self, name: str) -> Table:
        """The table of that name."""
        return Table(self, name, self._native.table(arguments.name(name)))

    def tables(self) -> list[str]:
        """The tables' names, sorted."""
        return list(self.stats()["tables"])

    def drop_table(self, name: str) -> None:
        """Deletes a table and returns its memory."""
        self._native.drop_table(arguments.name(name))

    def step(self, tables: Iterable[Table]) -> None:
        """`Table.step` for several tables in one call. If any is refused, none changes."""
        run_as("step", _native.Tables([table._native for table in tables]).step)

    def flush(self) -> None:
        """Waits for all asynchronous calls and checkpoints, and raises the first error that no future has.

        If there is none, it finishes any call that reached only some of the servers.
        """
        self._native.flush()

    def stats(self) -> dict[str, Any]:
        """`name`, `threads`, `kernels`, `memory` (the budget), `rows`, `bytes`, `background_error`, `tables`.

        With a path, also `path`, `read_only`, `checkpoint` (the id that it was last equal to), `changed`,
        `disk_bytes`, `written_bytes`, `hits`, `misses` and `fallbacks`. On servers, the
        counts are totals, and `shards` has each one's own, with its `address` and `transport`.
        """
        return dict(json.loads(self._native.stats()))

    @overload
    def checkpoint(
        self, wait: Literal[True] = True, *, name: str | None = None, metadata: Any = None
    ) -> Checkpoint: ...

    @overload
    def checkpoint(
        self, wait: Literal[False], *, name: str | None = None, metadata: Any = None
    ) -> Future[Checkpoint]: ...

    def checkpoint(self, wait: bool = True, *, name: str | None = None, metadata: Any = None) -> Any:
        """Saves the store as it is now, atomically, writing only what changed. Calls go on meanwhile.

        Args:
            wait: If false, returns a future as soon as later calls will be left out of the checkpoint,
                which is after any earlier one has ended.
            name: Keeps the checkpoint until it is dropped, or a later one takes the name.
            metadata: Anything that JSON can hold, up to 64 KiB.
        """
        native, listed = self._native.checkpoint_start(label(name, metadata))
        future = Future(native, Checkpoint(**json.loads(listed)))
        return future.result() if wait else future

    def checkpoints(self) -> list[Checkpoint]:
        """The complete checkpoints that are kept, oldest first."""
        return [Checkpoint(**listed) for listed in json.loads(self._native.checkpoints())]

    def current_checkpoint(self) -> Checkpoint | None:
        """The checkpoint that the store was last equal to: where a trainer resumes, or a reader serves."""
        listed = json.loads(self._native.current_checkpoint())
        return None if listed is None else Checkpoint(**listed)

    def rollback(self, checkpoint: Which) -> None:
        """Puts the store at a checkpoint, given as itself, its id or its name.

        A writer loses its changes since the last checkpoint, and will open at this one. A reader stays at it
        until `refresh`. Tables that the checkpoint has stay valid, and take its settings.
        """
        self._native.rollback(which(checkpoint))

    def refresh(self) -> bool:
        """Moves a read-only store to the writer's last checkpoint, and says whether that was a new one."""
        return self._native.refresh()

    def drop_checkpoint(self, checkpoint: Which) -> None:
        """Deletes a checkpoint.

        The head, which the store opens at, goes only if the disk has no room for the next checkpoint beside
        it. That is then taken at once.
        """
        self._native.drop_checkpoint(which(checkpoint))

    def copy_checkpoint(self, path: str | os.PathLike[str], checkpoint: Which | None = None) -> None:
        """Makes a new store at `path` that holds only this checkpoint, or else the current one."""
        self._native.copy_checkpoint(arguments.path(path), "" if checkpoint is None else which(checkpoint))

    def compact(self) -> None:
        """Frees all the disk space that no checkpoint needs. It first checkpoints any changes."""
        self._native.compact()

    def close(self, *, save: bool = True) -> None:
        """Flushes, and frees the tables. With a path and `save`, it first checkpoints any changes.

        If that checkpoint fails, the store stays open. Closing again does nothing. A store on servers only
        disconnects.
        """
        self._native.close() if save else self._native.abandon()


def _abandon(store: Store) -> None:
    with suppress(Error):  # It may be closed already.
        if store.path and not store.servers and store.stats()["changed"]:
            lost = f"the changes to {store.path} since its last checkpoint"
            print(f"recore: after an exception, {lost} were not saved", file=sys.stderr)
    store.close(save=False)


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
    follow: float | None = None,
) -> Store:
    """Opens a store. It lives until it is closed, or nothing refers to it or its tables.

    Args:
        path: The directory of its checkpoints and cold rows. Without one, it is new, and in memory only.
        threads: The most that one call uses; the number of cores unless given.
        memory: A budget for rows, optimizer state and index, in bytes or as text like "8GiB". With a path,
            rows beyond it stay on disk. Without, a call that would pass it raises `OutOfMemoryError`.
        read_only: Any number of readers may have a directory open, beside one writer.
        create: Whether a writer makes the store if there is none.
        name: For `find`; a fresh one unless given.
        checkpoint: Where to open, in place of the head. That deletes no later checkpoint.
        keep: How many of the newest checkpoints stay, besides named ones: 2 at first, and remembered.
        index: Where the index of cold rows is kept: "ssd" if the keys alone would pass the budget.
        follow: Seconds between a reader's looks for a new checkpoint: 1 unless given, and 0 for none.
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
        "follow": None if follow is None else arguments.number("follow", follow),
    }
    try:
        store = Store(_native.Store.open(to_json("options", options)))
    except NotFoundError as cause:
        raise (NoStoreError(str(cause)) if str(cause).startswith("there is no store") else cause) from None
    if path is not None:
        for fallback in store.stats()["fallbacks"]:
            warnings.warn(fallback, RuntimeWarning, stacklevel=2)
        _exit.abandon_on_failure(store, _abandon)
    return store


def find(name: str = "default") -> Store:
    """The store that is open in this process under `name`, whether Python or C opened it.

    If none has yet been named "default", that one is opened now: in memory, unless `RECORE_STORE` holds a
    directory, servers' addresses, or a JSON object of `open`'s or `connect`'s options. It stays open until
    the process exits, when one with a directory takes a checkpoint.
    """
    return Store(_native.Store.find(arguments.name(name)))
