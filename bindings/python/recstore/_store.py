"""The store that the operators use, for what they have no operator for."""

import functools
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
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


def digest(*parts: object) -> int:
    """56 bits, never zero. Digests are stored, so they never change."""
    text = "\0".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=7).digest(), "little") or 1


def _key(subject: tuple[object, ...]) -> int:
    """On RecStore's own server a note is a row.

    Its top byte keeps it from any key that can be trained there.
    """
    return 0xA5 << 56 | digest(*subject)


def notes() -> recore.Table:
    """Numbers that all of the store's clients agree on. A write leaves a note that is already there."""
    return store().table("notes")


def note(*subject: object) -> int:
    """Zero if there is none."""
    return int(notes().read([_key(subject)]).view(np.uint64).item())


def claim(*subject: object, value: int) -> int:
    """Sets the note unless there is one, and returns the one that stands."""
    # The one that stood may be forgotten before it is read.
    for _ in range(5):
        if standing := note(*subject):
            return standing
        notes().write([_key(subject)], np.array([[value]], np.uint64).view(np.float32))
    raise RuntimeError("the server drops what is written to it; it may be full")


def forget(*subject: object) -> None:
    notes().delete([_key(subject)])
