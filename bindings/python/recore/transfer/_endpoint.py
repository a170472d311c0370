"""Endpoints, and the memory that they register."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, Literal, NoReturn

import numpy as np

from .. import _arguments as arguments
from .. import _native
from .._arguments import ArrayLike
from .._errors import InvalidArgumentError
from .._settings import with_tokens
from ._connection import Connection, Listener
from ._memory import Memory
from ._region import Region

Access = Literal["local", "read", "write"]

_ACCESS = ("local", "read", "write")


class _Allocation:
    """Shows NumPy a region's bytes, and keeps them mapped for as long as any view of them."""

    def __init__(self, native: _native.Region, address: int, size: int) -> None:
        self._native = native
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, False),
        }


class Endpoint:
    """Registers memory, and makes the connections through which peers reach it.

    Args:
        transport: "shm", "rdma" or "tcp"; or "auto", for the first of those that works with each peer.
        token: A secret that both sides must have.
        timeout: The seconds that connecting, or one transfer, may take before its connection ends.
        insecure: Whether, without a token, it may listen beyond loopback and take other users' processes.
        rdma: RDMA's settings, such as `{"device": "mlx5_0"}`.
    """

    def __init__(
        self,
        transport: Literal["auto", "shm", "rdma", "tcp"] = "auto",
        *,
        token: str | None = None,
        timeout: float = 30.0,
        insecure: bool = False,
        rdma: Mapping[str, Any] | None = None,
    ) -> None:
        options = {
            "transport": arguments.choice("transport", transport, "auto", "shm", "rdma", "tcp"),
            "timeout": arguments.number("timeout", timeout),
            "insecure": insecure,
            "rdma": dict(rdma or {}),
        }
        self._native = _native.Endpoint(with_tokens(options, token=token))

    def __reduce__(self) -> NoReturn:
        raise InvalidArgumentError("an endpoint cannot be pickled or copied; make one in each process")

    def info(self) -> dict[str, Any]:
        """`transport`, and either `rdma`, its devices, or `no_rdma`, what is missing."""
        return dict(json.loads(self._native.info()))

    def register(self, array: ArrayLike, access: Access = "local", *, device: str | None = None) -> Region:
        """Makes a region of a contiguous, writable array, without copying it.

        Args:
            access: Whether peers may "read" it, or also "write" it.
            device: For an array on a GPU, which only RDMA can use: "cuda:N" or "hip:N".
        """
        memory = Memory("the array", array, written=True)
        if memory.on_device != (device is not None):
            raise InvalidArgumentError('device, such as "cuda:0", is for an array on a GPU, and only for one')
        device = None if device is None else arguments.name(device)
        native = self._native.register(device, memory.address, memory.bytes, _number(access), memory)
        return Region(native, array, memory.bytes)

    def allocate(self, size: int, access: Access = "local") -> Region:
        """Makes a region of `size` zero bytes, which peers on this host reach with a plain copy."""
        size = arguments.integer("size", size, 1, 2**63 - 1)
        native, address = self._native.allocate(size, _number(access))
        return Region(native, np.asarray(_Allocation(native, address, size)), size)

    def listen(self, address: str = ":0") -> Listener:
        """Listens at "HOST:PORT", or at ":PORT" on loopback. Port 0 takes any that is free."""
        return Listener(self._native.listen(arguments.address(address)))

    def connect(self, address: str) -> Connection:
        """Connects to the listener at "HOST:PORT"."""
        return Connection(self._native.connect(arguments.address(address)))


def _number(access: Access) -> int:
    return _ACCESS.index(arguments.choice("access", access, *_ACCESS))
