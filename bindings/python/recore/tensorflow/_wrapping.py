"""Keras has no way for a weight to take its own gradient or hold its own values, so functions are wrapped.

Models that have no table behave as they did.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf

import recore

Function: TypeAlias = Callable[..., Any]

# AutoGraph would turn recore's errors into a StagingError.
recore.Error.ag_pass_through = True  # type: ignore[attr-defined]


def around(owner: object, *names: str) -> Callable[[Function], None]:
    """The decorated function takes the original first."""

    def replace(wrapper: Function) -> None:
        for name in names:
            setattr(owner, name, _wrapped(getattr(owner, name), wrapper))

    return replace


def _wrapped(original: Function, wrapper: Function) -> Any:
    @functools.wraps(original)
    def wrapped(*args: Any, **named: Any) -> Any:
        return wrapper(original, *args, **named)

    return tf.autograph.experimental.do_not_convert(wrapped)
