"""Wraps the few functions of Keras that must know of tables. Other models pass through them untouched.

Keras has no way for a weight to take its own gradient, or for a layer to refuse a format.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeAlias

import keras
import tensorflow as tf
from keras.src.legacy.saving import legacy_h5_format

from recore import InvalidArgumentError

from . import _gradients
from ._anchors import Anchors
from ._handles import handle_of
from ._inputs import check_outside_xla

Function: TypeAlias = Callable[..., Any]


def _around(owner: object, name: str) -> Callable[[Function], None]:
    """The decorated function takes the original first."""

    def replace(wrapper: Function) -> None:
        original = getattr(owner, name)
        setattr(
            owner, name, functools.wraps(original)(lambda *args, **named: wrapper(original, *args, **named))
        )

    return replace


@_around(keras.optimizers.Optimizer, "apply")
def _step_tables(apply: Function, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
    grads, given = list(grads), None if trainable_variables is None else list(trainable_variables)
    weights = optimizer._trainable_variables if given is None else given
    taken: dict[Anchors, list[tf.IndexedSlices]] = defaultdict(list)
    for at, (grad, owner) in enumerate(zip(grads, Anchors.owners(weights), strict=False)):
        if owner is not None and grad is not None:
            _check_can_step(grad)
            taken[owner].append(grad)
            grads[at] = tf.zeros(weights[at].shape)
    result = apply(optimizer, grads, given)  # First, so that a call which Keras refuses changes no table.
    for owner, gradients in taken.items():
        owner.has_stepped = True
        _gradients.step(handle_of(owner.table), gradients, optimizer.loss_scale_factor)
    return result


def _check_can_step(grad: Any) -> None:
    check_outside_xla()
    if tf.distribute.get_strategy().num_replicas_in_sync > 1:
        raise InvalidArgumentError("recore's tables cannot be trained by several tf.distribute replicas")
    if not isinstance(grad, tf.IndexedSlices):
        raise InvalidArgumentError(
            "a table's gradient must stay tf.IndexedSlices, but it was made dense. Edit only its .values, "
            "leave the layer's weight out of penalties, and look rows up before a tf.while_loop or tf.map_fn"
        )


@_around(keras.optimizers.LossScaleOptimizer, "check_finite")
def _keep_slices(check_finite: Function, optimizer: Any, grads: Any) -> Any:
    return check_finite(optimizer, [it.values if isinstance(it, tf.IndexedSlices) else it for it in grads])


@_around(legacy_h5_format, "save_model_to_hdf5")
def _refuse_legacy_files(save: Function, model: Any, *args: Any, **named: Any) -> Any:
    if any(Anchors.owners(model.weights)):
        raise InvalidArgumentError("a .h5 file cannot hold recore's tables: use .keras or .weights.h5")
    return save(model, *args, **named)


@_around(keras.layers.TFSMLayer, "save_own_variables")
def _refuse_to_lose_training(save: Function, layer: Any, store: Any) -> Any:
    if any(owner and owner.has_stepped for owner in Anchors.owners(layer.weights)):
        raise InvalidArgumentError("Keras's files cannot hold a TFSMLayer's trained tables: use model.export")
    return save(layer, store)
