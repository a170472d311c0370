"""recore's own traces, and its spans in `torch.profiler`."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from . import _arguments as arguments
from . import _native
from ._settings import to_json


@contextmanager
def trace(path: str | os.PathLike[str], rate: float | None = None) -> Iterator[None]:
    """Records this process's calls and memory use within a `with` block, for `recore report`.

    Args:
        path: The file. An earlier trace there is replaced, unless another process is still adding to it.
        rate: About the most calls a second that are sampled: 500 unless given.
    """
    options = {"path": arguments.path(path), "rate": None if rate is None else arguments.number("rate", rate)}
    _native.trace_start(to_json("options", options))
    try:
        yield
    finally:
        _native.trace_stop()


def run_profiled(name: str, call: Callable[[], None]) -> None:
    """Names the call in `torch.profiler`, without ever importing PyTorch."""
    profiler = sys.modules.get("torch.autograd.profiler")
    if profiler is None or not getattr(profiler, "_is_profiler_enabled", False):
        return call()
    with profiler.record_function(f"recore::{name}"):
        call()
