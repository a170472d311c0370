"""Making or finding the table of a layer."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import recore
from recore._adapters import LAYER_KEYWORDS, accepts_init, is_read_only, needs_seed, offer_init, pop_settings
from recore._settings import check_keywords

from ..distributed._rank_group import RankGroup
from .editing import seeded


def given_settings(keywords: Mapping[str, Any]) -> dict[str, Any]:
    if "dense_keys" in keywords:
        raise TypeError("a layer's dense_keys is its size; give num_embeddings instead")
    check_keywords(keywords, LAYER_KEYWORDS)
    return pop_settings(dict(keywords))


def unused_name(store: recore.Store) -> str:
    ranks = RankGroup.of(store)
    if store.path is not None or (store.servers and ranks is None):
        raise recore.InvalidArgumentError(
            "this store outlives the model, so give the layer a name=, by which the next run finds its table"
        )
    if ranks is not None:
        return f"embedding-{next(ranks.numbers)}"
    taken = set(store.tables())
    return next(name for number in itertools.count() if (name := f"embedding-{number}") not in taken)


def give_initializer(table: recore.Table, init: Callable[[], recore.Init]) -> None:
    """Unless it has one, or has rows. Of several ranks' seeds, the first to arrive wins."""
    if accepts_init(table):
        offer_init(table, seeded(init()))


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
    if read_only := is_read_only(store):
        store.table(name)
    try:
        table = store.create_table(name, width, exist_ok=True, **settings)
    except recore.AlreadyExistsError:
        table = store.create_table(
            name, width, exist_ok=True, **{**store.table(name)._settings(), **settings}
        )
    if "optimizer" in settings and table._info()["inherits"]["optimizer"] and not read_only:
        table.configure(optimizer=settings["optimizer"])
    give_initializer(table, lambda: init or default_init())
    if init is not None and needs_seed(init):
        init = replace(init, seed=getattr(table.init, "seed", None))
    if init not in (None, table.init):
        raise recore.AlreadyExistsError(f'table "{name}" already exists with init {table.init}, not {init}')
    return table
