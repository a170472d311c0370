"""A store and its tables, which refer to each other."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Literal, NoReturn, overload

import numpy as np
from numpy.typing import NDArray

from . import _arguments as arguments
from . import _exit, _native
from ._arguments import ArrayLike, Floats
from ._call import Call, Missing, Mode
from ._checkpoint import Checkpoint, Which, label, which
from ._errors import Error, InvalidArgumentError
from ._future import Future
from ._settings import (
    SETTINGS,
    Init,
    Optimizer,
    TableSettings,
    check_keywords,
    decode_settings,
    encode_settings,
)
from ._trace import run_profiled

_SCAN_BYTES = 4 << 20
_SCAN_ROWS = 32 << 10


class Store:
    """Named tables. Get one from `recore.open`, `recore.connect` or `recore.follow`.

    Leaving a `with` block closes it: with a checkpoint, unless an exception other than `sys.exit(0)` is
    leaving too. One that is never closed is saved once nothing refers to it, or else at exit, unless an
    exception ends the program.

    Attributes:
        name: What `recore.find`, framework ops and C code in this process know it by.
        path: Its directory, or None if it has none. On servers, it is shard 0's, on that host.
        servers: Their addresses, or only their cluster's URL. None if it is embedded.
    """

    def __init__(self, native: _native.Store) -> None:
        self._native = native
        _exit.watch_child()
        stats = self.stats()
        self.name: str = stats["name"]
        self.path: str | None = stats.get("path")
        addresses = [shard["address"] for shard in stats.get("shards", [])]
        self.servers: list[str] | None = [stats["url"]] if "url" in stats else addresses or None

    def __repr__(self) -> str:
        if self.servers:
            return f"Store({self.name!r}, servers={self.servers!r})"
        return f"Store({self.name!r})" if self.path is None else f"Store({self.name!r}, path={self.path!r})"

    def __reduce__(self) -> NoReturn:
        raise InvalidArgumentError("a store cannot be pickled or copied; use checkpoint() or scan()")

    def __enter__(self) -> Store:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close() if _exit.is_success(error) else abandon(self)

    def create_table(
        self,
        name: str,
        width: int,
        optimizer: Optimizer | None = None,
        init: Init | None = None,
        *positional: Any,
        exist_ok: bool = False,
        dense_keys: int | None = None,
        **settings: Any,
    ) -> Table:
        """Makes an empty table, which grows as keys are written or trained.

        Args:
            optimizer: Unless given, that of the PyTorch optimizer that steps it, and until then `SGD()`.
            init: What a key reads as before it has a row. Unless given, that of the first PyTorch layer
                to get the table while it is empty, and until then `Zeros()`.
            exist_ok: Return the table of that name, if it has this width, and has these settings or was made
                with them.
            dense_keys: A hint that most ids from 0 up to this will have rows. Those then need no index, which
                saves time and memory. It is no limit, and changes no result.

        The other settings, in order:
            dtype: How values are held: "f32" (the default), "f16", "bf16", or "int8", which cannot be
                trained. Calls always give and take float32.
            admit_after: A step gives a key a row on this occurrence of it. Earlier gradients are dropped.
            ttl_steps: A row is deleted once this many steps have gone by since it was written or trained.
            max_rows, evict: Rows beyond this many are deleted: those written or trained least recently
                ("lru", the default) or least often ("lfu").
            nonfinite: A NaN or infinite gradient makes the call "refuse" (the default), makes the table
                "skip" that whole step, or is applied: "allow".
            admit_keys: For `admit_after`, about how many recent keys without a row are counted: 500,000.
        """
        check_keywords(settings, SETTINGS)
        values = (optimizer, init, *positional)
        given = dict(**dict(zip(list(SETTINGS)[: len(values)], values, strict=True)), **settings)
        defaults = {name: it.default for name, it in SETTINGS.items()}
        encoded = encode_settings({**defaults, **given, "dense_keys": dense_keys})
        width = arguments.integer("width", width, 1, 65536)
        native = self._native.create_table(arguments.name(name), width, encoded, bool(exist_ok))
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
        run_profiled("step", _native.Tables([table._native for table in tables]).step)

    def flush(self) -> None:
        """Waits for all asynchronous calls and checkpoints, and raises the first error that no future has.

        If there is none, it finishes any call that reached only some of the servers.
        """
        self._native.flush()

    @property
    def lag(self) -> float | None:
        """A follower has every change that is older than this many seconds. Other stores have None."""
        lag: float | None = self.stats().get("follower", {}).get("lag")
        return lag

    def stats(self) -> dict[str, Any]:
        """`name`, `threads`, `kernels`, `memory` (the budget), `rows`, `bytes`, `background_error`, `tables`.

        With a path, also `path`, `read_only`, `checkpoint` (the id that it was last equal to), `changed`,
        `disk_bytes`, `written_bytes`, `hits`, `misses`, `fallbacks` and `log`. A follower has `follower`,
        and a frozen file `frozen`.
        On servers, the counts are totals, and `shards` has each one's own, with its `address` and
        `transport`. If it has caches on a GPU, `caches` lists their stats.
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
        """Moves a read-only store to the writer's last checkpoint, and says whether that was a new one.

        A follower waits until it has all its source's changes, and says whether any came since the last call.
        """
        return self._native.refresh()

    def drop_checkpoint(self, checkpoint: Which) -> None:
        """Deletes a checkpoint.

        The head, which the store opens at, goes only if the disk has no room for the next checkpoint beside
        it. That is then taken at once.
        """
        self._native.drop_checkpoint(which(checkpoint))

    def copy_checkpoint(self, path: str | os.PathLike[str], checkpoint: Which | None = None) -> None:
        """Makes a new store at `path` that holds only this checkpoint, or else the current one.

        At an `s3://` URL, it replaces this store's earlier copy, and uploads only the files that are new.
        """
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


