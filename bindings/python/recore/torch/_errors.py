"""Gives the operators' errors, which PyTorch makes plain `RuntimeError`s, their types back."""

import functools
import re
from typing import Any

import torch

from .._errors import Error, from_status

_STATUS = re.compile(r"recore \(status (\d+)\): (.*)", re.DOTALL)


@functools.cache
def _kind_of(status: int) -> type[Error]:
    """It is a `RuntimeError` too, since compiled code raises only that."""
    kind = type(from_status(status, ""))
    if issubclass(kind, RuntimeError):
        return kind
    return type(
        kind.__name__,
        (kind, RuntimeError),
        {"__module__": "recore", "__reduce__": lambda self: (kind, self.args)},
    )


def call(op: Any, *arguments: Any) -> Any:
    if torch.compiler.is_compiling():
        return op(*arguments)
    try:
        return op._op(*arguments)  # Past a wrapper that takes a twentieth of a small call.
    except RuntimeError as cause:
        if not (found := _STATUS.search(str(cause))):
            raise
        raise _kind_of(int(found[1]))(found[2]) from None
