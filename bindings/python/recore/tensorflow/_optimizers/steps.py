"""One step of all the tables that an optimizer holds."""

import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

import recore

from .. import _distribute
from .._autodiff.anchors import Anchors
from .._autodiff.row_gradients import RowGradients
from .._ops.library import ops
from .._ops.parts import as_arguments
from . import rules

#: In the error for a gradient that is not finite.
NOT_FINITE = "neither it nor any dense weight took this step"

#: Whether a model's own training function is running. Its caller finishes any step that is in the background.
is_in_train_function = ContextVar("is_in_train_function", default=False)


@dataclass(frozen=True)
class Update:
    owner: Anchors
    weight: Any
    gradients: RowGradients


def check_can_step(optimizer: Any, owner: Anchors, weight: Any) -> None:
    if optimizer.use_ema:
        raise recore.InvalidArgumentError(
            "use_ema cannot average a table's rows. Leave it out, or give the table's weight to another "
            "optimizer"
        )
    if optimizer.gradient_accumulation_steps and tf.distribute.get_strategy().num_replicas_in_sync > 1:
        raise recore.InvalidArgumentError(
            "a table cannot take gradient_accumulation_steps on several replicas; use a larger batch"
        )
    if isinstance(origin := getattr(owner.resource, "copy_of", None), str):
        raise recore.InvalidArgumentError(
            f"this model was loaded with a copy of {origin}, so training it would not change that store. "
            "To train the store, build the model on it and call load_weights. To train the copy, give the "
            "model's get_weights() to a keras.models.clone_model of it"
        )
    if not rules.is_known(optimizer) and owner.accepts_rule:
        raise rules.no_rule(optimizer, weight)


def step(optimizer: Any, updates: Sequence[Update], lr: Any) -> list[Any]:
    """Returns what the dense weights' step must wait for."""
    for update in updates:
        update.owner.optimizer = weakref.ref(optimizer)
    if tf.distribute.get_strategy().num_replicas_in_sync == 1:
        in_background = is_in_train_function.get() and all(it.owner.table.store.servers for it in updates)
        return _apply(optimizer, updates, lr, in_background)

    def step_once(strategy: Any, slices: Any, lr: Any) -> Any:
        done = _step_replicas(
            strategy, optimizer, updates, slices, strategy.experimental_local_results(lr)[0]
        )
        with tf.control_dependencies(done):
            return tf.constant(True)

    slices = [(it.gradients.indices, it.gradients.values) for it in updates]
    return [tf.distribute.get_replica_context().merge_call(step_once, (slices, tf.convert_to_tensor(lr)))]


def _step_replicas(
    strategy: Any, optimizer: Any, updates: Sequence[Update], slices: Any, lr: Any
) -> list[Any]:
    has_workers, own, checks, is_shared = _distribute.has_workers(strategy), [], [], False
    for update, (keys, values) in zip(updates, slices, strict=True):
        table = update.owner.table
        # With ranks, the servers join the workers' gradients themselves.
        is_gathered = has_workers and not (table.store.servers and table.store.stats()["ranks"])
        gradients = _distribute.gathered(strategy, keys, values, update.gradients.is_coalesced, is_gathered)
        first_worker_applies = is_gathered and bool(table.store.servers)
        is_shared |= first_worker_applies
        if _distribute.is_first_worker(strategy) or not first_worker_applies:
            own.append(replace(update, gradients=gradients))
        # Every worker checks, so that none waits for one whose step was refused.
        if first_worker_applies and table.nonfinite == "refuse":
            cause = f"recore: a gradient for table {table.name!r} is NaN or infinite, so {NOT_FINITE}"
            checks.append(tf.debugging.Assert(tf.reduce_all(tf.math.is_finite(gradients.values)), [cause]))
    with tf.control_dependencies(checks):
        done = _apply(optimizer, own, lr) if own else []
        with tf.control_dependencies(done):
            return [_distribute.wait_for_workers(strategy)] if is_shared else done


def _apply(optimizer: Any, updates: Sequence[Update], lr: Any, in_background: bool = False) -> list[Any]:
    parts, grads = zip(*(it.gradients.as_part() for it in updates), strict=True)
    firsts = {it.owner: it for it in reversed(updates)}
    done = ops.recore_step(
        **as_arguments([it.owner.handle for it in updates], parts),
        grads=[tf.cast(it, tf.float32) for it in grads],
        number=tf.cast(tf.convert_to_tensor(optimizer.iterations), tf.int64),
        lr=tf.cast(tf.convert_to_tensor(lr), tf.float32),
        unscaled=rules.base_rate(optimizer),
        rules=[rules.encoded_rule(optimizer, it.weight) if firsts[it.owner] is it else "" for it in updates],
        optimizer=rules.record_of(optimizer).id,
        in_background=int(in_background),
    )
    return [] if done is None else [done]
