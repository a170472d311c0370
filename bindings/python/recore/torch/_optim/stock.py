"""Lets PyTorch's own optimizers step the tables that they hold. Others pass through untouched.

Just before such a step, the tables take theirs, and their `.grad` reads as None until it is over.
"""

import weakref
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

import recore
from recore._patching import Function, around

from .._parameter.virtual_tensor import EXCLUDE_TABLES
from .._parameter.weight import TableParameter
from .._tables import serialization
from .._tables.steps import take_steps
from .._tables.table_state import TableState
from ..distributed._rank_group import run_once
from . import rules

Group = dict[str, Any]

#: The key of the hooks below among an optimizer's own, whose keys count from 0.
_HOOK = -1

#: For each optimizer that holds tables, those that it has stepped.
_stepped: weakref.WeakKeyDictionary[Optimizer, set[TableState]] = weakref.WeakKeyDictionary()


class TableOptimizer(Optimizer):
    """One that steps its tables itself. While it holds a table, the others leave that alone."""

    @abstractmethod
    def _on_stock_optimizer(self, state: TableState) -> None:
        """Called when a stock optimizer is given the table too."""


def tables_of(optimizer: Optimizer) -> Iterator[tuple[Group, TableParameter]]:
    for group in optimizer.param_groups:
        yield from ((group, it) for it in group["params"] if type(it) is TableParameter)


def _claim(optimizer: Optimizer, is_copy: bool) -> None:
    """Records each table's rate before any schedule has scaled it."""
    for group, parameter in () if isinstance(optimizer, TableOptimizer) else tables_of(optimizer):
        state = parameter.table_state
        if isinstance(optimizer, torch.optim.LBFGS):
            raise recore.InvalidArgumentError(
                f"LBFGS cannot train table {state.table.name!r}; {EXCLUDE_TABLES}"
            )
        if optimizer not in state.stock_lrs:
            lr = float(group.get("initial_lr" if is_copy else "lr", group.get("lr")) or 0)
            state.stock_lrs[optimizer] = lr
            _stepped.setdefault(optimizer, set())
            if (owner := state.optimizer()) is not None:
                owner._on_stock_optimizer(state)
            else:
                state.table._native.schedule_lr(lr, lr, True)


@around(Optimizer, "add_param_group")
def _add_param_group(add: Function, self: Optimizer, *arguments: Any, **named: Any) -> None:
    add(self, *arguments, **named)
    _claim(self, is_copy=False)


@around(Optimizer, "__setstate__")
def _set_state(set_state: Function, self: Optimizer, *arguments: Any, **named: Any) -> None:
    set_state(self, *arguments, **named)
    _claim(self, is_copy=True)


def _on_any_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if optimizer in _stepped:  # The user's hooks then see the step as they would a dense one.
        before: Any = optimizer._optimizer_step_pre_hooks
        after: Any = optimizer._optimizer_step_post_hooks
        before[_HOOK], after[_HOOK] = _before_step, _after_step
        before.move_to_end(_HOOK)
        after.move_to_end(_HOOK, last=False)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if (closure := args[1] if len(args) > 1 else kwargs.get("closure")) is None:
        return _step(optimizer)

    def then_step() -> Any:
        loss = closure()
        _step(optimizer)
        return loss

    if len(args) > 1:
        return (args[0], then_step, *args[2:]), kwargs
    return args, {**kwargs, "closure": then_step}


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for _, parameter in tables_of(optimizer):
        parameter.table_state.grad.unhide()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _step(optimizer: Optimizer) -> None:
    # One that is hidden has had this step already, from an optimizer that wraps this one.
    groups = {
        it.table_state: group for group, it in tables_of(optimizer) if not it.table_state.grad.is_hidden
    }
    if any(optimizer not in state.stock_lrs for state in groups):  # A script appended it to a group.
        _claim(optimizer, is_copy=False)
    steps = {state: state.steps for state in groups}
    known: dict[tuple[int, float], recore.Optimizer | None] = {}

    def prepare(state: TableState) -> None:
        group, unscaled = groups[state], state.stock_lrs[optimizer]
        if (key := (id(group), unscaled)) not in known:
            known[key] = rules.rule_of(optimizer, group, unscaled)
        _prepare(optimizer, group, state, known[key], unscaled)

    own = [state for state in groups if state.optimizer() is None and not state.steps_in_backward]
    # A fused optimizer is left to unscale, and to skip an overflow.
    found_inf, scale = (getattr(optimizer, name, None) for name in ("found_inf", "grad_scale"))
    for state in own if scale is not None else ():
        state.grad.unscale(1 / float(scale))  # type: ignore[arg-type]
    if found_inf is None or not found_inf:
        maximized = [state.table for state in own if groups[state].get("maximize")]
        for table in maximized:
            table.scale_gradients(-1)
        try:
            take_steps(own, prepare, keeps_gradients=True)
        finally:
            for table in maximized:
                table.scale_gradients(-1)
    for state, group in groups.items():
        if state.steps > steps[state] or (state.grad.exists and state not in own):
            _count_step(optimizer, group, state)
        state.grad.hide(defers=state not in own)


