"""A table: rows of one width under 64-bit keys."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from . import _arguments as arguments
from . import _native
from ._arguments import ArrayLike, Floats
from ._call import Call, Future, Missing, Mode
from ._errors import InvalidArgumentError
from ._settings import Init, Optimizer, decode_settings, encode_settings

if TYPE_CHECKING:
    from ._store import Store

_SCAN_BYTES = 4 << 20
_SCAN_ROWS = 32 << 10


T = TypeVar("T")


class _Setting(Generic[T]):
    """One of a table's settings. It is never cached, since another handle may change it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, table: Table | None, owner: type) -> T:
        return self if table is None else table._settings()[self._name]  # type: ignore[return-value]

    def __set__(self, table: Table, value: T) -> None:
        raise AttributeError(f"to change a table's {self._name}, call table.configure({self._name}=...)")


class Table:
    """Rows of one width under 64-bit keys. Get one from `Store.create_table` or `Store.table`.

    Keys may be of any integer type; signed -1 and unsigned 2**64 - 1 are one key. Arrays may be NumPy's,
    lists, or anything with DLPack or the buffer protocol. Any number of threads may use a table at once,
    and calls release the GIL. A call that is refused changes nothing.

    Attributes:
        store: The store that holds it.
        name: Its name there.
        width: The floats in a row.
        optimizer, init, nonfinite, dtype, admit_after, admit_keys, ttl_steps, max_rows, evict: Its settings
            as they are now, with the seed filled in. `configure` changes them.
    """

    optimizer = _Setting[Optimizer]()
    init = _Setting[Init]()
    nonfinite = _Setting[Literal["refuse", "skip", "allow"]]()
    dtype = _Setting[Literal["f32", "f16", "bf16", "int8"]]()
    admit_after = _Setting[int]()
    admit_keys = _Setting[int]()
    ttl_steps = _Setting[int | None]()
    max_rows = _Setting[int | None]()
    evict = _Setting[Literal["lru", "lfu"]]()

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

    def __contains__(self, key: int) -> bool:
        return bool(self.contains([key])[0])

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
        padding: int | None = None,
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
        padding: int | None = None,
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
        padding: int | None = None,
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
        padding: int | None = None,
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
        padding: int | None = None,
    ) -> None:
        """As `update`, but only keeps a copy of the gradients, for `step`."""
        call = Call()
        call.accumulate(self, keys, grads, offsets, weights, mode, padding=padding)
        call.run()

    def step(self) -> None:
        """Takes one step with all that `accumulate` has gathered. A refused step keeps the gradients."""
        self.store.step([self])

    def discard(self) -> None:
        """Drops what `accumulate` has gathered."""
        _native.Tables([self._native]).discard()

    def scale_gradients(self, factor: float) -> None:
        """Multiplies what `accumulate` has gathered so far."""
        _native.Tables([self._native]).scale_gradients(arguments.number("factor", factor))

    def gradients(self) -> tuple[NDArray[np.int64], Floats, NDArray[np.uint32]]:
        """What `accumulate` has gathered: the distinct keys in order, their sums, and their occurrences."""
        most = self.stats()["pending_keys"]
        keys, counts = np.empty(most, np.int64), np.empty(most, np.uint32)
        grads = np.empty((most, self.width), np.float32)
        count = self._native.gradients(keys, counts, grads)
        return keys[:count], grads[:count], counts[:count]

    def gradient_norm(self, order: float = 2.0) -> float:
        """The norm of what `accumulate` has gathered, with equal keys summed. NaN if any is not finite."""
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
        padding: int | None = None,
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
        """Deletes every row and gathered gradient, and returns their memory. The step count stays."""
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
