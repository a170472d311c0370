"""Arguments as the ops take them."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import tensorflow as tf

from recore import InvalidArgumentError, _hash
from recore import _arguments as arguments

from .library import ops

#: While a portable model runs: what gives a layer's rows for a part, in place of recore's ops.
stock_lookup: ContextVar[Callable[[Any, Any], tf.Tensor] | None] = ContextVar("stock_lookup", default=None)

#: Each whole number below 2 to this power is a float of its own.
_EXACT_BITS = {tf.bfloat16: 8, tf.float16: 11, tf.float32: 24, tf.float64: 53}


def check_outside_xla() -> None:
    is_in_xla = not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None
    if is_in_xla and stock_lookup.get() is None:
        raise InvalidArgumentError(
            "XLA cannot compile recore's tables: look rows up, and apply gradients, in a plain tf.function, "
            "and call the function with jit_compile=True from it"
        )


def _is_ready(given: Any, dtype: tf.DType) -> bool:
    """After a large lookup the caches are cold, and even a conversion that does nothing is slow."""
    return isinstance(given, tf.Tensor) and given.dtype is dtype


def keys(given: Any) -> tf.Tensor:
    """Any integers, as int64 with the same low 64 bits, or the hashes of strings."""
    check_outside_xla()
    if tf.is_symbolic_tensor(given):
        _check_cast(given.op)
    if _is_ready(given, tf.int64):
        return given
    if not tf.is_tensor(given) and not (isinstance(given, np.ndarray) and given.dtype.kind == "f"):
        # TensorFlow would make floats of an empty list, and refuse one with both -1 and 2**63.
        array = given if isinstance(given, np.ndarray) else np.array(given, object)
        flat = array.ravel().tolist() if array.dtype == object else array.ravel()
        given = arguments.keys(flat).reshape(array.shape)
    tensor = tf.convert_to_tensor(given)
    if tensor.dtype == tf.string:
        return hashed(tensor)
    if tensor.dtype.is_floating:
        check_exact(tensor, tf.int64)
    elif not tensor.dtype.is_integer:
        raise InvalidArgumentError(f"ids must be integers or strings, and these are {tensor.dtype.name}")
    return tf.bitcast(tensor, tf.int64) if tensor.dtype == tf.uint64 else tf.cast(tensor, tf.int64)


def hashed(strings: tf.Tensor) -> tf.Tensor:
    if stock_lookup.get() is not None:
        raise InvalidArgumentError(
            "no stock op gives recore's hash of a string, so a portable model takes integers; build the "
            "model on int64 ids, and have its callers use recore.hash, or XXH3-64"
        )
    return ops.recore_hash(strings)


def are_strings(ids: Any) -> bool:
    if tf.is_tensor(ids):
        return bool(ids.dtype == tf.string)
    return _hash.are_strings(ids if isinstance(ids, np.ndarray) else np.array(ids, object))


def _check_cast(op: tf.Operation) -> None:
    """A graph shows the casts that its ids have been through. Floats may be rounded down on purpose."""
    while op.type in ("Cast", "Reshape", "ExpandDims", "Squeeze", "Identity"):
        ids, dtype = op.inputs[0], op.outputs[0].dtype
        if op.type == "Cast" and dtype.is_integer and (ids.dtype.is_integer or ids.dtype.is_floating):
            check_exact(
                tf.floor(tf.abs(ids)) if ids.dtype.is_floating else ids, dtype, "a cast before the layer"
            )
        op = ids.op


def exact_range(dtype: tf.DType) -> tuple[int, int]:
    """The least and the greatest id that it tells from all others."""
    if dtype.is_floating:
        return 1 - 2 ** _EXACT_BITS[dtype], 2 ** _EXACT_BITS[dtype] - 1
    return dtype.min, dtype.max


def check_exact(ids: tf.Tensor, dtype: tf.DType, place: str = "") -> None:
    """Refuses floats that a cast may already have merged, and ids that one to `dtype` would."""
    if ids.dtype.is_floating:
        bits = _EXACT_BITS[ids.dtype]
        is_exact = (ids == tf.round(ids)) & (tf.abs(ids) < 2.0**bits)
        cause = (
            f"ids that are {ids.dtype.name} must be whole and below 2**{bits}, or several may have become one"
        )
        _require(
            is_exact, f"{cause}. Keep the data int64, and give keras.Input and any input_signature that dtype"
        )
    if dtype not in (tf.int64, tf.uint64):
        is_exact = tf.cast(tf.cast(ids, dtype), ids.dtype) == ids
        _require(is_exact, f"some ids do not fit the {dtype.name} of {place}; make that int64")


def _require(holds: tf.Tensor, cause: str) -> None:
    # Keras builds some models by tracing them with floats, and hides any error. So only running fails.
    tf.raw_ops.Assert(condition=tf.reduce_all(holds), data=[f"recore: {cause}"])


def floats(given: Any) -> tf.Tensor:
    if _is_ready(given, tf.float32):
        return given
    return tf.cast(tf.convert_to_tensor(given, dtype_hint=tf.float32), tf.float32)


def bags(offsets: Any, weights: Any) -> tuple[tf.Tensor, list[tf.Tensor]]:
    if not _is_ready(offsets, tf.int64):
        offsets = tf.convert_to_tensor(offsets, dtype_hint=tf.int64)
        if not offsets.dtype.is_integer:
            raise InvalidArgumentError(f"offsets must be integers, and these are {offsets.dtype.name}")
        offsets = tf.cast(offsets, tf.int64)
    return offsets, [] if weights is None else [floats(weights)]


def with_width(rows: tf.Tensor, outer: tf.TensorShape, width: int) -> tf.Tensor:
    """The ops cannot tell a graph their rows' width."""
    if not tf.executing_eagerly():
        rows.set_shape(outer.concatenate([width]))
    return rows


def bag_count(offsets: tf.Tensor) -> tf.TensorShape:
    count = offsets.shape[0] if offsets.shape.rank == 1 else None
    return tf.TensorShape([count - 1 if count else None])
