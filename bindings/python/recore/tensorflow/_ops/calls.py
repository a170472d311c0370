"""A table's calls as ops, outside automatic differentiation. In `tf.function` they run in program order."""

from typing import Any

import tensorflow as tf

import recore
from recore import _arguments as arguments
from recore._call import Mode

from . import inputs
from .library import ops


def _named(table: recore.Table) -> dict[str, Any]:
    if not isinstance(table, recore.Table):
        raise recore.InvalidArgumentError(f"table must be a recore.Table; got {type(table).__name__}")
    return {"store": table.store.name, "table": table.name, "width": table.width}


def hash(strings: Any) -> Any:
    """As `recore.hash`, for a dense, ragged or sparse tensor."""
    if isinstance(strings, tf.RaggedTensor | tf.SparseTensor):
        return strings.with_values(hash(strings.values))
    if not tf.is_tensor(strings):
        return tf.constant(recore.hash(strings), tf.int64)
    if strings.dtype != tf.string:
        raise recore.InvalidArgumentError(f"only strings are hashed, and these are {strings.dtype.name}")
    return inputs.hashed(strings)


def read(table: recore.Table, keys: Any) -> tf.Tensor:
    """As `Table.read`, for keys of any shape."""
    named, keys = _named(table), inputs.keys(keys)
    rows = ops.recstore_emb_read(keys, **named)
    return rows if tf.executing_eagerly() else inputs.with_width(rows, keys.shape, table.width)


def pool(table: recore.Table, keys: Any, offsets: Any, weights: Any = None, mode: Mode = "sum") -> tf.Tensor:
    """As `Table.pool`."""
    offsets, weights = inputs.bags(offsets, weights)
    arguments.choice("mode", mode, "sum", "mean")
    rows = ops.recstore_emb_pool(inputs.keys(keys), offsets, weights, mode=mode, **_named(table))
    return rows if tf.executing_eagerly() else inputs.with_width(rows, inputs.bag_count(offsets), table.width)


def write(table: recore.Table, keys: Any, rows: Any) -> None:
    """As `Table.write`."""
    ops.recstore_emb_write(inputs.keys(keys), inputs.floats(rows), **_named(table))


def update(
    table: recore.Table, keys: Any, grads: Any, offsets: Any = None, weights: Any = None, mode: Mode = "sum"
) -> None:
    """As `Table.update`."""
    named, keys, grads = _named(table), inputs.keys(keys), inputs.floats(grads)
    arguments.choice("mode", mode, "sum", "mean")
    if offsets is not None:
        ops.recstore_emb_pool_update(keys, *inputs.bags(offsets, weights), grads, mode=mode, **named)
    elif weights is None and mode == "sum":
        ops.recstore_emb_update(keys, grads, **named)
    else:
        raise recore.InvalidArgumentError("weights and mode are for bags, and so need offsets")
