"""Making or finding the table of a layer."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import recore

from .._settings import SETTINGS
from ._editing import seeded
from ._link import offer
from ._team import Team

#: `create_table`'s settings as modules take them. `dtype` is PyTorch's, that of the results.
_KEYWORDS = {"row_dtype" if name == "dtype" else name: name for name in SETTINGS}


def given_settings(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """A module's keywords as `create_table`'s, without those that are None."""
    if unknown := [name for name in keywords if name not in _KEYWORDS]:
        raise TypeError(f"unexpected argument {unknown[0]!r}; a table's settings are {', '.join(_KEYWORDS)}")
    return {_KEYWORDS[name]: value for name, value in keywords.items() if value is not None}


def unused_name(store: recore.Store) -> str:
    team = Team.of(store)
    if store.path is not None or (store.servers and team is None):
        raise recore.InvalidArgumentError(
            "this store outlives the model, so give the layer a name=, by which the next run finds its table"
        )
    if team is not None:
        return f"embedding-{next(team.numbers)}"
    taken = set(store.tables())
    return next(name for number in itertools.count() if (name := f"embedding-{number}") not in taken)


def give_initializer(table: recore.Table, init: Callable[[], recore.Init]) -> None:
    """Unless it has one, or has rows. Of several ranks' seeds, the first to come counts."""
    if table._info()["inherits"]["init"] and not table.store.stats().get("read_only"):
        offer(table, seeded(init()))


def open_table(
    store: recore.Store,
    name: str,
    width: int,
    given: Mapping[str, Any],
    default_init: Callable[[], recore.Init],
) -> recore.Table:
    """A table that is there must have the settings that are given, or have been made with them."""
    settings = dict(given)
    init = settings.pop("init", None)
    if is_read_only := store.stats().get("read_only"):
        store.table(name)
    try:
        table = store.create_table(name, width, exist_ok=True, **settings)
    except recore.AlreadyExistsError:
        table = store.create_table(
            name, width, exist_ok=True, **{**store.table(name)._settings(), **settings}
        )
    if "optimizer" in settings and table._info()["inherits"]["optimizer"] and not is_read_only:
        table.configure(optimizer=settings["optimizer"])
    give_initializer(table, lambda: init or default_init())
    if init is not None and getattr(init, "seed", 0) is None:
        init = replace(init, seed=getattr(table.init, "seed", None))
    if init not in (None, table.init):
        raise recore.AlreadyExistsError(f'table "{name}" already exists with init {table.init}, not {init}')
    return table
