"""The calls on gathered gradients that ranks make together, and how a rank with no inputs left takes part."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import recore

from .. import _native
from .._profiler import run_as
from ._backward import not_finite
from ._link import Link
from ._team import Team

_STEP, _NORM, _GRADIENTS = "an optimizer's step()", "the norm of a table's gradient", "a table's .grad"


def _team(link: Link) -> Team:
    if (team := Team.of(link.table.store)) is None:
        raise recore.ClosedError(f"store {link.table.store.name!r} is closed")
    return team


def take_steps(links: Sequence[Link], prepare: Callable[[Link], None], keeps_gradients: bool) -> None:
    """Steps those that have had a backward pass, on any rank. `prepare` gives each its rule and rate."""
    by_store: dict[str, list[Link]] = {}
    for link in links:
        if link.overflowed:
            raise not_finite()
        if link.is_used or link.is_in_step:
            by_store.setdefault(link.table.store.name, []).append(link)
    for group in by_store.values():
        used = [link for link in group if link.is_used]
        for link in used:
            prepare(link)
        due = _due_on_any_rank(group, used, prepare) if group[0].is_in_step else used
        if due:
            tables = _native.Tables([link.table._native for link in due])
            run_as("step", tables.apply_gradients if keeps_gradients else tables.step)
        for link in due:
            link.note_step(keeps_gradients)


def _due_on_any_rank(links: list[Link], used: list[Link], prepare: Callable[[Link], None]) -> list[Link]:
    """A rank that did not use one of them joins its step with no gradients."""
    if links[0].steps_in_backward:
        # The servers refuse this if a rank is still at a step, which would otherwise meet this rank's next.
        links[0].table.gradient_norm()
        return []
    rates = _team(links[0]).gather(
        _STEP, {link.table.name: link.table.lr for link in used}, may_be_joined=True
    )
    due = [link for link in links if any(link.table.name in it for it in rates)]
    for link in due:
        if not link.is_used:
            prepare(link)
    return due


def norm(link: Link, order: float) -> float:
    if link.is_in_step:
        _team(link).gather(_NORM, (link.table.name, order), may_be_joined=True)
    return math.nan if link.overflowed else link.table.gradient_norm(order)


def joint_gradients(link: Link) -> tuple[Any, Any, Any]:
    """As `Table.gradients`, of all the ranks together."""
    if not link.is_in_step:
        return link.table.gradients()
    team = _team(link)
    ranks = team.gather(_GRADIENTS, link.table.gradients(), may_be_joined=True)
    keys = np.unique(np.concatenate([keys for keys, _, _ in ranks]))
    grads, counts = np.zeros((len(keys), link.table.width), np.float32), np.zeros(len(keys), np.int64)
    for their_keys, their_grads, their_counts in ranks:
        places = np.searchsorted(keys, their_keys)
        grads[places] += their_grads / team.size
        counts[places] += their_counts
    return keys, grads, counts


def follow(store: recore.Store, team: Team) -> None:
    """Makes the other ranks' calls with no gradients, until all have run out of inputs."""
    for link in Link.all_in(store):
        link.discard()
    while calls := team.listen():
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
