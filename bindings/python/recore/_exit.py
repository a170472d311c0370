"""What open stores do when Python exits: a normal exit saves them, and an uncaught exception does not."""

import atexit
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from . import _native
from ._errors import Error

T = TypeVar("T")

_abandons: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()
_watched_child: int | None = None


def is_success(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        return error.code in (None, 0)
    return error is None or isinstance(error, GeneratorExit)


def abandon_on_failure(owner: T, abandon: Callable[[T], None]) -> None:
    """A step that an exception cut short must not become the checkpoint that training resumes from."""
    _abandons[owner] = abandon


def watch_child() -> None:
    """A child of `multiprocessing` ends by `os._exit`, which skips the library's exit handler."""
    global _watched_child
    process = sys.modules.get("multiprocessing.process")
    if process and process.parent_process() and _watched_child != os.getpid():
        from multiprocessing.util import Finalize

        _watched_child = os.getpid()
        Finalize(None, lambda: _finish(sys.exc_info()[1], is_abrupt=True), exitpriority=-100)


def _finish(error: BaseException | None, is_abrupt: bool) -> None:
    if isinstance(error, Exception):
        for owner, abandon in list(_abandons.items()):
            with suppress(Error):
                abandon(owner)
    if is_abrupt:
        with suppress(Error):  # The library has already printed it.
            _native.prepare_exit()


def _fatal_error() -> BaseException | None:
    """Prompts, notebooks, pytest and extensions also set `sys.last_value`, for errors that end nothing."""
    traceback = getattr(sys, "last_traceback", None)
    is_interactive = hasattr(sys, "ps1") or sys.flags.interactive
    if traceback is None or traceback.tb_frame.f_back is not None or is_interactive:
        return None
    return sys.last_value if traceback.tb_frame.f_globals.get("__name__") in ("__main__", "runpy") else None


@atexit.register
def _at_exit() -> None:
    error = _fatal_error()
    # After Ctrl-C, Python ends by the signal.
    _finish(error, is_abrupt=isinstance(error, KeyboardInterrupt))
