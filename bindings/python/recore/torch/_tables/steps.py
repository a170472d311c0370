"""Steps and norms of accumulated gradients. In synchronous training, they are collective calls."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import recore
from recore import _native
from recore._trace import run_profiled

from ..distributed._rank_group import RankGroup
from .grad_state import not_finite
from .table_state import TableState

_STEP, _NORM, _GRADIENTS = "an optimizer's step()", "the norm of a table's gradient", "a table's .grad"


def _require_ranks(state: TableState) -> RankGroup:
    if (ranks := RankGroup.of(state.table.store)) is None:
        raise recore.ClosedError(f"store {state.table.store.name!r} is closed")
    return ranks


def take_steps(
    states: Sequence[TableState], prepare: Callable[[TableState], None], keeps_gradients: bool
) -> list[TableState]:
    """Steps and returns those that have had a backward pass, on any rank.

    `prepare` gives each its rule and rate.
    """
    stepped: list[TableState] = []
    by_store: dict[str, list[TableState]] = {}
    for state in states:
        if state.grad.overflowed:
            raise not_finite()
        if state.grad.is_local or state.is_sync:
            by_store.setdefault(state.table.store.name, []).append(state)
    for group in by_store.values():
        used = [state for state in group if state.grad.is_local]
        for state in used:
            prepare(state)
        due = _due_on_any_rank(group, used, prepare) if group[0].is_sync else used
        if due:
            tables = _native.Tables([state.table._native for state in due])
            run_profiled("step", tables.apply_gradients if keeps_gradients else tables.step)
        for state in due:
            state.steps += 1
            state.grad.after_step(keeps_gradients)
        stepped += due
    return stepped


def _due_on_any_rank(
    states: list[TableState], used: list[TableState], prepare: Callable[[TableState], None]
) -> list[TableState]:
    """A rank that did not use one of them joins its step with no gradients."""
    if states[0].steps_in_backward:
        # The servers refuse this if a rank is still at a step, which would pair with this rank's next.
        states[0].table.gradient_norm()
        return []
    rates = _require_ranks(states[0]).all_gather(
        _STEP, {state.table.name: state.table.lr for state in used}, may_be_joined=True
    )
    due = [state for state in states if any(state.table.name in it for it in rates)]
    for state in due:
        if not state.grad.is_local:
            prepare(state)
    return due


def norm(state: TableState, order: float) -> float:
    if state.is_sync:
        _require_ranks(state).all_gather(_NORM, (state.table.name, order), may_be_joined=True)
    return math.nan if state.grad.overflowed else state.table.gradient_norm(order)


def all_reduce_gradients(state: TableState) -> tuple[Any, Any, Any]:
    """As `Table.gradients`, of all the ranks together."""
    if not state.is_sync:
        return state.table.gradients()
    ranks = _require_ranks(state)
    by_rank = ranks.all_gather(_GRADIENTS, state.table.gradients(), may_be_joined=True)
    keys = np.unique(np.concatenate([keys for keys, _, _ in by_rank]))
    grads, counts = np.zeros((len(keys), state.table.width), np.float32), np.zeros(len(keys), np.int64)
    for their_keys, their_grads, their_counts in by_rank:
        places = np.searchsorted(keys, their_keys)
        grads[places] += their_grads / ranks.size
        counts[places] += their_counts
    return keys, grads, counts


def shadow_steps(store: recore.Store, ranks: RankGroup) -> None:
    """For `Join`: makes the other ranks' calls with no gradients, until all have run out of inputs."""
    for state in TableState.all_in(store):
        state.grad.discard()
    while calls := ranks.next_calls():
        what, first = calls[0]
        if what == _NORM:
            store.table(first[0]).gradient_norm(first[1])
        elif what == _STEP:
            rates = {name: lr for _, theirs in reversed(calls) for name, lr in theirs.items()}
            tables = [store.table(name) for name in rates]
            for table in tables:
                if table.lr != (lr := rates[table.name]):
                    table._native.schedule_lr(lr, table._info()["base_lr"], True)
            store.step(tables)
