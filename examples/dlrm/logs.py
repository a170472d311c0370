"""Chooses the reader for the user's data."""

from functools import partial
from pathlib import Path

from . import arrays, text
from .batches import DataError, Log


def open_log(name: str) -> Log:
    path = Path(name).expanduser()
    if not path.exists():
        raise DataError(f"{path}: no such file or directory")
    if path.is_dir() or path.suffix == ".npy":
        return partial(arrays.read, path)
    if not path.is_file():
        raise DataError(f"{path}: the data is read more than once, so it must be a file, not a pipe")
    return partial(text.read, path)
