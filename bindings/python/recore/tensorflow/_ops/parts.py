"""One table's keys, as the ops for many tables take them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from .library import ops

#: An op has a mode's place in this list.
_MODES = (None, "sum", "mean")


@dataclass(frozen=True)
class Part:
    keys: tf.Tensor
    #: With one, the keys are in bags: their last axis, unless there are offsets.
    mode: str | None = None
    offsets: tf.Tensor | None = None
    #: Shaped as the keys are.
    weights: tf.Tensor | None = None
    padding: int | None = None

    def bag_offsets(self) -> tf.Tensor:
        if self.offsets is not None:
            return self.offsets
        shape = tf.shape(self.keys, tf.int64)
        return tf.range(tf.reduce_prod(shape[:-1]) + 1) * shape[-1]

    def bag_of_each_key(self) -> tf.Tensor:
        """Without `tf.repeat`, whose assertions a graph could not leave out."""
        places = tf.range(tf.size(self.keys, tf.int64))
        return tf.searchsorted(self.bag_offsets()[1:], places, side="right")

    def shares(self) -> tf.Tensor:
        """For each key in order: its weight, or else 1; and for padding 0."""
        each = tf.ones(tf.size(self.keys)) if self.weights is None else tf.reshape(self.weights, [-1])
        return (
            each if self.padding is None else tf.where(tf.reshape(self.keys, [-1]) != self.padding, each, 0.0)
        )

    def total_of_its_bag(self, each: tf.Tensor) -> tf.Tensor:
        bags = self.bag_of_each_key()
        return tf.gather(tf.math.segment_sum(each, bags), bags)


def as_arguments(handles: Sequence[tf.Tensor], parts: Sequence[Part]) -> dict[str, Any]:
    no_offsets, no_weights = tf.constant(0, tf.int64), tf.constant(0.0)
    return {
        "handles": handles,
        "keys": [it.keys for it in parts],
        "offsets": [no_offsets if it.offsets is None else it.offsets for it in parts],
        "weights": [no_weights if it.weights is None else it.weights for it in parts],
        "modes": [_MODES.index(it.mode) for it in parts],
        "has_padding": [int(it.padding is not None) for it in parts],
        "paddings": [it.padding or 0 for it in parts],
    }


def parts_of(op: tf.Operation) -> list[Part]:
    """Those that `as_arguments` gave it."""
    count, inputs = op.get_attr("N"), list(op.inputs)
    tensors = [inputs[at * count : (at + 1) * count] for at in (1, 2, 3)]
    attributes = [op.get_attr(name) for name in ("modes", "has_padding", "paddings")]
    return [
        Part(keys, _MODES[mode], _given(offsets), _given(weights), padding if has_padding else None)
        for keys, offsets, weights, mode, has_padding, padding in zip(*tensors, *attributes, strict=True)
    ]


def _given(tensor: tf.Tensor) -> tf.Tensor | None:
    return None if tensor.shape.rank == 0 else tensor


def look_up(handles: Sequence[tf.Tensor], anchors: Sequence[tf.Tensor], parts: Sequence[Part]) -> list[Any]:
    """One call for each store."""
    results = ops.recore_lookup(anchors=anchors, **as_arguments(handles, parts))
    if not tf.executing_eagerly():  # The op cannot tell a graph its shapes.
        for rows, anchor, part in zip(results, anchors, parts, strict=True):
            rows.set_shape(outer_shape(part).concatenate(anchor.shape[1:]))
    return list(results)


def outer_shape(part: Part) -> tf.TensorShape:
    if part.mode is None:
        return part.keys.shape
    return part.keys.shape[:-1] if part.offsets is None else tf.TensorShape([None])
