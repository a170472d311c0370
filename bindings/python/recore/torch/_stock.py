"""Lets PyTorch's own optimizers step the tables that they hold. Others pass through untouched.

Just before such a step, the tables take theirs, and their `.grad` reads as None until it is over.
"""

from __future__ import annotations

import functools
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

import recore

from . import _rules, _saving
from ._link import Link
from ._matrix import LEAVE_OUT
from ._steps import take_steps
from ._team import once
from ._weight import TableParameter

Group = dict[str, Any]

#: The key of the hooks below among an optimizer's own, whose keys count from 0.
_HOOK = -1

#: For each optimizer that holds tables, those that it has stepped.
_stepped: weakref.WeakKeyDictionary[Optimizer, set[Link]] = weakref.WeakKeyDictionary()


class TableOptimizer(Optimizer):
    """One that steps its tables itself. While it holds a table, the others leave that alone."""

    @abstractmethod
    def _note_holder(self, link: Link) -> None:
        """Another optimizer has come to hold the table."""


def tables_of(optimizer: Optimizer) -> Iterator[tuple[Group, TableParameter]]:
    for group in optimizer.param_groups:
        yield from ((group, it) for it in group["params"] if type(it) is TableParameter)


def _claim(optimizer: Optimizer, is_copy: bool) -> None:
    """Notes each table's rate before any schedule has scaled it."""
    for group, parameter in () if isinstance(optimizer, TableOptimizer) else tables_of(optimizer):
        link = parameter.link
        if isinstance(optimizer, torch.optim.LBFGS):
            raise recore.InvalidArgumentError(f"LBFGS cannot train table {link.table.name!r}; {LEAVE_OUT}")
        if optimizer not in link.holders:
            lr = float(group.get("initial_lr" if is_copy else "lr", group.get("lr")) or 0)
            link.holders[optimizer] = lr
            _stepped.setdefault(optimizer, set())
            if (owner := link.optimizer()) is not None:
                owner._note_holder(link)
            else:
                link.table._native.schedule_lr(lr, lr, True)


def _then_claim(method: Callable[..., None], is_copy: bool) -> Callable[..., None]:
    @functools.wraps(method)
    def claiming(self: Optimizer, *arguments: Any, **named: Any) -> None:
        method(self, *arguments, **named)
        _claim(self, is_copy)

    return claiming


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

    return (
        ((args[0], then_step, *args[2:]), kwargs)
        if len(args) > 1
        else (args, {**kwargs, "closure": then_step})
    )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for _, parameter in tables_of(optimizer):
        parameter.link.is_hidden = False


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _step(optimizer: Optimizer) -> None:
    # One that is hidden has had this step already, from an optimizer that wraps this one.
    groups = {it.link: group for group, it in tables_of(optimizer) if not it.link.is_hidden}
    if any(optimizer not in link.holders for link in groups):  # A script appended it to a group.
        _claim(optimizer, is_copy=False)
    steps = {link: link.steps for link in groups}
    own = [link for link in groups if link.optimizer() is None and not link.steps_in_backward]
    # A fused optimizer is left to unscale, and to skip an overflow.
    found_inf, scale = (getattr(optimizer, name, None) for name in ("found_inf", "grad_scale"))
    for link in own if scale is not None else ():
        if not link.is_unscaled:
            link.table.scale_gradients(1 / float(scale))  # type: ignore[arg-type]
            link.is_unscaled = True
    if found_inf is None or not found_inf:
        maximized = [link.table for link in own if groups[link].get("maximize")]
        for table in maximized:
            table.scale_gradients(-1)
        try:
            take_steps(own, lambda link: _prepare(optimizer, groups[link], link), keeps_gradients=True)
        finally:
            for table in maximized:
                table.scale_gradients(-1)
    for link, group in groups.items():
        if link.steps > steps[link] or (link.has_grad and link not in own):
            _count_step(optimizer, group, link)
        link.note_stock_step(is_its_own=link in own)


def _prepare(optimizer: Optimizer, group: Group, link: Link) -> None:
    """As a parameter's state does, a table's starts afresh with a new optimizer that has loaded none."""
    unscaled, stepped = link.holders[optimizer], _stepped[optimizer]
    rule, state = _rules.rule_of(optimizer, group, unscaled), optimizer.state.get(link.parameter(), {})
    owner = link.state_owner and link.state_owner()
    has_lost_state = link in stepped and owner not in (None, optimizer) and rule and _rules.has_state(rule)
    if has_lost_state and _rules.offer(link, None):
        raise recore.InvalidArgumentError(
            f"two optimizers take turns to step table {link.table.name!r}, which holds the state of only "
            "one; leave it out of the other, or give its layer a rule of its own with optimizer="
        )
    is_new = not state.get("step") and link.state_owner is not None and bool(rule and _rules.has_state(rule))
    # Other clients of servers may be training it, each with an optimizer of its own.
    is_shared = bool(link.table.store.servers)
    restart = is_new and (link.is_in_step or not is_shared)
    if _rules.offer(link, rule, restart, again=is_shared and owner is optimizer):
        if rule is None:
            raise _rules.no_rule(link, optimizer)
        _take_dense_state(link, state)
    if owner is not optimizer:
        link.state_owner = weakref.ref(optimizer)
    stepped.add(link)
    link.table._native.schedule_lr(float(group.get("lr") or 0), unscaled, False)


def _take_dense_state(link: Link, state: dict[str, Any]) -> None:
    """From an optimizer's state dict that was saved with PyTorch's own layer."""
    names = [name for name in _rules.STATE_NAMES if state.get(name) is not None and len(state[name])]
    if not names:
        return
    table, dense = link.table, torch.cat([state[name].to_dense() for name in names], dim=1)

    def write() -> None:
        keys = torch.arange(len(dense), device="cpu")
        table.steps = int(state.get("step", 1))
        _saving.fill(table, keys, torch.from_numpy(table.read(keys.numpy())), dense)

    once(table.store, f"the first step of table {table.name!r}", write)
    state.update({name: state[name][:0].clone() for name in names if name == "sum"})
    for name in set(names) - {"sum"}:
        del state[name]


def _count_step(optimizer: Optimizer, group: Group, link: Link) -> None:
    """In its state dict, which then tells a resumed optimizer from a new one."""
    if isinstance(optimizer, torch.optim.SGD) and not group["momentum"]:
        return
    state = optimizer.state[link.parameter()]
    if _rules.is_known(optimizer):
        state["step"] = state.get("step", torch.zeros((), device="cpu")) + 1


Optimizer.add_param_group = _then_claim(Optimizer.add_param_group, is_copy=False)  # type: ignore[method-assign]
Optimizer.__setstate__ = _then_claim(Optimizer.__setstate__, is_copy=True)  # type: ignore[method-assign]
register_optimizer_step_pre_hook(_on_any_step)