def _prepare(
    optimizer: Optimizer, group: Group, state: TableState, rule: recore.Optimizer | None, unscaled: float
) -> None:
    """As a parameter's state does, a table's starts afresh with a new optimizer that has loaded none."""
    stepped, param_state = _stepped[optimizer], optimizer.state.get(state.parameter(), {})
    owner = state.last_optimizer and state.last_optimizer()
    is_stateful = rule is not None and rules.has_state(rule)
    if is_stateful and state in stepped and owner not in (None, optimizer) and rules.offer(state, None):
        raise recore.InvalidArgumentError(
            f"two optimizers take turns to step table {state.table.name!r}, which holds the state of only "
            "one; leave it out of the other, or give its layer its own optimizer="
        )
    is_new = is_stateful and not param_state.get("step") and state.last_optimizer is not None
    # Other clients of servers may be training it, each with an optimizer of its own.
    is_shared = bool(state.table.store.servers)
    restart = is_new and (state.is_sync or not is_shared)
    if rules.offer(state, rule, restart, again=is_shared and owner is optimizer):
        if rule is None:
            raise rules.no_rule(state, optimizer)
        _take_dense_state(state, param_state)
    if owner is not optimizer:
        state.last_optimizer = weakref.ref(optimizer)
    stepped.add(state)
    state.table._native.schedule_lr(float(group.get("lr") or 0), unscaled, False)


def _take_dense_state(state: TableState, param_state: dict[str, Any]) -> None:
    """From an optimizer's state dict that was saved with PyTorch's own layer."""
    names = [
        name for name in rules.STATE_NAMES if param_state.get(name) is not None and len(param_state[name])
    ]
    if not names:
        return
    table, dense = state.table, torch.cat([param_state[name].to_dense() for name in names], dim=1)

    def write() -> None:
        keys = torch.arange(len(dense), device="cpu")
        table.steps = int(param_state.get("step", 1))
        serialization.fill(table, keys, torch.from_numpy(table.read(keys.numpy())), dense)

    run_once(table.store, f"the first step of table {table.name!r}", write)
    param_state.update({name: param_state[name][:0].clone() for name in names if name == "sum"})
    for name in set(names) - {"sum"}:
        del param_state[name]


def _count_step(optimizer: Optimizer, group: Group, state: TableState) -> None:
    """In its state dict, which then tells a resumed optimizer from a new one."""
    if isinstance(optimizer, torch.optim.SGD) and not group["momentum"]:
        return
    param_state = optimizer.state[state.parameter()]
    if rules.is_known(optimizer):
        param_state["step"] = param_state.get("step", torch.zeros((), device="cpu")) + 1


register_optimizer_step_pre_hook(_on_any_step)
