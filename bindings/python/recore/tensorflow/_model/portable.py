"""A model whose tables are sorted keys and a matrix, read with stock ops."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import recore
from recore._adapters import has_random_init, sorted_rows
from recore._patching import scoped

from .._layers.embedding import Embedding
from .._ops import inputs
from .._ops.parts import Part, outer_shape
from .._saving.resource import ReferredTable
from .._weight import Weight
from .inputs import export_with, signature_of

#: `tf.searchsorted` counts them in 32 bits.
_MAX_ROWS = 2**31 - 2


def _constant(layer: keras.layers.Layer, name: str, value: Any, dtype: Any) -> keras.Variable:
    """A variable, since a graph's constants share a limit of 2 GB."""
    initializer = lambda shape, dtype: value  # noqa: E731
    return layer.add_weight(
        tuple(value.shape), initializer, dtype, trainable=False, autocast=False, name=name
    )


class SortedTable(keras.layers.Layer):  # type: ignore[misc]
    def __init__(self, table: recore.Table) -> None:
        super().__init__()
        if has_random_init(table):
            raise recore.InvalidArgumentError(
                f"ids that table {table.name!r} has not seen read as random rows, which stock ops cannot "
                "make; call layer.table.configure(init=recore.Zeros()) first"
            )
        if len(table) > _MAX_ROWS:
            raise recore.InvalidArgumentError(
                f"table {table.name!r} has {len(table)} rows, and a portable model's has at most {_MAX_ROWS}"
            )
        keys, rows = sorted_rows(table)
        # The last is for ids past every key. Its row is that of an id that has none.
        self.keys = _constant(self, "keys", np.append(keys, np.iinfo(np.int64).max), "int64")
        self.rows, self.built = _constant(self, "rows", rows, "float32"), True

    def look_up(self, part: Part) -> tf.Tensor:
        keys, ids, unseen = self.keys.value, tf.reshape(part.keys, [-1]), self.keys.shape[0] - 1
        places = tf.searchsorted(keys, ids, out_type=tf.int64)
        places = tf.where(tf.gather(keys, places) == ids, places, unseen)
        if part.padding is not None:
            places = tf.where(ids == part.padding, tf.constant(unseen + 1, tf.int64), places)
        rows = tf.gather(self.rows.value, places)
        outer = tf.shape(part.keys, tf.int64)
        if part.mode is not None:
            bags, count = part.bag_of_each_key(), tf.size(part.bag_offsets(), tf.int64) - 1
            weighted = rows if part.weights is None else rows * part.shares()[:, None]
            rows = tf.math.unsorted_segment_sum(weighted, bags, count)
            if part.mode == "mean":
                rows /= tf.maximum(tf.math.unsorted_segment_sum(part.shares(), bags, count), 1)[:, None]
            outer = outer[:-1] if part.offsets is None else count[None]
        width = self.rows.shape[1]
        return inputs.with_width(tf.reshape(rows, tf.concat([outer, [width]], 0)), outer_shape(part), width)


def _of_any_batch(value: Any) -> Any:
    if isinstance(value, tf.RaggedTensor):
        return tf.RaggedTensorSpec(
            (None,) * (value.ragged_rank + 1) + value.flat_values.shape[1:],
            value.dtype,
            value.ragged_rank,
            value.row_splits.dtype,
        )
    if isinstance(value, tf.SparseTensor):
        return tf.SparseTensorSpec([None] * value.shape.rank, value.dtype)
    value = value if isinstance(value, keras.KerasTensor) else tf.convert_to_tensor(value)
    return tf.TensorSpec([None, *value.shape[1:]] if len(value.shape) else [], value.dtype)


class Portable(keras.Model):  # type: ignore[misc]
    """Runs the original's code on weights of its own. Keras cannot copy a model that is a subclass."""

    def __init__(self, model: keras.layers.Layer) -> None:
        super().__init__(name=model.name, autocast=False)
        layers = [it for it in model._flatten_layers() if isinstance(it, Embedding)]
        tables = {(it.table.store.name, it.table.name): it.table for it in layers}
        self._tables = [SortedTable(table) for table in tables.values()]
        by_name = dict(zip(tables, self._tables, strict=True))
        by_layer = {id(it): by_name[it.table.store.name, it.table.name] for it in layers}
        dense = [it for it in model.variables if not isinstance(it, Weight)]
        copies = [(it, _constant(self, f"dense_{at}", it.numpy(), it.dtype)) for at, it in enumerate(dense)]
        # Such as a `StringLookup`'s vocabulary.
        for at, it in enumerate(tf.train.TrackableView(model).descendants()):
            is_resource = isinstance(it, tf.saved_model.experimental.TrackableResource)
            if is_resource and not isinstance(it, ReferredTable):
                self._track_trackable(it, f"resource_{at}")

        called_with: dict[str, Any] = {}

        def run(given: Any) -> Any:
            called_with["signature"] = tf.nest.map_structure(_of_any_batch, given)
            look_up = scoped(inputs.stock_lookup, lambda layer, part: by_layer[id(layer)].look_up(part))
            with keras.StatelessScope([(old, new.value) for old, new in copies]), look_up:
                return model(given)

        # Functions, so that no save tracks the original.
        self._run = run
        self._signature: Callable[[], Any] = lambda: signature_of(model) or called_with.get("signature")
        self._convert_input_args, self._allow_non_tensor_positional_args = False, True
        self.supports_jit, self.built = False, True

    def call(self, inputs: Any) -> Any:
        return self._run(inputs)

    def get_config(self) -> dict[str, Any]:
        raise NotImplementedError("a portable model is only for `export`; save the original instead")

    @property
    def _default_save_signature(self) -> Any:
        signature = self._signature()
        return (
            None
            if signature is None
            else tf.function(lambda inputs: self(inputs), input_signature=[signature])
        )

    def export(
        self,
        filepath: Any,
        format: str = "tf_saved_model",
        verbose: Any = None,
        input_signature: Any = None,
        **options: Any,
    ) -> Any:
        if format != "tf_saved_model" or input_signature or self._signature() is None:
            return super().export(filepath, format, verbose, input_signature, **options)
        return export_with(self, self._default_save_signature, filepath, verbose)


def portable(model: keras.layers.Layer) -> keras.Model:
    """A copy for inference that needs none of recore's ops, so that any runtime can load its export.

    Each table becomes its sorted keys and a float32 matrix. Ids that a table has not seen must read as a
    constant, and ids must be integers.
    """
    if not isinstance(model, keras.layers.Layer) or not model.built:
        raise recore.InvalidArgumentError("portable takes a Keras model that has been built or called")
    copy = Portable(model)
    if (serve := copy._default_save_signature) is not None:
        serve.get_concrete_function()  # Whatever cannot be made portable fails now.
    return copy
