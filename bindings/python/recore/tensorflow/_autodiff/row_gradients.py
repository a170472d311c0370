"""A table's gradient as a program gets it: slices that can be summed and scaled without a matrix."""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from recore import InvalidArgumentError
from recore._patching import Function

from .._ops.parts import Part
from .._wrapping import around
from .anchors import Anchors, size_of

_NO_MATRIX = (
    "a table's gradient was made dense, by a regularizer, a penalty, a tied weight or a sum in a variable, "
    "but its ids are not all below an input_dim. Use the optimizer's weight_decay for a penalty, and sum "
    "gradients with + or gradient_accumulation_steps"
)
_LOST = (
    "a table's gradient was made dense, and has lost its ids. Look rows up before a tf.while_loop, tf.map_fn "
    "or RNN cell, and compute from the layer's weight, and not its .value"
)


class _Spec(tf.IndexedSlicesSpec):  # type: ignore[misc]
    """So that a `tf.function` returns them as they are."""

    __slots__ = ()
    value_type = property(lambda self: RowGradients)

    def _from_components(self, tensors: Sequence[tf.Tensor]) -> RowGradients:
        values, keys, *shape = tensors
        is_known = self._shape.is_fully_defined()
        return RowGradients(
            values, keys, *([tf.constant(self._shape.as_list(), tf.int64)] if is_known else shape)
        )


class _Values:
    """So that `tf.recompute_grad` passes them on as they are."""

    def get_gradient_components(self, gradients: RowGradients) -> tf.Tensor:
        return gradients.values

    def replace_gradient_components(self, gradients: RowGradients, values: tf.Tensor) -> RowGradients:
        return gradients.with_values(values)


class RowGradients(tf.IndexedSlices):  # type: ignore[misc]
    """Keras squares and clips each slice on its own, unless something has made the gradient dense.

    So whatever would make it dense merges equal keys. Its `dense_shape` has no rows unless all keys fit.
    """

    __composite_gradient__ = _Values()
    __array_ufunc__ = None

    #: As in `PartGradients`.
    source: tuple[Part, tf.Tensor] | None = None
    is_coalesced = False

    @classmethod
    def of(cls, gradient: Any, weight: Any) -> RowGradients:
        size, width = size_of(weight), weight.shape[1]
        if isinstance(gradient, cls):
            return gradient
        if not isinstance(gradient, tf.IndexedSlices):
            matrix = tf.convert_to_tensor(gradient)
            if not size or not matrix.shape.is_compatible_with([size, width]):
                raise InvalidArgumentError(_LOST)
            dense = cls(matrix, tf.range(size, dtype=tf.int64), tf.constant([size, width], tf.int64))
            dense.is_coalesced = True
            return dense
        keys = tf.cast(gradient.indices, tf.int64)
        shape = tf.constant([0, width], tf.int64)
        if size:
            shape = tf.where(
                tf.reduce_all((keys >= 0) & (keys < size)), tf.constant([size, width], tf.int64), shape
            )
        slices = cls(gradient.values, keys, shape)
        slices.source = getattr(gradient, "source", None)
        return slices

    @property
    def _type_spec(self) -> _Spec:
        return _Spec(*super()._type_spec._serialize())

    def as_part(self) -> tuple[Part, tf.Tensor]:
        return self.source or (Part(self.indices), self.values)

    def with_values(self, values: tf.Tensor) -> RowGradients:
        changed = RowGradients(values, self.indices, self.dense_shape)
        changed.is_coalesced = self.is_coalesced
        return changed

    def coalesced(self) -> RowGradients:
        """Each key's sum is at its first occurrence. The rest stay, as zeros, for admission to count."""
        if self.is_coalesced:
            return self
        distinct, numbers = tf.unique(self.indices)
        count = tf.size(self.indices)
        firsts = tf.math.unsorted_segment_min(tf.range(count), numbers, tf.size(distinct))
        coalesced = self.with_values(
            tf.math.unsorted_segment_sum(self.values, tf.gather(firsts, numbers), count)
        )
        coalesced.is_coalesced = True
        return coalesced

    def concat(self, other: tf.IndexedSlices) -> RowGradients:
        values = tf.concat([self.values, other.values], 0)
        keys = tf.concat([self.indices, tf.cast(other.indices, tf.int64)], 0)
        shape = tf.minimum(
            self.dense_shape, other.dense_shape if isinstance(other, RowGradients) else self.dense_shape
        )
        return RowGradients(values, keys, shape)

    def check_fits_matrix(self) -> Any:
        if (shape := tf.get_static_value(self.dense_shape)) is not None and shape[0] == 0:
            raise InvalidArgumentError(_NO_MATRIX)
        return tf.debugging.Assert(self.dense_shape[0] > 0, [f"recore: {_NO_MATRIX}"])

    def __add__(self, other: Any) -> Any:
        other = getattr(other, "accumulated", other)
        if isinstance(other, tf.IndexedSlices):
            return self.concat(other).coalesced()
        is_nothing = not other if isinstance(other, numbers.Number) else tuple(other.shape[:1]) == (0,)
        return self.coalesced() if is_nothing else tf.convert_to_tensor(self) + other

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __neg__(self) -> RowGradients:
        return self.with_values(-self.values)

    def _scaled(self, scale: Function, factor: Any) -> Any:
        if isinstance(factor, numbers.Number):
            return self.with_values(scale(self.values, factor))
        if factor.shape != ():
            return scale(tf.convert_to_tensor(self), factor)
        return self.with_values(scale(self.values, factor)).coalesced()

    def __mul__(self, factor: Any) -> Any:
        return self._scaled(operator.mul, factor)

    def __truediv__(self, divisor: Any) -> Any:
        return self._scaled(operator.truediv, divisor)

    __radd__, __rmul__ = __add__, __mul__


