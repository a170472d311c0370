"""Listeners and connections."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _arguments as arguments
from .. import _native
from .._arguments import ArrayLike
from .._errors import InvalidArgumentError
from .._future import Future, wait_interruptibly
from ._region import Closing, Region


class Listener(Closing):
    """Takes connections at its `address`, "HOST:PORT"."""

    def __init__(self, native: _native.Listener) -> None:
        self._native = native
        self.address = native.address()

    def accept(self, timeout: float | None = None) -> Connection:
        """The next connection that has proved its token; TimeoutError after `timeout` seconds."""
        return Connection(wait_interruptibly(timeout, self._native.accept))

    def close(self) -> None:
        """Stops listening. Accepted connections stay."""
        self._native.close()


class Connection(Closing):
    """Joins two endpoints. Either side may start transfers and send messages, from any threads.

    Attributes:
        transport: "shm", "rdma" or "tcp".
    """

    def __init__(self, native: _native.Connection) -> None:
        self._native = native
        self.transport: str = self.info()["transport"]

    def info(self) -> dict[str, Any]:
        """`transport`, `peer`, `passed_over` (why not each better one), `rdma`, and `error` once it ends."""
        return dict(json.loads(self._native.info()))

    def read(
        self,
        local: Region,
        descriptor: bytes,
        *,
        local_offset: ArrayLike = 0,
        remote_offset: ArrayLike = 0,
        size: ArrayLike | None = None,
    ) -> Future[None]:
        """Starts copying from the peer's region into `local`. Transfers, and a batch's pieces, have no order.

        Offsets and `size` count bytes. Each is a number, or for a batch an array with one for each piece.
        Without a `size`, it takes the peer's region from `remote_offset` to its end.
        """
        if size is None:
            size = _rest(descriptor_size(descriptor), "remote_offset", remote_offset)
        return self._start(False, local, descriptor, local_offset, remote_offset, size)

    def write(
        self,
        local: Region,
        descriptor: bytes,
        *,
        local_offset: ArrayLike = 0,
        remote_offset: ArrayLike = 0,
        size: ArrayLike | None = None,
    ) -> Future[None]:
        """As `read`, but to the peer's region. Without a `size`, it takes `local` from `local_offset` on."""
        if size is None:
            size = _rest(_region(local).size, "local_offset", local_offset)
        return self._start(True, local, descriptor, local_offset, remote_offset, size)

    def _start(self, is_write: bool, local: Region, descriptor: bytes, *numbers: ArrayLike) -> Future[None]:
        region, descriptor = _region(local)._native, _bytes("descriptor", descriptor)
        started = self._native.transfer(is_write, region, descriptor, _pieces(numbers))
        # Dropping the connection would end the transfer, and dropping the region would wait for it.
        return Future(started, None, keep_alive=(self, local))

    def send(self, message: bytes, timeout: float | None = None) -> None:
        """Queues up to 4 MiB. While the peer leaves 8 MiB unreceived, it waits for up to `timeout`."""
        message = _bytes("message", message)
        wait_interruptibly(timeout, lambda seconds: self._native.send(message, seconds))

    def receive(self, timeout: float | None = None) -> bytes:
        """The next message; TimeoutError after `timeout` seconds."""
        return wait_interruptibly(timeout, self._native.receive)

    def close(self) -> None:
        """Lets the messages that were sent arrive. Then it ends the connection, and its transfers."""
        self._native.close()


def descriptor_size(descriptor: bytes) -> int:
    """The bytes of the region that a descriptor describes."""
    return _native.Region.size_in(_bytes("descriptor", descriptor))


def _region(local: Region) -> Region:
    if not isinstance(local, Region):
        raise InvalidArgumentError(f"local must be a Region, from an endpoint; got {type(local).__name__}")
    return local


def _bytes(what: str, value: bytes) -> bytes:
    try:
        return value if isinstance(value, bytes) else memoryview(value).tobytes()
    except TypeError:
        raise InvalidArgumentError(f"{what} must be bytes; got {type(value).__name__}") from None


def _rest(size: int, what: str, offset: ArrayLike) -> int:
    if np.ndim(offset):
        raise InvalidArgumentError("a batch needs a size")
    return size - arguments.integer(what, offset, 0, size)


def _pieces(numbers: tuple[ArrayLike, ...]) -> NDArray[np.uint64]:
    if all(type(number) is int and 0 <= number < 2**64 for number in numbers):
        return np.array(numbers, np.uint64)
    try:
        columns = np.broadcast_arrays(*map(np.atleast_1d, numbers))
    except (TypeError, ValueError):
        raise InvalidArgumentError("the offsets and sizes of a batch must have one length") from None
    if any(it.ndim != 1 or (it.size and (it.dtype.kind not in "iu" or it.min() < 0)) for it in columns):
        raise InvalidArgumentError("offsets and sizes must be integers from 0 up, or lists of them")
    return np.concatenate([column.astype(np.uint64) for column in columns])
