"""Which table a layer gets: one that was given, a new one, or that of a config."""

from __future__ import annotations

import re
from contextvars import ContextVar
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.models import cloning

import recore
from recore import _arguments as arguments
from recore._settings import SETTINGS

from ._resource import Carried, Referred
from ._wrapping import Function, around

#: `create_table`'s settings as the layers take them. `dtype` is Keras's, that of the results.
_OPTIONS = {"row_dtype" if name == "dtype" else name: name for name in SETTINGS}

#: While a model is cloned: the clone of each table, so that layers which shared one still do.
_clones: ContextVar[dict[Referred, Referred] | None] = ContextVar("clones", default=None)


def take_settings(options: dict[str, Any]) -> dict[str, Any]:
    given = {theirs: options.pop(ours, None) for ours, theirs in _OPTIONS.items()}
    return {name: value for name, value in given.items() if value is not None}


def resource_for(table: Any, width: Any, carry_rows: bool, given: dict[str, Any]) -> Referred:
    if isinstance(table, Referred | recore.Table):
        resource, table = (table, table.table) if isinstance(table, Referred) else (None, table)
        if given:
            raise recore.InvalidArgumentError(f"a table that exists has its own {' and '.join(given)}")
        if width not in (None, table.width):
            raise recore.InvalidArgumentError(f"output_dim is {width}, but the table has width {table.width}")
        if resource is not None:
            return resource
        if not carry_rows and re.fullmatch("store-[0-9a-f]{16}", table.store.name):
            raise recore.InvalidArgumentError("carry_rows=False needs a store that was opened with a name")
        return (Carried if carry_rows else Referred).of(table)
    if not carry_rows:
        raise recore.InvalidArgumentError(
            "carry_rows=False is for a table that you give: a new one would be lost"
        )
    return Carried.private(arguments.integer("output_dim, the table's width,", width, 1, 65536), given)


def to_config(resource: Referred) -> Any:
    """In a save or a clone it stays an object, which shows the layers that share it."""
    is_saving = global_state.get_global_attribute("shared_objects/id_to_config_map") is not None
    if is_saving or _clones.get() is not None:
        return resource
    config = keras.saving.serialize_keras_object(resource)
    config["config"].pop("copy_of", None)  # It holds no rows.
    return config


def from_config(config: Any, width: int | None) -> Referred | None:
    """A table that is carried starts afresh."""
    if isinstance(config, Referred):
        clones = _clones.get()
        clones = {} if clones is None else clones
        if config not in clones:
            clones[config] = config.from_config({**config.get_config(), "copy_of": None, "width": width})
        return clones[config]
    if config and width and config["config"].get("width", width) != width:
        config = {**config, "config": {**config["config"], "width": width}}
    resource: Referred | None = keras.saving.deserialize_keras_object(config)
    return resource


def copy_being_made() -> object:
    """The same for all the layers of one clone."""
    clones = _clones.get()
    return object() if clones is None else clones


@around(cloning, "_clone_functional_model", "_clone_sequential_model")
def _keep_sharing(clone: Function, *args: Any, **named: Any) -> Any:
    outer = _clones.get()
    token = _clones.set({} if outer is None else outer)
    try:
        return clone(*args, **named)
    finally:
        _clones.reset(token)
