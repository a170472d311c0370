"""A table as one NumPy array, for `get_weights` and `set_weights`.

It is Keras's matrix if that can hold the table, and else a record for each row. A table that is not carried
is the text of its reference.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import recore
from recore import _adapters as adapters
from recore._settings import decode, encode

from .._autodiff.anchors import Anchors, size_of
from .._ops.library import ops
from . import copies, loads, references, rollback
from .retention import Lease

#: A larger matrix is made only for a table that has at least a quarter of its rows.
MATRIX_BYTES = 1 << 30


class TableArray(np.ndarray[Any, Any]):
    """An array that remembers where it came from. A plain copy of it loads the same rows."""

    #: The table's "init" and "keys", and its "client" and "writers".
    source: Mapping[str, Any]
    leases: list[Lease]

    def __array_finalize__(self, parent: Any) -> None:
        self.source, self.leases = getattr(parent, "source", {}), getattr(parent, "leases", [])

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """What is computed from it is plain."""
        return np.asarray(array)[()]

    def _keep_checkpoints(self) -> None:
        for lease in self.leases:
            lease.keep()

    def __array_function__(self, function: Any, types: Any, args: Any, named: Any) -> Any:
        self._keep_checkpoints()  # Such as `np.save`.
        return super().__array_function__(function, types, args, named)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._keep_checkpoints()
        return np.asarray(self).__reduce_ex__(protocol)


def records(keys: Any, rows: NDArray[np.float32], title: str = "values") -> NDArray[Any]:
    array = np.empty(len(keys), [("key", np.int64), ((title, "row"), np.float32, rows.shape[1:])])
    array["key"], array["row"] = keys, rows
    return array


def keys_and_rows(value: Any, width: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Of records, or of a matrix, whose row `i` is that of key `i`."""
    array = np.asarray(value)
    has_keys = array.dtype.names == ("key", "row") and array.ndim == 1 and array["key"].dtype == np.int64
    rows = array["row"] if has_keys else array
    if rows.shape[1:] != (width,) or not np.can_cast(rows.dtype, np.float32, "same_kind"):
        raise recore.InvalidArgumentError(
            f"the table takes rows of {width} numbers, but got {rows.dtype} of shape {rows.shape}"
        )
    keys = np.ascontiguousarray(array["key"]) if has_keys else np.arange(len(rows), dtype=np.int64)
    if has_keys and len(np.unique(keys)) < len(keys):
        raise recore.InvalidArgumentError("the table's rows must have distinct keys")
    return keys, np.ascontiguousarray(rows, np.float32)


def array_of(owner: Anchors, weight: Any) -> TableArray:
    owner.finish_step()
    copies.check_not_stale(weight)
    table, size = owner.table, size_of(weight)
    if not owner.carries_rows:
        with references.scope(is_in_memory=True) as save:
            values = np.array([references.reference_to(table).encode()]).view(TableArray)
            values.leases = save.leases
        return values
    source = {**table._info(), "init": encode("init", table.init, recore.Init)}
    keys = adapters.sorted_keys(table)
    is_small = 4 * size * table.width <= MATRIX_BYTES or size <= 4 * len(keys)
    # A matrix does not say which rows exist, and these settings depend on that.
    drops_rows = table.admit_after > 1 or table.ttl_steps or table.max_rows
    if size and is_small and not drops_rows and ((keys >= 0) & (keys < size)).all():
        values = _exact_rows(table, np.arange(size)).view(TableArray)
    else:
        # Keys without a row read from the initializer, and a field's title is kept by `np.save`.
        values = records(keys, _exact_rows(table, keys), json.dumps(source["init"])).view(TableArray)
    values.source = source | {"keys": keys}
    return values


def _exact_rows(table: recore.Table, keys: NDArray[np.int64]) -> NDArray[np.float32]:
    """A read with state is never rounded on its way from a server."""
    rows = np.empty((len(keys), table.width), np.float32)
    for batch in adapters.batches(table, len(keys)):
        table.read(keys[batch], rows[batch], state=True)
    return rows


def load(owner: Anchors, weight: Any, value: Any, is_initial: bool = False) -> None:
    """Replaces the table's rows. As in Keras, the optimizer's state stays."""
    array, table = np.asarray(value), owner.table
    if array.dtype.kind == "U" and array.size == 1:
        rollback.load(owner, weight, references.Reference.decode(array.item()))
        return
    keys, rows = keys_and_rows(array, table.width)
    source, size = dict(getattr(value, "source", {})), size_of(weight)
    if array.dtype.names:
        source |= {"init": _init_in(array)}
    elif not len(rows):
        if owner.carries_rows and len(table):
            raise recore.InvalidArgumentError("the array for a table's weight is empty, so it holds no table")
        return
    elif size not in (0, len(rows)):
        raise recore.InvalidArgumentError(
            f"the matrix has {len(rows)} rows, but the layer has input_dim={size}"
        )
    adapters.check_max_rows(table, len(rows))

    def check() -> None:
        if is_initial and table.steps and len(table):
            loads.check_may_erase(
                f"the rows that table {table.name!r} has been trained to, for those of weights="
            )
        check_other_writers(owner, source, len(source.get("keys", keys)))

    with loads.scope() as load:
        load.add_once(loads.Change(owner, lambda: replace_rows(owner, keys, rows, source), check))


def check_other_writers(owner: Anchors, saved: Mapping[str, Any], rows: int) -> None:
    """For a save that carries that many of the table's rows."""
    table = owner.table
    matches_save = (saved.get("optimizer_steps"), rows) == (table._info()["optimizer_steps"], len(table))
    loads.check_other_writers(owner, table, saved, matches_save)


def _init_in(array: Any) -> Any:
    try:
        return encode("init", decode(json.loads(array.dtype.fields["row"][2])), recore.Init)
    except (IndexError, ValueError, TypeError, KeyError, AttributeError):
        return None  # The user made these records.


def replace_rows(owner: Anchors, keys: Any, rows: Any, source: Mapping[str, Any]) -> None:
    table, init = owner.table, source.get("init")
    if init is not None and decode(dict(init)) != table.init:
        table.configure(init=decode(dict(init)))
    # A row that a matrix has only as its initial one stays if it has optimizer state to keep.
    staying = keys if table.state_width else source.get("keys", keys)
    others = np.setdiff1d(adapters.sorted_keys(table), staying, assume_unique=True)
    for batch in adapters.batches(table, len(others)):
        table.delete(others[batch])
    ops.recore_assign(owner.handle, keys, rows)