def _as_matrix(gradients: RowGradients, dtype: Any = None, name: Any = None, as_ref: bool = False) -> Any:
    with tf.control_dependencies([gradients.check_fits_matrix()]):
        return tf.math.unsorted_segment_sum(gradients.values, gradients.indices, gradients.dense_shape[0])


tf.register_tensor_conversion_function(RowGradients, _as_matrix, priority=0)


@tf.experimental.dispatch_for_api(tf.add, {"x": RowGradients}, {"y": RowGradients})  # type: ignore[untyped-decorator]
def _add(x: Any, y: Any, name: Any = None) -> Any:
    return x + y if isinstance(x, RowGradients) else y + x


@tf.experimental.dispatch_for_api(tf.multiply, {"x": RowGradients}, {"y": RowGradients})  # type: ignore[untyped-decorator]
def _multiply(x: Any, y: Any, name: Any = None) -> Any:
    return x.coalesced() * y if isinstance(x, RowGradients) else y.coalesced() * x


@tf.experimental.dispatch_for_api(tf.divide, {"x": RowGradients})  # type: ignore[untyped-decorator]
def _divide(x: Any, y: Any, name: Any = None) -> Any:
    return x.coalesced() / y


@tf.experimental.dispatch_for_api(tf.add_n, {"inputs": list[RowGradients]})  # type: ignore[untyped-decorator]
def _add_n(inputs: Any, name: Any = None) -> Any:
    return functools.reduce(RowGradients.concat, inputs).coalesced()


@around(tf.GradientTape, "gradient")
def _give_row_gradients(
    gradient: Function, tape: Any, target: Any, sources: Any, *args: Any, **named: Any
) -> Any:
    results = gradient(tape, target, sources, *args, **named)
    flat = tf.nest.flatten(results)
    places = [at for at, it in enumerate(flat) if isinstance(it, tf.IndexedSlices)]
    if not (places and Anchors.alive):
        return results
    variables = tf.nest.flatten(sources)
    for at, owner in zip(places, Anchors.owners(variables[at] for at in places), strict=True):
        if owner is not None:
            weight = owner.weight_of(variables[at])
            flat[at] = RowGradients.of(flat[at], weight)
            if getattr(weight, "has_matrix_gradient", False):
                flat[at].check_fits_matrix()
                flat[at] = flat[at].coalesced()
    return tf.nest.pack_sequence_as(results, flat)
