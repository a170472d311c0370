"""Turns dense, ragged and sparse ids into a part, and its rows into a result of the same kind."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import tensorflow as tf

from recore import InvalidArgumentError

from . import inputs
from .parts import Part

Combiner = Literal["sum", "mean", "sqrtn"]

#: A part, and what makes the result from its rows.
Plan = tuple[Part, Callable[[tf.Tensor], Any]]


@dataclass
class Lookup:
    width: int
    combiner: Combiner | None
    padding: int | None

    def plan(self, ids: Any, weights: Any) -> Plan:
        if weights is not None and self.combiner is None:
            raise InvalidArgumentError("weights need a combiner")
        for kind, plan in ((tf.RaggedTensor, self._ragged), (tf.SparseTensor, self._sparse)):
            if weights is not None and isinstance(ids, kind) != isinstance(weights, kind):
                raise InvalidArgumentError("ids and their weights must both be dense, ragged or sparse")
            if isinstance(ids, kind):
                return plan(ids, weights)
        return self._part(inputs.keys(ids), None, weights), lambda rows: rows

    def _ragged(self, ids: tf.RaggedTensor, weights: Any) -> Plan:
        if weights is not None:
            _check_same(tf.cast(ids.row_splits, tf.int64), tf.cast(weights.row_splits, tf.int64))
            weights = weights.values
        if self.combiner is None or ids.shape.rank != 2:
            part, finish = self.plan(ids.values, weights)
            return part, lambda rows: ids.with_values(finish(rows))
        part = self._part(inputs.keys(ids.values), tf.cast(ids.row_splits, tf.int64), weights)
        return part, lambda rows: inputs.with_width(rows, ids.shape[:1], self.width)

    def _sparse(self, ids: tf.SparseTensor, weights: Any) -> Plan:
        keys = inputs.keys(ids.values)
        outer, known = (
            (ids.dense_shape[:-1], ids.shape[:-1]) if self.combiner else (ids.dense_shape, ids.shape)
        )
        shape = tf.concat([outer, [self.width]], 0)

        def finish(rows: tf.Tensor) -> tf.Tensor:
            rows = tf.reshape(rows, shape) if self.combiner else tf.scatter_nd(ids.indices, rows, shape)
            return inputs.with_width(rows, known, self.width)

        if self.combiner is None:
            return self._part(keys, None, None), finish
        places = ids.indices[:, :-1]
        is_inside = tf.reduce_all((places >= 0) & (places < outer))
        tf.debugging.Assert(is_inside, ["recore: the sparse ids have an index outside their dense_shape"])
        bags = tf.reduce_sum(places * tf.math.cumprod(outer, exclusive=True, reverse=True), 1)
        order = _order_of(bags)
        if weights is not None:
            _check_same(ids.indices, weights.indices)
            weights = tf.gather(weights.values, order)
        offsets = tf.searchsorted(
            tf.gather(bags, order), tf.range(tf.reduce_prod(outer) + 1), out_type=tf.int64
        )
        return self._part(tf.gather(keys, order), offsets, weights), finish

    def _part(self, keys: tf.Tensor, offsets: tf.Tensor | None, weights: Any) -> Part:
        if self.combiner and keys.shape.rank == 0:
            raise InvalidArgumentError("a combiner pools the last axis of the ids, but they have none")
        if weights is not None:
            weights = inputs.floats(weights)
            _check_same(tf.shape(keys, tf.int64), tf.shape(weights, tf.int64))
        part = Part(keys, self.combiner, offsets, weights, self.padding)
        if self.combiner in (None, "sum") or (self.combiner == "mean" and weights is None):
            return part
        # As in `tf.nn.embedding_lookup_sparse`, the divisor comes from the weights, and not from their count.
        each, power = part.shares(), 1 if self.combiner == "mean" else 2
        totals = part.total_of_its_bag(each**power)
        is_zero = totals == 0
        each = tf.where(is_zero, 0.0, each / tf.where(is_zero, 1.0, totals) ** (1 / power))
        return replace(part, mode="sum", weights=tf.reshape(each, tf.shape(keys)))


def _order_of(bags: tf.Tensor) -> tf.Tensor:
    """Sparse tensors are nearly always in order already, and sorting costs more than the lookup."""
    is_sorted = tf.reduce_all(bags[:-1] <= bags[1:])
    return tf.cond(is_sorted, lambda: tf.range(tf.size(bags)), lambda: tf.argsort(bags, stable=True))


def _check_same(ours: tf.Tensor, theirs: tf.Tensor) -> None:
    is_same = tf.raw_ops.Equal(x=ours, y=theirs, incompatible_shape_error=False)
    is_same = tf.reduce_all(is_same) & (tf.size(ours) == tf.size(theirs))
    tf.debugging.Assert(is_same, ["recore: the weights must have the shape of their ids"])
