"""Wraps each way to save or load weights, so that it handles all of a model's tables atomically."""

from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src import backend
from keras.src.legacy.saving import legacy_h5_format
from keras.src.saving import saving_lib
from tensorflow.python.checkpoint import checkpoint_management

from recore import InvalidArgumentError
from recore._patching import Function, scoped

from .._autodiff.anchors import Anchors
from .._wrapping import around
from . import arrays, loads, references, retention


@around(keras.layers.Layer, "get_weights")
def _get_weights(get_weights: Function, layer: Any) -> Any:
    if not Anchors.any_in(layer):
        return get_weights(layer)
    with references.scope(is_in_memory=True):
        pairs = zip(layer.weights, Anchors.owners(layer.weights), strict=True)
        return [arrays.array_of(owner, weight) if owner else weight.numpy() for weight, owner in pairs]


@around(keras.layers.Layer, "set_weights")
def _set_weights(set_weights: Function, layer: Any, weights: Any) -> None:
    if not Anchors.any_in(layer) or len(layer.weights) != len(weights):
        set_weights(layer, weights)
        return
    with loads.scope(lambda: layer.weights):
        for weight, owner, value in zip(layer.weights, Anchors.owners(layer.weights), weights, strict=True):
            if owner is None or isinstance(value, backend.Variable):
                weight.assign(value)
            else:
                arrays.load(owner, weight, value)


@around(keras.Model, *filter(lambda it: hasattr(keras.Model, it), ["set_state_tree"]))
def _set_state_tree(set_state_tree: Function, model: Any, state_tree: Any) -> Any:
    with loads.scope(lambda: _variables_of(model)):
        return set_state_tree(model, state_tree)


def _variables_of(saveable: Any) -> Iterator[Any]:
    if Anchors.any_in(saveable):
        yield from saveable.variables
        yield from getattr(getattr(saveable, "optimizer", None), "variables", ())


@around(saving_lib, "save_model", "save_weights_only")
def _save_to_file(save: Function, model: Any, filepath: Any, *args: Any, **named: Any) -> Any:
    with references.scope(filepath):
        return save(model, filepath, *args, **named)


@around(saving_lib, "_save_state")
def _save_state(save: Function, *args: Any, **named: Any) -> Any:
    with references.scope():
        return save(*args, **named)


@around(saving_lib, "_load_state")
def _load_state(load_state: Function, saveable: Any, *args: Any, **named: Any) -> None:
    is_outermost = loads.current.get() is None
    with loads.scope(lambda: _variables_of(saveable)) as load:
        load_state(saveable, *args, **named)
        # Keras raises an error for these once it has loaded the rest.
        failed = any(value for name, value in named.items() if name.startswith("failed_"))
        load.is_aborted = is_outermost and failed and not named.get("skip_mismatch")


@around(keras.callbacks.BackupAndRestore, "on_train_end")
def _drop_backups(on_train_end: Function, callback: Any, *args: Any, **named: Any) -> None:
    on_train_end(callback, *args, **named)
    if callback.delete_checkpoint and Anchors.any_in(callback.model):
        retention.release(callback._weights_path)


@around(keras.callbacks.BackupAndRestore, "on_train_begin")
def _resume(on_train_begin: Function, *args: Any, **named: Any) -> None:
    with scoped(loads.is_resuming, True):
        on_train_begin(*args, **named)


@around(keras.callbacks.EarlyStopping, "on_epoch_end")
def _keep_best_until_exit(on_epoch_end: Function, *args: Any, **named: Any) -> None:
    with scoped(retention.is_transient, True):
        on_epoch_end(*args, **named)


@around(type(keras.export.ExportArchive()), "track")
def _track_tables(track: Function, archive: Any, resource: Any) -> None:
    """Keras does not find a resource within nested lists and dicts."""
    track(archive, resource)
    for owner in dict.fromkeys(filter(None, Anchors.owners(getattr(resource, "weights", ())))):
        track(archive, owner.resource)


@around(tf.train.Checkpoint, "_write")
def _write_checkpoint(write: Function, checkpoint: Any, file_prefix: Any, *args: Any, **named: Any) -> Any:
    with references.scope(file_prefix):
        return write(checkpoint, file_prefix, *args, **named)


@around(tf.train.Checkpoint, "read")
def _read_checkpoint(read: Function, checkpoint: Any, *args: Any, **named: Any) -> Any:
    def variables() -> list[Any]:
        if not (Anchors.alive and tf.executing_eagerly()):
            return []
        found = tf.train.TrackableView(checkpoint).descendants()
        found = [it for it in found if isinstance(it, tf.Variable | backend.Variable)]
        return found if any(Anchors.owners(found)) else []

    with loads.scope(variables):
        return read(checkpoint, *args, **named)


@around(checkpoint_management, "_delete_file_if_exists")
def _drop_with_file(delete: Function, filespec: str) -> None:
    """For `tf.train.CheckpointManager`."""
    delete(filespec)
    if filespec.endswith(".index"):
        retention.release(filespec.removesuffix(".index"))


@around(legacy_h5_format, "save_model_to_hdf5")
def _refuse_legacy_files(save: Function, model: Any, *args: Any, **named: Any) -> Any:
    if Anchors.any_in(model):
        raise InvalidArgumentError("a .h5 file cannot hold recore's tables: use .keras or .weights.h5")
    return save(model, *args, **named)


@around(keras.layers.TFSMLayer, "save_own_variables")
def _refuse_to_lose_training(save: Function, layer: Any, store: Any) -> Any:
    if any(owner and owner.optimizer for owner in Anchors.owners(layer.weights)):
        raise InvalidArgumentError("Keras's files cannot hold a TFSMLayer's trained tables: use model.export")
    return save(layer, store)
