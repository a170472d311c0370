"""Which table a layer gets: one that was given, a new one, or that of a config."""

import re
from contextvars import ContextVar
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.models import cloning

import recore
from recore import _arguments as arguments
from recore._patching import Function, scoped

from .._saving.resource import CarriedTable, ReferredTable
from .._wrapping import around

#: While a model is cloned: the clone of each table, so that layers which shared one still do.
_clones: ContextVar[dict[ReferredTable, ReferredTable] | None] = ContextVar("clones", default=None)


def resource_for(table: Any, width: Any, carry_rows: bool, given: dict[str, Any]) -> ReferredTable:
    if isinstance(table, ReferredTable | recore.Table):
        resource, table = (table, table.table) if isinstance(table, ReferredTable) else (None, table)
        if given:
            raise recore.InvalidArgumentError(f"a table that exists has its own {' and '.join(given)}")
        if width not in (None, table.width):
            raise recore.InvalidArgumentError(f"output_dim is {width}, but the table has width {table.width}")
        if resource is not None:
            return resource
        if not carry_rows and re.fullmatch("store-[0-9a-f]{16}", table.store.name):
            raise recore.InvalidArgumentError("carry_rows=False needs a store that was opened with a name")
        return (CarriedTable if carry_rows else ReferredTable).of(table)
    if not carry_rows:
        raise recore.InvalidArgumentError(
            "carry_rows=False is for a table that you give: a new one would be lost"
        )
    return CarriedTable.private(arguments.integer("output_dim, the table's width,", width, 1, 65536), given)


def to_config(resource: ReferredTable) -> Any:
    """In a save or a clone it stays an object, which shows the layers that share it."""
    is_saving = global_state.get_global_attribute("shared_objects/id_to_config_map") is not None
    if is_saving or _clones.get() is not None:
        return resource
    config = keras.saving.serialize_keras_object(resource)
    config["config"].pop("copy_of", None)  # It holds no rows.
    return config


def from_config(config: Any, width: int | None) -> ReferredTable | None:
    """A table that is carried starts afresh."""
    if isinstance(config, ReferredTable):
        clones = _clones.get()
        clones = {} if clones is None else clones
        if config not in clones:
            clones[config] = config.from_config({**config.get_config(), "copy_of": None, "width": width})
        return clones[config]
    if config and width and config["config"].get("width", width) != width:
        config = {**config, "config": {**config["config"], "width": width}}
    resource: ReferredTable | None = keras.saving.deserialize_keras_object(config)
    return resource


def copy_being_made() -> object:
    """The same for all the layers of one clone."""
    clones = _clones.get()
    return object() if clones is None else clones


@around(cloning, "_clone_functional_model", "_clone_sequential_model")
def _keep_sharing(clone: Function, *args: Any, **named: Any) -> Any:
    outer = _clones.get()
    with scoped(_clones, {} if outer is None else outer):
        return clone(*args, **named)
