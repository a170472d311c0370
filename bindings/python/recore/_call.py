"""Calls that serve several tables at once, or run in the background."""

from __future__ import annotations

from typing import Any, Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from . import _arguments as arguments
from . import _native
from ._arguments import ArrayLike, Floats
from ._errors import InvalidArgumentError
from ._future import Future
from ._trace import run_profiled

Mode = Literal["sum", "mean"]
Missing = Literal["initial", "zeros"]
T = TypeVar("T")

POOLINGS = {"sum": 0, "mean": 1}


class _Table(Protocol):
    """What a call needs of a `recore.Table`."""

    _native: _native.Table
    width: int

    @property
    def state_width(self) -> int: ...


class _Keys:
    """A part's keys and bags, checked before anything is added to the call."""

    __slots__ = ("ids", "offsets", "padding", "pooling", "rows", "weights")

    def __init__(
        self,
        keys: ArrayLike,
        offsets: ArrayLike | None,
        weights: ArrayLike | None,
        mode: Mode,
        padding: int | str | None,
    ) -> None:
        if not isinstance(mode, str) or mode not in POOLINGS:
            raise InvalidArgumentError(f'mode must be "sum" or "mean"; got {mode!r}')
        self.ids = arguments.keys(keys)
        self.offsets = None if offsets is None else arguments.offsets(offsets)
        self.weights = None if weights is None else arguments.packed("weights", weights, self.ids.shape)
        self.pooling = POOLINGS[mode]
        self.padding = None if padding is None else arguments.key_or_string(padding, "padding")
        self.rows = len(self.ids) if self.offsets is None else len(self.offsets) - 1


class Call:
    """One call on any number of a store's tables.

    Add parts of one kind (reads and pools count as one), then `run` or `start` it. The methods take the
    table, then the arguments of the `Table` method of that name. `read` and `pool` return arrays that are
    filled when the call runs. All parts for a table make one step, and if any is refused nothing changes.

        call = recore.Call()
        users, items = call.read(user_table, user_ids), call.pool(item_table, item_ids, offsets)
        call.run()
    """

    __slots__ = ("_name", "_native")

    def __init__(self) -> None:
        self._native, self._name = _native.Call(), "call"

    def _add(
        self, kind: str, table: _Table, keys: _Keys, matrix: Floats, missing: Missing = "initial"
    ) -> None:
        if missing not in ("initial", "zeros"):
            raise InvalidArgumentError(f'missing must be "initial" or "zeros"; got {missing!r}')
        native, self._name = self._native, "pool" if kind == "read" and keys.offsets is not None else kind
        native.add(kind, table._native, keys.ids, matrix)
        if keys.offsets is not None:
            native.set_bags(keys.offsets, keys.pooling)
        if keys.weights is not None:
            native.set_weights(keys.weights)
        if keys.padding is not None:
            native.set_padding(keys.padding)
        if missing == "zeros":
            native.set_missing_zeros()

    def _add_read(self, table: _Table, keys: _Keys, out: ArrayLike | None, missing: Missing) -> Floats:
        rows = arguments.out(out, (keys.rows, table.width))
        self._add("read", table, keys, rows, missing)
        return rows

    def read(
        self,
        table: _Table,
        keys: ArrayLike,
        out: ArrayLike | None = None,
        *,
        missing: Missing = "initial",
        padding: int | str | None = None,
        state: bool = False,
        found: bool = False,
    ) -> Any:
        """Adds a `Table.read`."""
        part = _Keys(keys, None, None, "sum", padding)
        rows = self._add_read(table, part, out, missing)
        results: list[NDArray[Any]] = [rows]
        if state:
            results.append(np.empty((part.rows, table.state_width), np.float32))
            self._native.set_state_out(results[-1])
        if found:
            results.append(np.empty(part.rows, np.bool_))
            self._native.set_found(results[-1])
        return tuple(results) if state or found else rows

    def pool(
        self,
        table: _Table,
        keys: ArrayLike,
        offsets: ArrayLike,
        weights: ArrayLike | None = None,
        mode: Mode = "sum",
        *,
        out: ArrayLike | None = None,
        missing: Missing = "initial",
        padding: int | str | None = None,
    ) -> Floats:
        """Adds a `Table.pool`."""
        if offsets is None:
            raise InvalidArgumentError("a pooled read needs offsets")
        return self._add_read(table, _Keys(keys, offsets, weights, mode, padding), out, missing)

    def write(self, table: _Table, keys: ArrayLike, rows: ArrayLike, state: ArrayLike | None = None) -> None:
        """Adds a `Table.write`."""
        part = _Keys(keys, None, None, "sum", None)
        given = None if state is None else arguments.packed("state", state, (part.rows, table.state_width))
        self._add("write", table, part, arguments.rows("rows", rows, (part.rows, table.width)))
        if given is not None:
            self._native.set_state_in(given)

    def update(
        self,
        table: _Table,
        keys: ArrayLike,
        grads: ArrayLike,
        offsets: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        mode: Mode = "sum",
        *,
        padding: int | str | None = None,
    ) -> None:
        """Adds a `Table.update`."""
        part = _Keys(keys, offsets, weights, mode, padding)
        self._add("update", table, part, arguments.rows("grads", grads, (part.rows, table.width)))

    def accumulate(
        self,
        table: _Table,
        keys: ArrayLike,
        grads: ArrayLike,
        offsets: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        mode: Mode = "sum",
        *,
        padding: int | str | None = None,
    ) -> None:
        """Adds a `Table.accumulate`."""
        part = _Keys(keys, offsets, weights, mode, padding)
        self._add("accumulate", table, part, arguments.rows("grads", grads, (part.rows, table.width)))

    def run(self) -> None:
        """Runs the call."""
        run_profiled(self._name, self._native.run)

    def start(self) -> Future[None]:
        """Copies the inputs and runs the call in the background, in order with the store's other calls."""
        return self._start(None)

    def _start(self, value: T) -> Future[T]:
        return Future(self._native.start(), value)
