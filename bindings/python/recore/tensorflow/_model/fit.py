"""What `fit`, `evaluate` and `predict` must know of tables."""

import math
import weakref
from contextlib import suppress
from typing import Any

import keras
import tensorflow as tf

import recore
from recore._patching import Function, scoped

from .._autodiff.anchors import Anchors
from .._optimizers import rules
from .._optimizers.steps import NOT_FINITE, is_in_train_function
from .._saving import copies
from .._wrapping import around
from .xla import is_built


@around(keras.Model, "make_train_function", "make_test_function", "make_predict_function")
def _refuse_stale_weights(make: Function, model: Any, force: bool = False) -> Any:
    """Keras calls these each time, and the layers only when it traces them."""
    for weight in model.weights if Anchors.alive else ():
        copies.check_not_stale(weight)
    return make(model, force)


class _DirectStep:
    """Keras checks each batch's types in Python, which with many features takes as long as the step.

    This calls the step's graph itself, for the batches that have the shapes of the first.
    """

    def __init__(self, step: Function, spec: Any) -> None:
        self._step, self._spec = step, spec
        self._is_dense = all(isinstance(it, tf.TensorSpec) for it in tf.nest.flatten(spec))
        self._graph: Any = None
        self._shapes: list[tuple[int, ...]] = []

    def is_for(self, spec: Any) -> bool:
        if spec is not self._spec and repr(spec) == repr(self._spec):
            self._spec = spec
        return spec is self._spec

    def __call__(self, iterator: Any) -> Any:
        if not self._is_dense:
            return self._step(iterator)
        tensors = tf.nest.flatten(batch := next(iterator))
        shapes = [it._shape_tuple() for it in tensors]
        if self._graph is None:
            step, spec = self._step, self._spec
            flat = tf.function(lambda *flat: step([tf.nest.pack_sequence_as(spec, flat)]), autograph=False)
            self._graph, self._shapes = flat.get_concrete_function(*tensors), shapes
        if shapes != self._shapes:
            return self._step([batch])
        return self._graph._call_flat(tensors, self._graph.captured_inputs)


class _TrainFunction:
    """Within `fit`, servers take a step while Keras prepares the next batch."""

    def __init__(self, model: Any) -> None:
        self._model, self._step = weakref.ref(model), model.train_function
        #: Whether a table's refusal of a gradient becomes a loss that is NaN.
        self.reports_nan = False
        self._copies_seen = 0
        is_graph = isinstance(self._step, tf.types.experimental.PolymorphicFunction)  # As in Keras 3.5.
        is_single = model.steps_per_execution == 1 and not model.run_eagerly
        self._is_plain = is_single and not is_graph and Anchors.any_in(model)
        self._direct: _DirectStep | None = None

    def _run(self, data: Any) -> Any:
        if not (self._is_plain and isinstance(data, tf.data.Iterator)):
            return self._step(data)
        if self._direct is None or not self._direct.is_for(data.element_spec):
            self._direct = _DirectStep(self._step, data.element_spec)
        return self._direct(data)

    def __call__(self, data: Any) -> Any:
        if self._copies_seen != copies.version and (model := self._model()):
            copies.after_step(model.trainable_weights)
            self._copies_seen = copies.version
        try:
            with scoped(is_in_train_function, True):
                logs = self._run(data)
        except tf.errors.InvalidArgumentError as error:
            if not (self.reports_nan and NOT_FINITE in error.message):
                raise
            logs = {"loss": math.nan}
        if self._model() not in copies.fitting:
            _finish_steps(self._model())
        return logs


@around(keras.Model, "make_train_function")
def _make_train_function(make: Function, model: Any, force: bool = False) -> Any:
    result = make(model, force)
    may_have_tables = Anchors.any_in(model) or not is_built(model)
    if may_have_tables and not isinstance(model.train_function, _TrainFunction):
        model.train_function = _TrainFunction(model)
    return result


def _finish_steps(model: Any) -> None:
    owners = filter(None, Anchors.owners(model.trainable_weights))
    for owner in {it.table.store.name: it for it in owners if it.table.store.servers}.values():
        owner.finish_step()


@around(keras.callbacks.CallbackList, "on_epoch_end")
def _end_epoch(on_epoch_end: Function, callbacks: Any, *args: Any, **named: Any) -> None:
    if isinstance(getattr(getattr(callbacks, "model", None), "train_function", None), _TrainFunction):
        _finish_steps(callbacks.model)
    on_epoch_end(callbacks, *args, **named)


@around(keras.Model, "fit")
def _fit(fit: Function, model: Any, *args: Any, **named: Any) -> Any:
    copies.fitting.append(model)
    rules.record_base_rate(getattr(model, "optimizer", None))  # Before a callback changes it.
    try:
        return fit(model, *args, **named)
    finally:
        copies.fitting.remove(model)
        if isinstance(model.train_function, _TrainFunction):
            model.train_function.reports_nan = False
            with suppress(recore.Error, tf.errors.OpError):  # One is left only if `fit` has another error.
                _finish_steps(model)


@around(keras.callbacks.TerminateOnNaN, "on_train_begin")
def _report_nan(on_train_begin: Function, callback: Any, *args: Any, **named: Any) -> None:
    on_train_begin(callback, *args, **named)
    if callback.model in copies.fitting and isinstance(callback.model.train_function, _TrainFunction):
        callback.model.train_function.reports_nan = True


@around(keras.callbacks.TensorBoard, "_log_weight_as_image")
def _draw_only_matrices(draw: Function, callback: Any, weight: Any, *args: Any, **named: Any) -> None:
    """An image with no rows aborts the process."""
    if weight.shape[:1] != [0] or not any(Anchors.owners([weight])):
        draw(callback, weight, *args, **named)
