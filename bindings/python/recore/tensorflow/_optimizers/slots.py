"""An optimizer's variables for a table. They have no rows, and stand for the state of the table's."""

import json
import weakref
from typing import Any

import numpy as np
import tensorflow as tf
from keras.src import backend

from recore import InvalidArgumentError
from recore import _adapters as adapters

from .._autodiff.anchors import Anchors
from .._autodiff.row_gradients import RowGradients
from .._saving import arrays, loads, references
from . import rules


class Slot(backend.Variable):  # type: ignore[misc]
    """One buffer of the rows' state. A rule has its buffers in the order in which Keras makes them."""

    def __init__(self, optimizer: Any, owner: Anchors, weight: Any, name: str, index: int) -> None:
        self._optimizer, self._owner, self._weight = weakref.ref(optimizer), owner, weight
        self._index, self._width = index, weight.shape[1]
        with tf.init_scope():
            super().__init__("zeros", (0, self._width), "float32", trainable=False, name=name)

    def is_for(self, weight: Any) -> bool:
        return self._weight is weight

    @property
    def _columns(self) -> slice:
        return slice(self._index * self._width, (self._index + 1) * self._width)

    def numpy(self) -> Any:
        """A file, or a checkpoint of the store, has the state beside the rows."""
        owner, table = self._owner, self._owner.table
        is_ours = owner.optimizer is not None and owner.optimizer() is self._optimizer()
        if references.current.get() or not (is_ours and owner.carries_rows and owner.accepts_rule):
            return self.value.numpy()
        keys = adapters.sorted_keys(table)
        return arrays.records(keys, table.read(keys, state=True)[1][:, self._columns])

    def assign(self, value: Any) -> Any:
        optimizer = self._optimizer()
        if isinstance(value, tf.Tensor) and value.shape[0] == 0:
            # A count of zero restarts the state by itself.
            if not (tf.executing_eagerly() and optimizer is not None and optimizer._iterations.numpy() == 0):
                raise InvalidArgumentError(
                    "a table's optimizer state is no tensor. To start it afresh, make a new optimizer; to "
                    "copy it, assign what its variable's numpy() gave"
                )
        elif len(array := value.numpy() if tf.is_tensor(value) else value):
            keys, buffers = arrays.keys_and_rows(array, self._width)
            with loads.scope() as load:
                load.changes.append(loads.Change(self._owner, lambda: self._write(keys, buffers)))
        return value

    def _restore_from_tensors(self, saved: Any) -> None:
        """Only a checkpoint of Keras's own layer has rows here."""
        if tf.executing_eagerly():
            with loads.scope() as load:
                load.optimizers.append(self._optimizer())
                self.assign(saved["VARIABLE_VALUE"].numpy())

    def _write(self, keys: Any, buffers: Any) -> None:
        table, optimizer = self._owner.table, self._optimizer()
        rule = json.loads(rules.encoded_rule(optimizer, self._weight))
        if optimizer is None or rule is None or not table._native.offer(json.dumps({"optimizer": rule})):
            return
        self._owner.optimizer = self._optimizer
        for batch in adapters.batches(table, len(keys)):
            rows, state = table.read(keys[batch], state=True)
            differs = (state[:, self._columns] != buffers[batch]).any(1)
            state[:, self._columns] = buffers[batch]
            table.write(keys[batch][differs], rows[differs], state[differs])


class Accumulator(backend.Variable):  # type: ignore[misc]
    """The gradients that wait for the last of `gradient_accumulation_steps`."""

    def __init__(self, name: str, width: int) -> None:
        with tf.init_scope():
            super().__init__("zeros", (0, width), "float32", trainable=False, name=name)
            self._keys = tf.Variable(np.empty(0, np.int64), False, shape=[None])
            self._rows = tf.Variable(np.empty((0, width), np.float32), False, shape=[None, width])
        self._track_trackable(self._keys, "keys")
        self._track_trackable(self._rows, "rows")

    @property
    def accumulated(self) -> tf.IndexedSlices:
        return tf.IndexedSlices(self._rows.read_value(), self._keys.read_value())

    def numpy(self) -> Any:
        gradients = RowGradients(self._rows.read_value(), self._keys.read_value()).coalesced()
        keys, firsts = np.unique(gradients.indices.numpy(), return_index=True)
        records = arrays.records(keys, gradients.values.numpy()[firsts])
        return records.view(np.uint8).reshape(-1, records.itemsize)  # Keras's files take no records.

    def _restore_from_tensors(self, saved: Any) -> None:
        """Only a checkpoint of Keras's own layer has rows here."""
        if tf.executing_eagerly() and len(matrix := saved["VARIABLE_VALUE"].numpy()):
            self.assign(matrix)

    def assign(self, value: Any) -> Any:
        if isinstance(value, tf.IndexedSlices):
            keys, rows = value.indices, value.values
        elif tf.is_tensor(value):
            keys, rows = tf.range(tf.shape(value, tf.int64)[0]), value
        else:
            array, kind = np.asarray(value), arrays.records([], np.empty(self.shape, np.float32)).dtype
            is_own = array.dtype == np.uint8 and array.shape[1:] == (kind.itemsize,)
            keys, rows = arrays.keys_and_rows(array.ravel().view(kind) if is_own else array, self.shape[1])
            keys, rows = keys[rows.any(1)], rows[rows.any(1)]
        self._keys.assign(keys)
        self._rows.assign(rows)
        return value
