"""A layer's weight, which stands for its table."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from keras.src import backend
from keras.src.backend.common.stateless_scope import in_stateless_scope

from recore import InvalidArgumentError

from ._autodiff.anchors import Anchors
from ._ops.library import ops
from ._ops.parts import Part, look_up
from ._saving import arrays

NO_MATRIX = (
    "a table has a matrix only if its layer has an input_dim. Give it one; or use the layer's table, "
    "its get_weights and set_weights, or the optimizer's weight_decay"
)
_NOT_STATELESS = "a stateless call cannot give a table other rows; assign them to its weight first"


class Weight(backend.Variable):  # type: ignore[misc]
    """Its variable is the anchor. As a tensor, it is the rows of the ids below `input_dim`."""

    #: Whether a gradient has come through its matrix, which in Keras makes the whole gradient dense.
    has_matrix_gradient = False
    #: See `_saving.copies`.
    copy: object = None
    is_stale = False

    def __init__(self, owner: Anchors, size: int, width: int) -> None:
        self._owner, self._size = owner, 0
        super().__init__("zeros", (0, width), "float32", autocast=False, name="embeddings")
        self._size = size
        owner.add(self)

    @property
    def shape(self) -> tf.TensorShape:
        return tf.TensorShape([self._size, self._shape[1]])

    def anchor(self) -> tf.Tensor:
        anchor = tf.convert_to_tensor(self.value)
        if anchor.shape[0]:
            raise InvalidArgumentError(_NOT_STATELESS)
        return anchor

    def __tf_tensor__(self, dtype: Any = None, name: Any = None) -> tf.Tensor:
        # TensorFlow never frees a graph's custom gradient.
        held, size, keys = weakref.ref(self), self._size, tf.range(self._size, dtype=tf.int64)

        def backward(gradient: Any) -> Any:
            if not size:
                raise InvalidArgumentError(NO_MATRIX)
            if isinstance(gradient, tf.IndexedSlices):
                values, rows = gradient.values, tf.cast(gradient.indices, tf.int64)
            else:
                values, rows = gradient, tf.range(size, dtype=tf.int64)
                if (weight := held()) is not None:
                    weight.has_matrix_gradient = True
            return tf.IndexedSlices(values, rows, tf.constant([0, width])), None

        anchor, width = self.anchor(), self._shape[1]
        (matrix,) = look_up([self._owner.handle], [tf.stop_gradient(anchor)], [Part(keys)])
        noted = tf.custom_gradient(lambda _, rows: (tf.identity(rows), backward))(anchor, matrix)
        return tf.convert_to_tensor(noted, dtype, name=name)

    def numpy(self) -> Any:
        return arrays.array_of(self._owner, self)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self.numpy(), dtype)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def assign(self, value: Any) -> Any:
        """Another table, or what `numpy` gave, replaces all the rows. A matrix must cover them."""
        if in_stateless_scope():
            raise InvalidArgumentError(_NOT_STATELESS)
        if isinstance(value, backend.Variable | tf.Variable) and (source := Anchors.owners([value])[0]):
            weight = source.weight_of(value)
            _run(lambda: arrays.load(self._owner, self, arrays.array_of(source, weight)))
        elif not tf.is_tensor(value):
            _run(lambda: arrays.load(self._owner, self, value))
        elif not self._size:
            raise InvalidArgumentError(NO_MATRIX)
        elif value.shape[:1] == [0]:
            raise InvalidArgumentError("a table's weight.value has no rows; compute from the weight itself")
        else:
            matrix = tf.cast(tf.convert_to_tensor(value), tf.float32)
            ops.recore_assign(self._owner.handle, tf.range(self._size, dtype=tf.int64), matrix)
        return value

    def _restore_from_tensors(self, saved: Any) -> None:
        """Only a checkpoint of Keras's own layer has rows here."""
        if tf.executing_eagerly() and len(matrix := saved["VARIABLE_VALUE"].numpy()):
            arrays.load(self._owner, self, matrix)


def _run(work: Callable[[], None]) -> None:
    work() if tf.executing_eagerly() else tf.py_function(work, [], [])


def _on_matrix(name: str) -> Callable[..., Any]:
    return lambda weight, *args: getattr(tf.convert_to_tensor(weight), name)(*args)


# Keras's operators would take the anchor.
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"):
    setattr(Weight, f"__{_name}__", _on_matrix(f"__{_name}__"))
    setattr(Weight, f"__r{_name}__", _on_matrix(f"__r{_name}__"))
for _name in ("getitem", "neg", "abs", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Weight, f"__{_name}__", _on_matrix(f"__{_name}__"))
