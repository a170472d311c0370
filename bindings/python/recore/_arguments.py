"""Turns callers' arguments into what the library takes, copying only when type or layout demands it."""

import numbers
import operator
import os
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import _hash
from ._errors import InvalidArgumentError

#: A NumPy array, a sequence, or anything with DLPack or the buffer protocol.
ArrayLike: TypeAlias = Any
Floats: TypeAlias = NDArray[np.float32]

_FLOAT32, _INT64, _UINT64 = np.dtype(np.float32), np.dtype(np.int64), np.dtype(np.uint64)


def _array(what: str, value: ArrayLike) -> NDArray[Any]:
    if type(value) is np.ndarray:
        return value
    try:
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return np.from_dlpack(value)
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as cause:
        raise InvalidArgumentError(f"{what} cannot be read as an array in host memory: {cause}") from None


def _packed(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    flags = array.flags
    if array.dtype == dtype and flags.c_contiguous and flags.aligned:
        return array
    return np.array(array, dtype, order="C")


def _has_contiguous_rows(array: NDArray[Any]) -> bool:
    """Whether the library can use the matrix in place: packed, or a block of a wider one's columns."""
    flags = array.flags
    if array.dtype != _FLOAT32 or not flags.aligned:
        return False
    return flags.c_contiguous or (array.strides[1] == 4 and array.strides[0] >= 4 * array.shape[1])


def integer(what: str, value: Any, low: int, high: int) -> int:
    try:
        if not isinstance(value, bool) and low <= (number := operator.index(value)) <= high:
            return number
    except TypeError:
        pass
    raise InvalidArgumentError(f"{what} must be an integer from {low} to {high}; got {value!r}")


def number(what: str, value: Any) -> float:
    if isinstance(value, numbers.Real) or getattr(value, "shape", None) == ():
        return float(value)
    raise InvalidArgumentError(f"{what} must be a number; got {value!r}")


def name(value: Any, what: str = "a name") -> str:
    if isinstance(value, str) and "\0" not in value and value.encode(errors="ignore").decode() == value:
        return value
    raise InvalidArgumentError(f"{what} must be Unicode text without NUL; got {value!r}")


def address(value: Any) -> str:
    return name(value, 'an address, such as "HOST:PORT",')


def choice(what: str, value: Any, *choices: str) -> str:
    if isinstance(value, str) and value in choices:
        return value
    raise InvalidArgumentError(f"{what} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def path(value: Any) -> str:
    text = os.fsdecode(value) if isinstance(value, str | bytes | os.PathLike) else None
    if text and "\0" not in text and text.encode(errors="ignore").decode() == text:
        return text
    raise InvalidArgumentError(f"a path must be UTF-8 text that is not empty and has no NUL; got {value!r}")


def listed(what: str, items: Any) -> list[Any]:
    if isinstance(items, bytes | set | frozenset) or not isinstance(items, Iterable):
        raise InvalidArgumentError(f"{what} must be a list; got {items!r}")
    return list(items)


def source(value: Any) -> str | list[str]:
    """Where a store is. A path object is never taken for addresses."""
    if isinstance(value, str | bytes):
        return path(value)
    if isinstance(value, os.PathLike):
        return os.path.abspath(path(value))
    if isinstance(value, Iterable):
        return [address(server) for server in listed("source", value)]
    raise InvalidArgumentError(f"source must be a directory, or servers' addresses; got {value!r}")


def table_names(tables: Any) -> list[str] | None:
    if isinstance(tables, str) or not isinstance(tables, Iterable | None):
        raise InvalidArgumentError(f"tables must be a list of names; got {tables!r}")
    return None if tables is None else [name(table) for table in tables]


def row_dtype(value: Any) -> str | None:
    return None if value is None else choice("dtype", value, "f32", "f16", "bf16", "int8")


def key(value: Any, what: str = "a key") -> int:
    return integer(what, value, -(2**63), 2**64 - 1) % 2**64


def key_or_string(value: Any, what: str) -> int:
    return _hash.hash(value) % 2**64 if isinstance(value, str | bytes) else key(value, what)


def signed_key(value: Any, what: str) -> int:
    """As the int64 that frameworks take."""
    return (key_or_string(value, what) + 2**63) % 2**64 - 2**63


def _integers(what: str, array: NDArray[Any]) -> NDArray[Any]:
    if array.ndim != 1:
        raise InvalidArgumentError(f"{what} must have one dimension; got shape {array.shape}")
    if (kind := array.dtype.kind) not in "iu" and array.size:
        raise InvalidArgumentError(f"{what} must be integers; got {array.dtype}")
    return _packed(array, _UINT64 if kind == "u" else _INT64)


def keys(value: ArrayLike) -> NDArray[Any]:
    if type(value) is np.ndarray and value.dtype.kind in "iu":
        return _integers("keys", value)
    if _hash.are_strings(value) or _hash.are_strings(array := _array("keys", value)):
        return _integers("keys", np.asarray(_hash.hash(value)))
    # NumPy makes floats or objects of a list that holds both negative keys and those past 2^63.
    if array.dtype.kind in ("O" if hasattr(value, "dtype") else "Of") and array.ndim == 1:
        array = np.array([key(item) for item in value], np.uint64)
    return _integers("keys", array)


def offsets(value: ArrayLike) -> NDArray[Any]:
    array = _integers("offsets", _array("offsets", value))
    if not array.size:
        raise InvalidArgumentError("offsets is empty; it needs one entry more than there are bags")
    return array


def indices(value: ArrayLike) -> NDArray[Any]:
    return _integers("indices", _array("indices", value))


def in_place(what: str, value: ArrayLike) -> NDArray[Any]:
    """A view of the value's own bytes, never a copy."""
    try:
        array = _array(what, value if hasattr(value, "__dlpack__") else memoryview(value))
    except TypeError:
        raise InvalidArgumentError(
            f"{what} must be an array or a buffer; got {type(value).__name__}"
        ) from None
    if array.dtype.hasobject or (array is not value and array.base is None):
        raise InvalidArgumentError(f"{what} must share its memory, and hold no Python objects")
    return array


def _floats(what: str, value: ArrayLike, shape: tuple[int, ...]) -> NDArray[Any]:
    array = _array(what, value)
    if array.dtype.kind not in "fiub":
        raise InvalidArgumentError(f"{what} must be real numbers; got {array.dtype}")
    if array.shape == shape:
        return array
    if array.shape == (0,) and shape[0] == 0:
        return array.reshape(shape)
    raise InvalidArgumentError(f"{what} must have shape {shape}; got {array.shape}")


def packed(what: str, value: ArrayLike, shape: tuple[int, ...]) -> Floats:
    return _packed(_floats(what, value, shape), _FLOAT32)


def rows(what: str, value: ArrayLike, shape: tuple[int, int]) -> Floats:
    array = _floats(what, value, shape)
    return array if _has_contiguous_rows(array) else _packed(array, _FLOAT32)


def out(value: ArrayLike | None, shape: tuple[int, int]) -> Floats:
    if value is None:
        return np.empty(shape, _FLOAT32)
    array = _floats("out", value, shape)
    if isinstance(value, list | tuple) or not array.flags.writeable or not _has_contiguous_rows(array):
        raise InvalidArgumentError("out must be a writable float32 array, with each row contiguous")
    return array
