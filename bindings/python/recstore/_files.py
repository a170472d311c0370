"""Saves the key space as a recore store, with the tables that a server has."""

import os

import recore

from . import _metadata
from ._store import store, view

_ROWS = "recstore/"
_METADATA = "recstore-notes"


def _copy(source: recore.Table, target: recore.Table) -> None:
    for keys, rows in source.scan():
        target.write(keys, rows)


def save(path: str | os.PathLike[str]) -> None:
    if (widths := store().stats()["widths"]) is None:
        raise RuntimeError("RecStore's protocol cannot list rows; copy those of the keys that you know")
    # The budget keeps a large store from being held twice.
    with recore.open(path, memory="256MiB") as saved:
        if others := [name for name in saved.tables() if not name.startswith("recstore")]:
            raise RuntimeError(f"{path} is a store of other tables, such as {others[0]!r}")
        for name in saved.tables():
            saved.drop_table(name)
        _copy(_metadata.table(), saved.create_table(_METADATA, _metadata.table().width))
        for width in map(int, widths):
            _copy(view(width), saved.create_table(f"{_ROWS}{width}", width))


def load(path: str | os.PathLike[str]) -> None:
    with recore.open(path, memory="256MiB", read_only=True, follow=0) as saved:
        if _METADATA not in saved.tables():
            raise RuntimeError(f"{path} was not made by save()")
        tables = [saved.table(name) for name in saved.tables() if name.startswith(_ROWS)]
        # Damage must show before any row is dropped.
        for table in tables:
            for _ in table.scan():
                pass
        _metadata.table().clear()
        _copy(saved.table(_METADATA), _metadata.table())
        for table in tables:
            _copy(table, view(table.width))
