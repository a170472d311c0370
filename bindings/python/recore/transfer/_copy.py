"""Copy engines."""

from __future__ import annotations

import json
import math
from typing import Any, Literal

import numpy as np

from .. import _arguments as arguments
from .. import _native
from .._arguments import ArrayLike
from .._errors import InvalidArgumentError
from .._future import Future
from .._settings import to_json
from ._memory import Memory


def _refuse_overlap(written: list[Memory], read: list[Memory]) -> None:
    """A sweep by address. Of the arrays before each, only those that reach furthest can overlap it."""
    starts = [(memory, True) for memory in written] + [(memory, False) for memory in read]
    furthest = furthest_written = (0, "")
    for memory, is_written in sorted(starts, key=lambda start: start[0].address):
        end, other = furthest if is_written else furthest_written
        if memory.bytes and memory.address < end:
            raise InvalidArgumentError(f"{memory.what} overlaps {other}")
        reach = (memory.address + memory.bytes, memory.what)
        furthest = max(furthest, reach)
        if is_written:
            furthest_written = max(furthest_written, reach)


def _each(what: str, value: ArrayLike, *, written: bool) -> list[Memory]:
    if isinstance(value, list | tuple):
        return [Memory(f"{what}[{at}]", item, written=written) for at, item in enumerate(value)]
    return [Memory(what, value, written=written)]


def _table(value: ArrayLike, *, written: bool) -> Memory:
    table = Memory("table", value, written=written)
    if not table.shape:
        raise InvalidArgumentError("table must have at least one dimension")
    return table


class Copier:
    """A copy engine: it moves batches of bytes in the background.

    Arrays are used in place, so they must be contiguous. Leave them alone until the batch's future is
    done. The future keeps them alive, and dropping it waits for the batch.

    A GPU's copier also takes arrays with `__cuda_array_interface__`, and orders each batch on `stream`: a
    PyTorch stream, or a stream's handle as an integer. Without one, it uses the stream that the arrays name,
    which for PyTorch's tensors is the current one, or else the default stream.

    Args:
        device: "cpu", "cuda:N" or "hip:N".
        threads: The most that one batch uses. The default is the number of cores.
    """

    def __init__(self, device: str = "cpu", threads: int | None = None) -> None:
        threads = None if threads is None else arguments.integer("threads", threads, 1, 1024)
        self._native = _native.Copier(to_json("options", {"device": str(device), "threads": threads}))
        self._device = self.info()["device"]

    def __repr__(self) -> str:
        return f"<recore.transfer.Copier {self._device}>"

    def info(self) -> dict[str, Any]:
        """At least "device" and "threads"."""
        return dict(json.loads(self._native.info()))

    def copy(self, out: ArrayLike, source: ArrayLike, *, stream: Any = None) -> Future[Any]:
        """Copies the bytes of `source` to `out`, which is the result. Two lists of arrays make a batch."""
        written, read = _each("out", out, written=True), _each("source", source, written=False)
        if len(written) != len(read):
            raise InvalidArgumentError(f"out has {len(written)} arrays, but source has {len(read)}")
        blocks = []
        for to, origin in zip(written, read, strict=True):
            if to.bytes != origin.bytes:
                raise InvalidArgumentError(
                    f"{to.what} has {to.bytes} bytes, but {origin.what} has {origin.bytes}"
                )
            blocks.append((to.address, origin.address, to.bytes))
        _refuse_overlap(written, read)
        arrays = written + read
        return Future(self._native.copy(blocks, self._stream(stream, arrays), arrays), out)

    def gather(
        self, table: ArrayLike, indices: ArrayLike, out: ArrayLike | None = None, *, stream: Any = None
    ) -> Future[Any]:
        """`out[:] = table[indices]`. The result is `out`, by default a new NumPy array."""
        rows, chosen = _table(table, written=False), arguments.indices(indices)
        if out is None:
            out = np.empty((len(chosen), *rows.shape[1:]), rows.dtype)
        return Future(self._move("gather", rows, chosen, Memory("out", out, written=True), stream), out)

    def scatter(
        self, table: ArrayLike, indices: ArrayLike, rows: ArrayLike, *, stream: Any = None
    ) -> Future[None]:
        """`table[indices] = rows`. Of equal indices, the last wins."""
        target, packed = _table(table, written=True), Memory("rows", rows, written=False)
        return Future(self._move("scatter", target, arguments.indices(indices), packed, stream), None)

    def _move(
        self,
        kind: Literal["gather", "scatter"],
        table: Memory,
        indices: ArrayLike,
        packed: Memory,
        stream: Any,
    ) -> _native.Future:
        shape = (len(indices), *table.shape[1:])
        if (packed.shape, packed.dtype) != (shape, table.dtype):
            raise InvalidArgumentError(
                f"{packed.what} must be {table.dtype} of shape {shape}; "
                f"got {packed.dtype} of shape {packed.shape}"
            )
        row_bytes, arrays = math.prod(shape[1:]) * table.dtype.itemsize, [table, packed]
        whole, rows = ((memory.address, memory.bytes) for memory in arrays)
        return self._native.move_rows(
            kind, whole, row_bytes, indices, rows, self._stream(stream, arrays), arrays
        )

    def _stream(self, given: Any, arrays: list[Memory]) -> int:
        """The stream for a batch, if this copier can reach all its arrays."""
        on_device = [memory for memory in arrays if memory.on_device]
        if on_device and self._device == "cpu":
            raise InvalidArgumentError(
                f'{on_device[0].what} is on a GPU; use Copier("cuda:N") or Copier("hip:N")'
            )
        if given is None:
            named = {memory.stream for memory in on_device} - {None}
            if len(named) > 1:
                raise InvalidArgumentError(
                    "the arrays name different streams; order them on one, and pass it"
                )
            given = named.pop() if named else 0
        return arguments.integer("stream", getattr(given, "cuda_stream", given), 0, 2**64 - 1)