class Table(TableSettings):
    """Rows of one width under 64-bit keys. Get one from `Store.create_table` or `Store.table`.

    Keys may be of any integer type; signed -1 and unsigned 2**64 - 1 are one key. Strings stand for their
    `recore.hash`. Arrays may be NumPy's, lists, or anything with DLPack or the buffer protocol. Any number
    of threads may use a table at once, and calls release the GIL. A call that is refused changes nothing.

    Attributes:
        store: The store that holds it.
        name: Its name there.
        width: The floats in a row.

    Each setting of `Store.create_table` is an attribute too, with its current value and the seed filled in.
    `configure` changes them.
    """

    def __init__(self, store: Store, name: str, native: _native.Table) -> None:
        self._native = native
        self.store = store
        self.name = name
        self.width = native.width()

    def __repr__(self) -> str:
        return f"Table({self.name!r}, {self.width}, optimizer={self.optimizer}, init={self.init})"

    def __reduce__(self) -> NoReturn:
        raise InvalidArgumentError("a table cannot be pickled or copied; save its rows with scan()")

    def __len__(self) -> int:
        """The number of keys that have a row."""
        return self._native.len()

    def __bool__(self) -> bool:
        return True

    def __contains__(self, key: int | str) -> bool:
        return bool(self.contains([key])[0])

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """A scan, as Arrow's stream of batches with the columns `key` and `row`."""
        return self._native.arrow_stream()

    def _settings(self) -> dict[str, Any]:
        return decode_settings(self._native.settings())

    def _info(self) -> dict[str, Any]:
        return dict(json.loads(self._native.info()))

    def configure(self, **settings: Any) -> None:
        """Changes any of `Store.create_table`'s settings, or `lr`, the base rate. Rows and handles stay.

        Optimizer state that the new optimizer cannot use starts afresh. With `optimizer=None`, the table
        takes a framework's from now on. A change to `dtype`, to the kind of state, or to whether there is a
        `ttl_steps` or `max_rows`, copies every row, and the store's other calls wait for that.
        """
        self._native.configure(encode_settings(settings))

    @property
    def dense_keys(self) -> int | None:
        """As given to `create_table` or `configure`, or the size of its largest layer."""
        return self._info()["dense_keys"] or None

    @property
    def state_width(self) -> int:
        """The floats in a row's optimizer state."""
        return self._native.state_width()

    @property
    def lr(self) -> float:
        """The learning rate now. A call keeps the one that was set when it was made.

        Setting it sets the base rate, which checkpoints keep, and stops the table following a schedule.
        """
        return self._native.lr()

    @lr.setter
    def lr(self, lr: float) -> None:
        self._native.set_lr(arguments.number("lr", lr))

    @property
    def steps(self) -> int:
        """The steps taken, which Adam, `lr_decay` and `ttl_steps` use. Set it before you restore rows."""
        return self._native.steps()

    @steps.setter
    def steps(self, steps: int) -> None:
        self._native.set_steps(arguments.integer("steps", steps, 0, 2**63 - 1))

    def stats(self) -> dict[str, int]:
        """`rows`, `rows_in_memory`, `bytes`, `cold_bytes`, `steps`, `skipped_steps` and `pending_keys`.

        Also what was dropped: `expired_rows` by `ttl_steps`, `evicted_rows` by `max_rows`, and
        `unadmitted_keys`, the occurrences whose gradients came before `admit_after` gave them a row.
        """
        return dict(json.loads(self._native.stats()))

    @overload
    def read(
        self,
        keys: ArrayLike,
        out: ArrayLike | None = None,
        *,
        missing: Missing = "initial",
        padding: int | str | None = None,
        state: Literal[False] = False,
        found: Literal[False] = False,
    ) -> Floats: ...

    @overload
    def read(
        self,
        keys: ArrayLike,
        out: ArrayLike | None = None,
        *,
        missing: Missing = "initial",
        padding: int | str | None = None,
        state: bool = False,
        found: bool = False,
    ) -> tuple[NDArray[Any], ...]: ...

    def read(self, keys: ArrayLike, out: ArrayLike | None = None, **options: Any) -> Any:
        """Returns float32 [keys, width], and never adds a row.

        Args:
            out: Where to put the rows.
            missing: What a key without a row reads as: its "initial" row, or "zeros".
            padding: A key that reads as zeros.
            state: Also return the optimizer state, as `(rows, state)`.
            found: Also return a mask of the keys that have a row, last in the tuple.
        """
        call = Call()
        result = call.read(self, keys, out, **options)
        call.run()
        return result

    def pool(
        self,
        keys: ArrayLike,
        offsets: ArrayLike,
        weights: ArrayLike | None = None,
        mode: Mode = "sum",
        *,
        out: ArrayLike | None = None,
        missing: Missing = "initial",
        padding: int | str | None = None,
    ) -> Floats:
        """Returns float32 [bags, width]. Bag `b` is `keys[offsets[b]:offsets[b + 1]]`; an empty one is zeros.

        Args:
            weights: One for each key, to multiply its row by.
            mode: The "sum" of the rows, or their "mean": that sum over the number of keys.
            padding: A key that is left out, of the mean's count too.
        """
        call = Call()
        rows = call.pool(self, keys, offsets, weights, mode, out=out, missing=missing, padding=padding)
        call.run()
        return rows

    def write(self, keys: ArrayLike, rows: ArrayLike, state: ArrayLike | None = None) -> None:
        """Sets rows; of equal keys, the last wins. Their optimizer state starts afresh unless it is given."""
        call = Call()
        call.write(self, keys, rows, state)
        call.run()

    def update(
        self,
        keys: ArrayLike,
        grads: ArrayLike,
        offsets: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        mode: Mode = "sum",
        *,
        padding: int | str | None = None,
    ) -> None:
        """Takes one step: sums the gradients of equal keys, then moves each key once, adding new ones.

        `grads` has a row for each key or, with `offsets`, for each bag of the matching `pool`.
        """
        call = Call()
        call.update(self, keys, grads, offsets, weights, mode, padding=padding)
        call.run()

    def accumulate(
        self,
        keys: ArrayLike,
        grads: ArrayLike,
        offsets: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        mode: Mode = "sum",
        *,
        padding: int | str | None = None,
    ) -> None:
        """As `update`, but only keeps a copy of the gradients, for `step`."""
        call = Call()
        call.accumulate(self, keys, grads, offsets, weights, mode, padding=padding)
        call.run()

    def step(self) -> None:
        """Takes one step with all the accumulated gradients. A refused step keeps them."""
        self.store.step([self])

    def discard(self) -> None:
        """Drops the accumulated gradients."""
        _native.Tables([self._native]).discard()

    def scale_gradients(self, factor: float) -> None:
        """Multiplies the gradients accumulated so far."""
        _native.Tables([self._native]).scale_gradients(arguments.number("factor", factor))

    def gradients(self) -> tuple[NDArray[np.int64], Floats, NDArray[np.uint32]]:
        """The accumulated gradients: the distinct keys in order, their sums, and their occurrences."""
        most = self.stats()["pending_keys"]
        keys, counts = np.empty(most, np.int64), np.empty(most, np.uint32)
        grads = np.empty((most, self.width), np.float32)
        count = self._native.gradients(keys, counts, grads)
        return keys[:count], grads[:count], counts[:count]

    def gradient_norm(self, order: float = 2.0) -> float:
        """The norm of the accumulated gradients, with equal keys summed. NaN if any is not finite."""
        return _native.Tables([self._native]).gradient_norm(arguments.number("order", order))

    def read_async(self, keys: ArrayLike, out: ArrayLike | None = None, **options: Any) -> Future[Any]:
        """`read` in the background. Leave `out` alone until the future is done."""
        call = Call()
        return call._start(call.read(self, keys, out, **options))

    def pool_async(
        self,
        keys: ArrayLike,
        offsets: ArrayLike,
        weights: ArrayLike | None = None,
        mode: Mode = "sum",
        **options: Any,
    ) -> Future[Floats]:
        """`pool` in the background."""
        call = Call()
        return call._start(call.pool(self, keys, offsets, weights, mode, **options))

    def write_async(self, keys: ArrayLike, rows: ArrayLike, state: ArrayLike | None = None) -> Future[None]:
        """`write` in the background. The arrays are copied, and later calls see the rows."""
        call = Call()
        call.write(self, keys, rows, state)
        return call.start()

    def update_async(
        self,
        keys: ArrayLike,
        grads: ArrayLike,
        offsets: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        mode: Mode = "sum",
        *,
        padding: int | str | None = None,
    ) -> Future[None]:
        """`update` in the background. The arrays are copied, and later calls see the step."""
        call = Call()
        call.update(self, keys, grads, offsets, weights, mode, padding=padding)
        return call.start()

    def prefetch(self, keys: ArrayLike) -> None:
        """Hints that these rows are wanted soon: cold ones are read in the background. No result changes."""
        self._native.prefetch(arguments.keys(keys))

    def contains(self, keys: ArrayLike) -> NDArray[np.bool_]:
        """A mask of the keys that have a row."""
        ids = arguments.keys(keys)
        found = np.empty(len(ids), np.bool_)
        self._native.contains(ids, found)
        return found

    def delete(self, keys: ArrayLike) -> int:
        """Deletes rows with their state, and returns how many there were. New rows reuse the space."""
        return self._native.delete(arguments.keys(keys))

    def clear(self) -> None:
        """Deletes every row and accumulated gradient, and returns their memory. The step count stays."""
        self._native.clear()

    def scan(
        self, batch_size: int | None = None, *, state: bool = False
    ) -> Iterator[tuple[NDArray[Any], ...]]:
        """Yields `(keys, rows)`, or `(keys, rows, state)`, in no particular order. The keys are int64.

        A key that has a row throughout comes exactly once, and one added or deleted meanwhile at most once.
        """
        state_width = self.state_width if state else 0
        default = min(_SCAN_ROWS, _SCAN_BYTES // (8 + 4 * (self.width + state_width)))
        size = arguments.integer("batch_size", default if batch_size is None else batch_size, 1, 2**31 - 1)
        size = min(size, max(len(self), 1024))
        scan = self._native.scan()
        while True:
            keys, rows = np.empty(size, np.int64), np.empty((size, self.width), np.float32)
            states = np.empty((size, state_width), np.float32)
            if not (count := scan.next(keys, rows, states)):
                return
            yield (keys[:count], rows[:count], states[:count])[: 3 if state else 2]


def abandon(store: Store) -> None:
    with suppress(Error):  # It may be closed already.
        if store.path and not store.servers and (stats := store.stats())["changed"] and not stats["log"]:
            lost = f"the changes to {store.path} since its last checkpoint"
            print(f"recore: after an exception, {lost} were not saved", file=sys.stderr)
    store.close(save=False)
