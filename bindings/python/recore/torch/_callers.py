"""Stack inspection, for the few PyTorch functions that need a different answer from other callers."""

import traceback
from collections.abc import Callable
from types import FrameType


def is_called_from(is_caller: Callable[[FrameType], bool]) -> bool:
    return any(is_caller(frame) for frame, _ in traceback.walk_stack(None))


def in_module(module: str, function: str | None = None) -> Callable[[FrameType], bool]:
    return lambda frame: (
        frame.f_globals.get("__name__") == module and function in (None, frame.f_code.co_name)
    )
