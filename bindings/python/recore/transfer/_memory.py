"""Arrays as addresses, for calls that use them in place."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _arguments as arguments
from .._arguments import ArrayLike
from .._errors import InvalidArgumentError

#: The interface forbids 0, and calls the default stream this.
_DEFAULT_STREAM = 1


def _stream_of(value: ArrayLike, interface: dict[str, Any]) -> int | None:
    """PyTorch's tensors name no stream, and are used on their device's current one."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return int(torch.cuda.current_stream(value.device).cuda_stream)
    stream: int | None = interface.get("stream")
    return 0 if stream == _DEFAULT_STREAM else stream


class Memory:
    """The address of a contiguous array, on the host or a device. `owner` keeps it alive."""

    __slots__ = ("address", "bytes", "dtype", "on_device", "owner", "shape", "stream", "what")

    def __init__(self, what: str, value: ArrayLike, *, written: bool) -> None:
        try:
            interface = getattr(value, "__cuda_array_interface__", None)
        except (TypeError, RuntimeError) as cause:
            raise InvalidArgumentError(f"{what} cannot be used as a device array: {cause}") from None
        self.what, self.on_device = what, interface is not None
        if interface is None:
            value = arguments.in_place(what, value)
            interface = value.__array_interface__
        self.owner, self.stream = value, _stream_of(value, interface)
        self.shape = tuple(interface["shape"])
        self.dtype = np.dtype(interface["typestr"]) if self.on_device else value.dtype
        self.address, read_only = interface["data"]
        self.bytes = math.prod(self.shape) * self.dtype.itemsize
        if written and read_only:
            raise InvalidArgumentError(f"{what} is read-only; give a writable copy")
        if interface.get("mask") is not None or not self._is_contiguous(interface.get("strides")):
            raise InvalidArgumentError(f"{what} must be contiguous, in C order, with no mask")

    def _is_contiguous(self, strides: Sequence[int] | None) -> bool:
        if strides is None or self.bytes == 0:
            return True
        return all(
            length == 1 or strides[axis] == math.prod(self.shape[axis + 1 :]) * self.dtype.itemsize
            for axis, length in enumerate(self.shape)
        )
