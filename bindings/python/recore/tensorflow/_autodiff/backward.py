"""A lookup's gradient is `tf.IndexedSlices` with keys for indices. Computing it changes no table."""

from dataclasses import replace
from typing import Any

import tensorflow as tf

from .._ops.parts import Part, look_up, parts_of


class PartGradients(tf.IndexedSlices):  # type: ignore[misc]
    """Also keeps the gradient as it came, with a row for each bag.

    If nothing sums, scales or clips it, the table takes that form, and a graph never computes the slices.
    """

    source: tuple[Part, tf.Tensor]


@tf.RegisterGradient("RecoreLookup")  # type: ignore[untyped-decorator]
def _lookup_gradients(op: tf.Operation, *grads: Any) -> list[Any]:
    count, inputs = len(grads), list(op.inputs)
    skipped = getattr(op, "skip_input_indices", None) or ()
    pairs = [
        _part_gradients(inputs[at], inputs[4 * count + at], part, grads[at], 3 * count + at not in skipped)
        for at, part in enumerate(parts_of(op))
    ]
    return [*[None] * 3 * count, *(weights for weights, _ in pairs), *(rows for _, rows in pairs)]


@tf.RegisterGradient("RecoreRead")  # type: ignore[untyped-decorator]
def _read_gradients(op: tf.Operation, grads: Any) -> list[Any]:
    handle, keys, anchor = op.inputs
    return [None, *_part_gradients(handle, anchor, Part(keys), grads, False)]


@tf.RegisterGradient("RecorePool")  # type: ignore[untyped-decorator]
def _pool_gradients(op: tf.Operation, grads: Any) -> list[Any]:
    handle, keys, offsets, *weights, anchor = op.inputs
    part = Part(keys, op.get_attr("mode").decode(), offsets, *weights)
    of_weights, of_rows = _part_gradients(handle, anchor, part, grads, True)
    return [None, None, None, *[of_weights] * len(weights), of_rows]


def _part_gradients(
    handle: tf.Tensor, anchor: tf.Tensor, part: Part, grads: Any, needs_weights: bool
) -> tuple[Any, Any]:
    """Of the part's weights, and of its rows."""
    if grads is None:
        return None, None
    grads, keys, shape = tf.convert_to_tensor(grads), tf.reshape(part.keys, [-1]), tf.shape(anchor)
    values, of_weights = tf.reshape(grads, [-1, anchor.shape[1] or shape[1]]), None
    if part.mode is not None:
        values = tf.gather(values, part.bag_of_each_key())
    if part.mode == "mean":
        values /= tf.maximum(part.total_of_its_bag(replace(part, weights=None).shares()), 1.0)[:, None]
    if part.weights is not None:
        if needs_weights:
            (rows,) = look_up([handle], [anchor], [Part(keys, padding=part.padding)])
            of_weights = tf.reshape(tf.reduce_sum(values * rows, 1), tf.shape(part.weights))
        values *= tf.reshape(part.weights, [-1, 1])
    if part.padding is not None:
        real = tf.where(keys != part.padding)[:, 0]
        keys, values = tf.gather(keys, real), tf.gather(values, real)
    of_rows = PartGradients(values, keys, shape)
    of_rows.source = part, grads
    return of_weights, of_rows
