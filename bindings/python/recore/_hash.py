"""The keys of string ids."""

import sys
from collections.abc import Iterable
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._errors import InvalidArgumentError

#: So many at a time are turned into Python's strings.
_BATCH = 1 << 16


@overload
def hash(strings: str | bytes) -> int: ...


@overload
def hash(strings: Any) -> NDArray[np.int64]: ...


def hash(strings: Any) -> Any:
    """The keys that strings stand for, for ever: XXH3-64 of their UTF-8 bytes with seed 0, as int64.

    It takes a list, a NumPy array, or a column of Arrow, pandas or Polars, and gives an array of that shape.
    One string gives one integer. Bytes are hashed as they are, and a null is an error.
    """
    if isinstance(strings, str | bytes):
        return int(hash([strings])[0])
    if (stream := _arrow_stream(strings)) is not None:
        keys = np.empty(len(strings), np.int64)
        _native.hash_arrow(stream, keys)
        return keys
    if type(strings) is list and not (strings and isinstance(strings[0], list | tuple | np.ndarray)):
        _native.hash(strings, 0, keys := np.empty(len(strings), np.int64))
        return keys
    array = strings if isinstance(strings, np.ndarray) else np.asarray(strings, object)
    if array.ndim == 0 and isinstance(array.item(), Iterable) and not isinstance(array.item(), str | bytes):
        raise InvalidArgumentError(f"the ids are a {type(strings).__name__}; make a list of them")
    if np.ma.is_masked(array):
        raise InvalidArgumentError("some ids are masked, and a null has no key")
    flat, keys = np.asarray(array).reshape(-1), np.empty(array.size, np.int64)
    for start in range(0, len(flat), _BATCH):
        _native.hash(flat[start : start + _BATCH].tolist(), start, keys[start : start + _BATCH])
    return keys.reshape(array.shape)


def _arrow_stream(column: Any) -> object:
    """None, unless the column's strings are in Arrow's layout already."""
    if (pandas := sys.modules.get("pandas")) and isinstance(column, pandas.Series | pandas.Index):
        column = column.array
    if pandas and isinstance(column, pandas.arrays.ArrowExtensionArray):
        column = column.__arrow_array__()
    if (pyarrow := sys.modules.get("pyarrow")) and isinstance(column, pyarrow.Array):
        column = pyarrow.chunked_array([column])
    is_column = hasattr(column, "__arrow_c_stream__") and len(getattr(column, "shape", "1")) == 1
    return column.__arrow_c_stream__() if is_column and hasattr(column, "__len__") else None


def are_strings(ids: Any) -> bool:
    """Whether the first is one. It converts no other."""
    if type(ids) in (list, tuple):
        return bool(ids) and isinstance(ids[0], str | bytes)
    if hasattr(ids, "__arrow_c_stream__") or hasattr(ids, "__arrow_c_array__"):
        ids = np.asarray(ids[:1]) if hasattr(ids, "__getitem__") else ids
    if not isinstance(ids, np.ndarray):
        return False
    return ids.dtype.kind in "SUT" or (ids.dtype.kind == "O" and isinstance(next(ids.flat, 0), str | bytes))
