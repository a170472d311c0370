"""What `fit`, `evaluate` and `predict` must know of tables."""

from __future__ import annotations

import math
import weakref
from contextlib import suppress
from typing import Any

import keras
import tensorflow as tf

import recore

from . import _copies as copies
from . import _rules as rules
from ._anchors import Anchors
from ._steps import NOT_FINITE, is_in_train_function
from ._wrapping import Function, around
from ._xla import is_built


@around(keras.Model, "make_train_function", "make_test_function", "make_predict_function")
def _refuse_stale_weights(make: Function, model: Any, force: bool = False) -> Any:
    """Keras calls these each time, and the layers only when it traces them."""
    for weight in model.weights if Anchors.alive else ():
        copies.check_not_stale(weight)
    return make(model, force)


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
        #: The spec of the last dataset's batches, and `_traced` for it.
        self._spec, self._graph = None, None

    def _run(self, data: Any) -> Any:
        """Keras checks each batch's types in Python. With many features, that takes as long as the step."""
        if not (self._is_plain and isinstance(data, tf.data.Iterator)):
            return self._step(data)
        if data.element_spec is not self._spec:
            is_same = self._spec is not None and repr(data.element_spec) == repr(self._spec)
            self._graph = self._graph if is_same else _traced(self._step, data.element_spec)
            self._spec = data.element_spec
        if self._graph is None:
            return self._step(data)
        return self._graph._call_flat(tf.nest.flatten(next(data)), self._graph.captured_inputs)

    def __call__(self, data: Any) -> Any:
        if self._copies_seen != copies.version and (model := self._model()):
            copies.note_step(model.trainable_weights)
            self._copies_seen = copies.version
        token = is_in_train_function.set(True)
        try:
            logs = self._run(data)
        except tf.errors.InvalidArgumentError as error:
            if not (self.reports_nan and NOT_FINITE in error.message):
                raise
            logs = {"loss": math.nan}
        finally:
            is_in_train_function.reset(token)
        if self._model() not in copies.fitting:
            _finish_steps(self._model())
        return logs


def _traced(step: Function, spec: Any) -> Any:
    """The step on such a batch, unless its shapes vary: Keras traces a batch with the shape that it has."""
    specs = tf.nest.flatten(spec)
    if not all(isinstance(it, tf.TensorSpec) and it.shape.is_fully_defined() for it in specs):
        return None
    flat_step = tf.function(lambda *flat: step([tf.nest.pack_sequence_as(spec, flat)]), autograph=False)
    return flat_step.get_concrete_function(*(tf.TensorSpec(it.shape, it.dtype) for it in specs))


@around(keras.Model, "make_train_function")
def _make_train_function(make: Function, model: Any, force: bool = False) -> Any:
    result = make(model, force)
    if (Anchors.any_in(model) or not is_built(model)) and not isinstance(
        model.train_function, _TrainFunction
    ):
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
    rules.note_base_rate(getattr(model, "optimizer", None))  # Before a callback changes it.
    try:
        return fit(model, *args, **named)
    finally:
        copies.fitting.remove(model)
        if isinstance(model.train_function, _TrainFunction):
            model.train_function.reports_nan = False
            with suppress(recore.Error, tf.errors.OpError):  # One is left only if `fit` has another error.
                _finish_steps(model)


@around(keras.callbacks.TerminateOnNaN, "on_train_begin")
def _let_it_act(on_train_begin: Function, callback: Any, *args: Any, **named: Any) -> None:
    on_train_begin(callback, *args, **named)
    if callback.model in copies.fitting and isinstance(callback.model.train_function, _TrainFunction):
        callback.model.train_function.reports_nan = True
