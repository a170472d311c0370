"""The store that the operators use, for what they have no operator for."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import recore
import torch
from recore import _ops

#: The path of `lib_recstore_ops.so`, for `torch.ops.load_library`.
LIBRARY = str(_ops.library("recstore", Path(torch.__file__).parent, torch.__version__))

ops = torch.ops.recstore_ops
if not hasattr(ops, "emb_read"):
    torch.ops.load_library(LIBRARY)
elif not ops.emb_read.default._schema.is_mutable:
    # They would send rows to one server, and the rest of these modules to another.
    raise ImportError(f"RecStore's own operators are loaded; load {LIBRARY} in their place")


@functools.cache
def _store_of(process: int) -> recore.Store:
    return recore.find("recstore")


def store() -> recore.Store:
    return _store_of(os.getpid())


def view(width: int, name: str = "") -> recore.Table:
    """All rows at that width. Its updates go under `name`."""
    return store().table(f"{width}/{name}")


def read(keys: torch.Tensor, width: int) -> torch.Tensor:
    rows: torch.Tensor = ops.emb_read(keys, width)
    return rows


@contextmanager
def runtime_errors() -> Iterator[None]:
    """RecStore's users catch RuntimeError."""
    try:
        yield
    except recore.Error as cause:
        raise RuntimeError(str(cause)) from cause
