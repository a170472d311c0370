"""Registered memory."""

from abc import ABC, abstractmethod
from typing import Any, NoReturn, TypeVar

from .. import _native
from .._errors import InvalidArgumentError

Self = TypeVar("Self")


class Closing(ABC):
    """Leaving a `with` block closes it."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise InvalidArgumentError(f"a {type(self).__name__} cannot be pickled or copied")


class Region(Closing):
    """Memory that an endpoint's transfers may use. Keep it: it closes once nothing refers to it.

    Attributes:
        array: What was registered, or the allocated bytes as a NumPy array.
        size: Its bytes.
        descriptor: What a peer needs in order to use it. Send it by any means, but to no one else.
    """

    def __init__(self, native: _native.Region, array: Any, size: int) -> None:
        self._native = native
        self.array = array
        self.size = size
        self.descriptor: bytes = native.descriptor()

    def close(self) -> None:
        """Waits for, or cuts off, the transfers in flight. After that none can touch its memory."""
        self._native.close()
