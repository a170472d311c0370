"""A store of named tables."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from typing import Any, Literal, NoReturn

from . import _arguments as arguments
from . import _native
from ._errors import InvalidArgumentError
from ._settings import SGD, Init, Optimizer, Zeros, encode, to_json
from ._table import Table


class Store:
    """Named tables. Get one from `recore.open`; leaving a `with` block closes it.

    Attributes:
        name: What `recore.find`, framework ops and C code in this process know it by.
    """

    def __init__(self, native: _native.Store) -> None:
        self._native = native
        self.name: str = self.stats()["name"]

    def __repr__(self) -> str:
        return f"Store({self.name!r})"

    def __reduce__(self) -> NoReturn:
        raise InvalidArgumentError("a store cannot be pickled or copied; save its tables' rows with scan()")

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def create_table(
        self,
        name: str,
        width: int,
        optimizer: Optimizer | None = None,
        init: Init | None = None,
        dtype: str = "f32",
        admit_after: int = 1,
        ttl_steps: int | None = None,
        max_rows: int | None = None,
        evict: str = "lru",
        exist_ok: bool = False,
        *,
        nonfinite: Literal["refuse", "skip", "allow"] = "refuse",
    ) -> Table:
        """Makes an empty table, which grows as keys are written or trained.

        Args:
            optimizer: `SGD()` unless given.
            init: What a key reads as before it has a row; `Zeros()` unless given.
            dtype, admit_after, ttl_steps, max_rows, evict: Only the defaults are supported.
            exist_ok: Return the table of that name, if there is one with the same width and settings.
            nonfinite: A NaN or infinite gradient makes the call "refuse", makes the table "skip" that
                whole step, or is applied: "allow".
        """
        if (dtype, admit_after, ttl_steps, max_rows, evict) != ("f32", 1, None, None, "lru"):
            raise InvalidArgumentError(
                "this version keeps every row, as f32: "
                "leave dtype, admit_after, ttl_steps, max_rows and evict unset"
            )
        settings = {
            "optimizer": encode("optimizer", SGD() if optimizer is None else optimizer, Optimizer),
            "init": encode("init", Zeros() if init is None else init, Init),
            "nonfinite": nonfinite,
        }
        width = arguments.integer("width", width, 1, 65536)
        native = self._native.create_table(
            arguments.name(name), width, to_json("settings", settings), bool(exist_ok)
        )
        return Table(self, name, native)

    def table(self, name: str) -> Table:
        """The table of that name."""
        return Table(self, name, self._native.table(arguments.name(name)))

    def tables(self) -> list[str]:
        """The tables' names, sorted."""
        return list(self.stats()["tables"])

    def drop_table(self, name: str) -> None:
        """Deletes a table and returns its memory."""
        self._native.drop_table(arguments.name(name))

    def step(self, tables: Iterable[Table]) -> None:
        """`Table.step` for several tables in one call. If any is refused, none changes."""
        _native.Tables([table._native for table in tables]).step()

    def flush(self) -> None:
        """Waits for all asynchronous calls, and raises the first error that no future has raised."""
        self._native.flush()

    def stats(self) -> dict[str, Any]:
        """`name`, `threads`, `kernels`, `memory` (the budget), `rows`, `bytes`, and `tables`' stats."""
        return dict(json.loads(self._native.stats()))

    def close(self) -> None:
        """Flushes, then frees the tables. Closing again does nothing."""
        self._native.close()


def open(
    path: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    memory: int | str | None = None,
    read_only: bool = False,
    create: bool = True,
    *,
    name: str | None = None,
) -> Store:
    """Opens a new store in memory. It lives until it is closed, or nothing refers to it or its tables.

    Args:
        path, read_only, create: Only the defaults are supported.
        threads: The most that one call uses; the number of cores unless given.
        memory: A budget for rows, optimizer state and index, in bytes or as text like "8GiB". A call
            that would pass it raises `OutOfMemoryError`.
        name: For `find`; a fresh one unless given.
    """
    if path is not None or read_only or not create:
        raise InvalidArgumentError(
            "this version keeps stores in memory only: leave path, read_only and create unset"
        )
    options = {"threads": threads, "memory": memory, "name": None if name is None else arguments.name(name)}
    return Store(_native.Store.open(to_json("options", options)))


def find(name: str) -> Store:
    """The store that is open in this process under `name`, whether Python or C opened it."""
    return Store(_native.Store.find(arguments.name(name)))
