"""The Keras layer."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf
from keras.src import backend
from keras.src.backend.common.name_scope import current_path

import recore
from recore import _arguments as arguments
from recore._adapters import offer_size, pop_settings

from .._ops import inputs
from .._ops.parts import look_up
from .._ops.plans import Combiner, Lookup
from .._optimizers import rules
from .._saving import arrays, copies, loads
from .._saving.resource import ReferredTable
from .._weight import NO_MATRIX, Weight
from . import tables
from .initializers import initialize

_KERAS = tuple(map(int, keras.__version__.split(".")[:2]))
_NO_LORA = "a table has no lora_rank: a step already moves only the rows that it names"
_NO_QUANTIZATION = (
    'Keras cannot quantize a table: give it row_dtype=, or call layer.table.configure(dtype="bf16")'
)


class _NotQuantizedError(recore.InvalidArgumentError, NotImplementedError):
    """`Model.quantize` warns of these, and goes on."""


class LookupLayer(keras.layers.Layer):  # type: ignore[misc]
    """A layer whose first argument is ids."""

    def __init__(self, **options: Any) -> None:
        if keras.backend.backend() != "tensorflow":
            raise recore.InvalidArgumentError(f"Keras must run on TensorFlow, not {keras.backend.backend()}")
        if _KERAS < (3, 5):  # Earlier ones make floats of NumPy's ids.
            raise recore.InvalidArgumentError(
                f"the layers need Keras 3.5 or later; this is {keras.__version__}"
            )
        keras.layers.Layer.__init__(self, **{"autocast": False, **options})
        self.supports_jit = False  # So `Model.compile` leaves XLA off.
        self._convert_input_args = False  # Keras would narrow a list of ids, or make floats of it.
        self._allow_non_tensor_positional_args = True


@keras.saving.register_keras_serializable("recore")
class Embedding(LookupLayer, keras.layers.Embedding):  # type: ignore[misc]
    """As `keras.layers.Embedding`, for any 64-bit ids, or strings: dense, ragged or sparse.

    Write `Embedding(input_dim, output_dim)`, `Embedding(output_dim)` or `Embedding(table)`. The last two may
    have a combiner next. `input_dim` is no limit on the ids: it is the height of the layer's matrix.

    Args:
        table: A `recore.Table`. Without one, the layer has a new table in memory.
        combiner: Pools the last axis of the ids, as in `tf.nn.embedding_lookup_sparse`.
        padding_id: An id that reads as zeros, is never trained, and is masked or left out of its bag.
        carry_rows: Whether saves hold the table's contents. If not, they refer to a checkpoint of its store.
        **options: Any layer's, and for a new table `create_table`'s, with `row_dtype` for its `dtype`.
    """

    def __init__(
        self,
        table: recore.Table | int | None = None,
        output_dim: int | Combiner | None = None,
        embeddings_initializer: Any = "uniform",
        embeddings_regularizer: Any = None,
        embeddings_constraint: Any = None,
        mask_zero: bool = False,
        weights: Any = None,
        *,
        input_dim: int | None = None,
        combiner: Combiner | None = None,
        padding_id: int | str | None = None,
        carry_rows: bool = True,
        **options: Any,
    ) -> None:
        settings = pop_settings(options)
        _pop_unused(options)
        super().__init__(**options)
        if isinstance(output_dim, str) and combiner is None:
            combiner, output_dim = output_dim, None
        if not isinstance(table, recore.Table | ReferredTable | None):
            if None not in (input_dim, output_dim):
                raise recore.InvalidArgumentError(
                    "the first argument is input_dim or output_dim, but both were named"
                )
            table, input_dim, output_dim = (
                (None, input_dim, table) if output_dim is None else (None, table, output_dim)
            )
        self.combiner: Any = combiner and arguments.choice("the combiner", combiner, "sum", "mean", "sqrtn")
        self.input_dim = (
            None if input_dim is None else arguments.integer("input_dim", input_dim, 1, 2**63 - 1)
        )
        self.padding_id = None if padding_id is None else arguments.signed_key(padding_id, "padding_id")
        self.mask_zero = bool(mask_zero)
        if self.mask_zero and self.padding_id:
            raise recore.InvalidArgumentError("give mask_zero or a padding_id, and not both")
        self.embeddings_initializer = keras.initializers.get(embeddings_initializer)
        self.embeddings_regularizer = keras.regularizers.get(embeddings_regularizer)
        self.embeddings_constraint = keras.constraints.get(embeddings_constraint)
        if self.input_dim is None and (self.embeddings_regularizer or self.embeddings_constraint):
            raise recore.InvalidArgumentError(f"a regularizer or constraint needs a matrix, but {NO_MATRIX}")

        self._resource = tables.resource_for(table, output_dim, carry_rows, settings)
        self.output_dim = self.table.width
        offer_size(self.table, self.input_dim)
        with backend.name_scope(self.name, caller=self):
            weight = Weight(self._resource.anchors, self.input_dim or 0, self.output_dim)
        weight.regularizer, weight.constraint = self.embeddings_regularizer, self.embeddings_constraint
        self._track_variable(weight)
        self._anchor, self._has_path = weight, weights is not None
        self.lora_enabled, self.lora_rank = False, None
        self.built = True
        with tf.init_scope():
            initialize(self._resource.anchors, weight, self.embeddings_initializer)
            if weights is not None:
                is_listed = isinstance(weights, list) and len(weights) == 1 and np.ndim(weights[0]) != 1
                arrays.load(self._resource.anchors, weight, weights[0] if is_listed else weights, True)

    @property
    def table(self) -> recore.Table:
        """The table, for use outside the model."""
        return self._resource.table

    @property
    def embeddings(self) -> Weight:
        """The rows of the ids below `input_dim`, as a weight."""
        if self.input_dim is None:
            raise recore.InvalidArgumentError(NO_MATRIX)
        return self._anchor

    @property
    def masked_id(self) -> int | None:
        return 0 if self.mask_zero else self.padding_id

    def build(self, input_shape: Any = None) -> None:
        """The table is there from the start."""

    def __call__(self, *args: Any, **named: Any) -> Any:
        first = [named.pop("inputs")] if "inputs" in named else []  # Keras's name for the ids.
        return super().__call__(*first, *args, **named)

    def _set_path(self) -> None:
        """Keras's layer makes its weight at its first call, and so with the path of the layers around it."""
        if not self._has_path and (path := current_path()):
            self._anchor._path, self._has_path = f"{path}/embeddings", True

    def call(self, ids: Any, weights: Any = None) -> Any:
        """Gives a row for each id or, with a combiner, for each bag. `weights` have the ids' layout."""
        self._set_path()
        return look_up_all([self], [ids], [weights])[0]

    def compute_mask(self, ids: Any, mask: Any = None) -> Any:
        if self.masked_id is None or self.combiner or isinstance(ids, tf.RaggedTensor | tf.SparseTensor):
            return None
        if isinstance(ids, keras.KerasTensor):
            return None if ids.sparse or is_ragged(ids) else _mask_of(ids, self.masked_id)
        return inputs.keys(ids) != self.masked_id

    def compute_output_shape(self, ids_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (*(ids_shape[:-1] if self.combiner else ids_shape), self.output_dim)

    def compute_output_spec(self, ids: keras.KerasTensor, weights: Any = None) -> keras.KerasTensor:
        self._set_path()
        shape = self.compute_output_shape(ids.shape)
        ragged = {"ragged": True} if is_ragged(ids) and len(shape) > 2 else {}
        return keras.KerasTensor(shape, self.compute_dtype, **ragged)

    def get_config(self) -> dict[str, Any]:
        names = ("input_dim", "output_dim", "combiner", "padding_id", "mask_zero")
        objects = [f"embeddings_{it}" for it in ("initializer", "regularizer", "constraint")]
        objects.append("activity_regularizer")
        return {
            **keras.layers.Layer.get_config(self),
            "table": tables.to_config(self._resource),
            **{name: getattr(self, name) for name in names},
            **{name: keras.saving.serialize_keras_object(getattr(self, name)) for name in objects},
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Embedding:
        table = tables.from_config(config.get("table"), config.get("output_dim"))
        regularizer = keras.regularizers.get(config.get("activity_regularizer"))
        layer = cls(**{**config, "table": table, "activity_regularizer": regularizer})
        if layer._resource.anchors.is_referred:
            copies.mark_current([layer._anchor], tables.copy_being_made())
        return layer

    def _lookup_dependency(self, name: str, *args: Any) -> Any:
        """A `tf.train.Checkpoint` of Keras's own layer has its matrix under this name."""
        return self._anchor if name == "_embeddings" else super()._lookup_dependency(name, *args)

    def enable_lora(self, *args: Any, **named: Any) -> NoReturn:
        raise recore.InvalidArgumentError(_NO_LORA)

    def quantize(self, *args: Any, **named: Any) -> NoReturn:
        raise _NotQuantizedError(_NO_QUANTIZATION)

    def save_own_variables(self, store: Any) -> None:
        copies.check_not_stale(self._anchor)
        for field, tensor in self._resource.save().items():
            store[field] = tensor.numpy()
        optimizer = self._resource.anchors.optimizer
        if optimizer and (live := optimizer()) is not None:
            store["base_lr"] = np.array(rules.base_rate(live))

    def load_own_variables(self, store: Any) -> None:
        saved, owner = {field: store[field][...] for field in store.keys()}, self._resource.anchors  # noqa: SIM118
        with loads.scope() as load:
            if list(saved) == ["0"]:  # That of Keras's own layer.
                arrays.load(owner, self._anchor, saved["0"])
            else:
                self._resource.load(saved, self._anchor)
            if "base_lr" in saved:
                load.base_rates[owner] = float(saved["base_lr"])


def look_up_all(layers: Sequence[Embedding], ids: Sequence[Any], weights: Sequence[Any]) -> list[Any]:
    """One call for each store."""
    plans = []
    for layer, its_ids, its_weights in zip(layers, ids, weights, strict=True):
        copies.check_not_stale(layer._anchor)
        if layer.mask_zero and inputs.are_strings(its_ids):
            raise recore.InvalidArgumentError(
                'mask_zero masks the id 0, which no string is; write padding_id=""'
            )
        padding = layer.masked_id if layer.combiner else layer.padding_id
        plans.append(Lookup(layer.output_dim, layer.combiner, padding).plan(its_ids, its_weights))
    if stock_lookup := inputs.stock_lookup.get():
        results = [stock_lookup(layer, part) for layer, (part, _) in zip(layers, plans, strict=True)]
    else:
        handles = [it._resource.anchors.handle for it in layers]
        results = look_up(handles, [it._anchor.anchor() for it in layers], [part for part, _ in plans])
    return [
        tf.cast(finish(rows), layer.compute_dtype)
        for layer, (_, finish), rows in zip(layers, plans, results, strict=True)
    ]


def _mask_of(ids: keras.KerasTensor, masked_id: int) -> keras.KerasTensor:
    return keras.ops.not_equal(_Hash()(ids) if ids.dtype == "string" else ids, masked_id)


@keras.saving.register_keras_serializable("recore")
class _Hash(keras.Operation):  # type: ignore[misc]
    def call(self, strings: tf.Tensor) -> tf.Tensor:
        return inputs.keys(strings)

    def compute_output_spec(self, strings: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(strings.shape, "int64")


def is_ragged(ids: keras.KerasTensor) -> bool:
    return getattr(ids, "ragged", False)


def _pop_unused(options: dict[str, Any]) -> None:
    """Those of Keras's arguments that a table has no use for."""
    if options.pop("input_length", None) is not None:
        warnings.warn("Argument `input_length` is deprecated. Just remove it.", stacklevel=3)
    options.pop("lora_alpha", None)
    if options.pop("lora_rank", None):
        raise recore.InvalidArgumentError(_NO_LORA)
    if options.pop("quantization_config", None):
        raise recore.InvalidArgumentError(_NO_QUANTIZATION)
    if "store" in options:
        raise recore.InvalidArgumentError("to use a store, write Embedding(store.create_table(name, width))")
