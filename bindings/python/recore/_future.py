"""Waiting for work that runs in the background."""

import math
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from . import _arguments as arguments
from . import _native
from ._errors import TimeoutError

T = TypeVar("T")

_SECONDS_BETWEEN_SIGNAL_CHECKS = 0.1


def wait_interruptibly(timeout: float | None, wait: Callable[[float], T]) -> T:
    """Waits a little at a time, so that Ctrl-C is seen."""
    left = math.inf if timeout is None else arguments.number("timeout", timeout)
    deadline = time.monotonic() + left
    while True:
        try:
            return wait(min(left, _SECONDS_BETWEEN_SIGNAL_CHECKS))
        except TimeoutError:
            if (left := deadline - time.monotonic()) <= 0:
                raise


class Future(Generic[T]):
    """A call that runs in the background. Dropping it does not cancel the call."""

    def __init__(self, native: _native.Future, value: T, keep_alive: object = None) -> None:
        self._native = native
        self._value = value
        self._keep_alive = keep_alive

    def result(self, timeout: float | None = None) -> T:
        """Waits, then returns the call's result or raises its error; TimeoutError after `timeout` seconds."""
        wait_interruptibly(timeout, self._native.wait)
        return self._value

    def done(self) -> bool:
        """Whether `result` would return or raise at once."""
        return self._native.done()
