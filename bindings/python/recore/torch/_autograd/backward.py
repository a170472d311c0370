"""Pushes a backward pass's gradients to the tables."""

from collections.abc import Callable, Iterable, Sequence

import torch

from .._tables.grad_state import not_finite
from .._tables.table_state import TableState

#: The backward pass that will call the hooks of these tables as it ends.
_hooked: dict[TableState, int] = {}


def _wants_gradient(state: TableState) -> bool:
    """Whether this backward pass adds to its `.grad`, which `autograd.grad` and `inputs=` may rule out."""
    # Autograd is switched off inside an operator, and finding the parameter's node needs it.
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False):
        node = torch.autograd.graph.get_gradient_edge(state.parameter()).node
    return bool(torch._C._will_engine_execute_node(node))


def push_gradients(states: Sequence[TableState], send: Callable[[list[int], bool], bool]) -> None:
    """Part `p` is for `states[p]`.

    `send(parts, step)` accumulates those parts, or steps with them, and says whether they were finite.
    """
    is_plain = torch.autograd._is_checkpoint_valid()  # True in a plain `backward()`.
    wanted = [
        part
        for part, state in enumerate(states)
        if state.requires_grad and (is_plain or _wants_gradient(state))
    ]
    for step in (False, True):
        if not (parts := [part for part in wanted if states[part].steps_in_backward == step]):
            continue
        chosen = dict.fromkeys(states[part] for part in parts)
        for state in chosen:
            state.before_backward()
            if step and (optimizer := state.optimizer()):
                optimizer._prepare(state)
        overflowed = not send(parts, step)
        if overflowed and step:
            raise not_finite(may_be_earlier=states[0].cache is not None)
        for state in chosen:
            state.grad.after_backward(state.shows_grad, step, overflowed)
            state.steps += step
            if state.hooks:
                _call_hooks_at_the_end(state)
    if wanted and states[0].is_sync:
        materialize_grads(TableState.all_in(states[0].table.store))


def _call_hooks_at_the_end(state: TableState) -> None:
    def call() -> None:
        del _hooked[state]
        for hook in list(state.hooks.values()):
            hook(state.parameter())

    if _hooked.get(state) != (this_pass := torch._C._current_graph_task_id()):
        _hooked[state] = this_pass
        torch.autograd.Variable._execution_engine.queue_callback(call)


def materialize_grads(states: Iterable[TableState]) -> None:
    """Gives each a `.grad`, so that clipping and unscaling take a norm even on ranks that did not use it."""
    for state in states:
        if state.requires_grad and not state.steps_in_backward:
            state.grad.materialize()
