"""A Keras optimizer scales, accumulates and clips a table's gradient. Then the table takes the step."""

import weakref
from typing import Any

import keras
import tensorflow as tf

from recore._patching import Function

from .._autodiff.anchors import Anchors
from .._autodiff.row_gradients import RowGradients
from .._ops.inputs import check_outside_xla
from .._saving import copies, loads
from .._weight import Weight
from .._wrapping import around
from . import rules, steps
from .slots import Accumulator, Slot

_Optimizer = keras.optimizers.Optimizer


@around(_Optimizer, "add_variable_from_reference")
def _add_slot(
    add: Function, optimizer: Any, reference_variable: Any, name: Any = None, *args: Any, **named: Any
) -> Any:
    (owner,) = Anchors.owners([reference_variable])
    if owner is None:
        return add(optimizer, reference_variable, name, *args, **named)
    weight = owner.weight_of(reference_variable)
    path = getattr(weight, "path", weight.name).replace("/", "_").replace(":", "_") + f"_{name or 'var'}"
    with keras.src.backend.name_scope(optimizer.name, caller=optimizer):
        if name == "gradient_accumulator":
            slot = Accumulator(path, weight.shape[1])
        else:
            earlier = sum(isinstance(it, Slot) and it.is_for(weight) for it in optimizer._variables)
            slot = Slot(optimizer, owner, weight, path, earlier)
    optimizer._track_variable(slot)
    return slot


@around(_Optimizer, "assign")
def _assign(assign: Function, optimizer: Any, variable: Any, value: Any) -> None:
    """Some optimizers copy weights into their variables, and back. Under those, a table has its own rule."""
    if not isinstance(variable, Slot | Weight):
        assign(optimizer, variable, value)


@around(_Optimizer, "apply")
def _apply(apply: Function, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
    grads, given = list(grads), None if trainable_variables is None else list(trainable_variables)
    weights = optimizer._trainable_variables if given is None else given
    for at, (grad, owner) in enumerate(zip(grads, Anchors.owners(weights), strict=False)):
        if owner is not None and grad is not None:
            weight = owner.weight_of(weights[at])
            check_outside_xla()
            steps.check_can_step(optimizer, owner, weight)
            grads[at] = RowGradients.of(grad, weight)
            _defer_decay(optimizer)
    return apply(optimizer, grads, given)


@around(keras.optimizers.LossScaleOptimizer, "check_finite")
def _check_finite(check_finite: Function, optimizer: Any, grads: Any) -> Any:
    return check_finite(optimizer, [it.values if isinstance(it, tf.IndexedSlices) else it for it in grads])


@around(_Optimizer, "_backend_increment_gradient_accumulators")
def _accumulate(increment: Function, optimizer: Any, grads: Any, *given: Any) -> Any:
    pairs = list(zip(grads, given[0] if given else optimizer._accumulated_gradients, strict=False))
    totals = [(it, grad.concat(it.accumulated)) for grad, it in pairs if isinstance(grad, RowGradients)]
    rest = [tf.zeros(it.shape) if isinstance(grad, RowGradients) else grad for grad, it in pairs]
    result = increment(optimizer, rest, *given)
    for accumulator, total in totals:
        accumulator.assign(total)
    return result


@around(_Optimizer, "_clip_gradients")
def _clip(clip: Function, optimizer: Any, grads: Any) -> Any:
    def rebuilt(grad: Any, values: Any) -> Any:
        if not isinstance(grad, RowGradients):
            return values
        # Keras's clipping by the global norm makes a gradient dense.
        return grad.with_values(values).coalesced() if optimizer.global_clipnorm else grad.with_values(values)

    if not (optimizer.clipnorm or optimizer.clipvalue or optimizer.global_clipnorm):
        return clip(optimizer, grads)
    values = [it.values if isinstance(it, RowGradients) else it for it in grads]
    return list(map(rebuilt, grads, clip(optimizer, values)))


def _defer_decay(optimizer: Any) -> None:
    """Until the tables have stepped. It is set on the instance, since a subclass may have its own."""
    held, own = weakref.ref(optimizer), type(optimizer)._apply_weight_decay

    def decay(variables: Any) -> None:
        if not any(Anchors.owners(variables)):
            own(held(), variables)

    vars(optimizer).setdefault("_apply_weight_decay", decay)


@around(_Optimizer, "_backend_update_step")
def _step(update: Function, optimizer: Any, grads: Any, variables: Any, learning_rate: Any) -> Any:
    """The tables go first, so that no dense weight moves if they refuse."""
    triples = list(zip(Anchors.owners(variables), variables, grads, strict=True))
    updates = [steps.Update(owner, owner.weight_of(it), grad) for owner, it, grad in triples if owner]
    if not updates:
        return update(optimizer, grads, variables, learning_rate)
    copies.after_step([it.weight for it in updates])
    dense = [(it, grad) for owner, it, grad in triples if not owner]
    with tf.control_dependencies(steps.step(optimizer, updates, learning_rate)):
        if dense:
            optimizer._apply_weight_decay([it for it, _ in dense])
            update(optimizer, [grad for _, grad in dense], [it for it, _ in dense], learning_rate)
    return None


@around(_Optimizer, "load_own_variables")
def _record_load(load_own_variables: Function, optimizer: Any, store: Any) -> None:
    load_own_variables(optimizer, store)
    if (load := loads.current.get()) and len(store.keys()) == len(optimizer.variables):
        load.optimizers.append(optimizer)
        # A saved config has only the current rate, which a callback may have lowered.
        for owner in Anchors.owners(optimizer._trainable_variables):
            if owner in load.base_rates:
                rules.record_of(optimizer).base_lr = load.base_rates[owner]


@around(_Optimizer, "set_weights")
def _set_state(set_weights: Function, optimizer: Any, weights: Any) -> None:
    pairs = list(zip(optimizer._variables, weights, strict=False))
    own = [(it, value) for it, value in pairs if isinstance(it, Slot | Accumulator)]
    set_weights(optimizer, [it.value if isinstance(it, Slot | Accumulator) else value for it, value in pairs])
    for slot, value in own:
        slot.assign(value)
