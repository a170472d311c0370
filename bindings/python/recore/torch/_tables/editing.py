"""Changes that a script makes to a table's parameter in place: initializing it, scaling it, and setting rows.

If ranks share the table, each makes the call, and rank 0's values are used.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

import recore
from recore._adapters import is_read_only, needs_seed, sorted_keys

from ..distributed._rank_group import run_once
from . import serialization
from .table_state import TableState


def seeded(init: recore.Init, generator: torch.Generator | None = None) -> recore.Init:
    """A seed that is left out is drawn from PyTorch's generator."""
    if not needs_seed(init):
        return init
    seed = torch.randint(2**62, (), generator=generator, device=generator.device if generator else "cpu")
    return replace(init, seed=int(seed))  # type: ignore[call-arg]


def _is_resumed(state: TableState) -> bool:
    """Whether its rows predate the model. An edit then comes from a constructor, run at every start."""
    if state.is_private or state.is_touched:
        return False
    return len(state.table) > 0 or is_read_only(state.table.store)


def _edit(state: TableState, change: Callable[[], bool]) -> None:
    if run_once(state.table.store, f"a change to the weight of table {state.table.name!r}", change):
        state.after_edit()


def initialize(state: TableState, init: recore.Init) -> None:
    """Rows that the store had already stay, as if they had been loaded afterwards."""

    def change() -> bool:
        if _is_resumed(state):
            return False
        state.table.configure(init=init)
        state.table.clear()
        if state.padding is not None and init != recore.Zeros():
            state.table.write([state.padding], state.table.read([state.padding]))
        return True

    _edit(state, change)


def set_rows(table: recore.Table, keys: Tensor, rows: Tensor) -> None:
    """Their optimizer state stays, as a parameter's does."""
    has_state = table.state_width > 0 and len(table) > 0
    state = torch.from_numpy(table.read(keys.numpy(), state=True)[1]) if has_state else None
    serialization.fill(table, keys, rows, state)


def _check_unresumed(state: TableState) -> None:
    if _is_resumed(state):
        raise recore.InvalidArgumentError(
            f"table {state.table.name!r} has rows from before this model was made, which this would "
            "overwrite. Initialize it only `if not len(layer.table)`, or to overwrite them, call "
            "layer.table.write(ids, rows)"
        )


def write(state: TableState, keys: Tensor, rows: Tensor) -> None:
    def change() -> bool:
        if len(keys):
            _check_unresumed(state)
            set_rows(state.table, keys, rows)
        return len(keys) > 0

    _edit(state, change)


def transform(state: TableState, factor: float, shift: float) -> None:
    """Multiplies every value and then adds to it, those of ids with no row too. `factor` is not negative."""
    table = state.table

    def change() -> bool:
        _check_unresumed(state)
        init = _transformed(table.init, table.width, factor, shift)
        keys = sorted_keys(table)
        for part in np.array_split(keys, 1 + (len(keys) * table.width >> 22)):
            set_rows(table, torch.from_numpy(part), torch.from_numpy(table.read(part)) * factor + shift)
        table.configure(init=init)
        if shift and state.masked_id is not None:
            table.write([state.padding], np.full((1, table.width), shift))
        return True

    _edit(state, change)


def _transformed(init: recore.Init, width: int, factor: float, shift: float) -> recore.Init:
    if isinstance(init, recore.Xavier):
        bound = init.gain * (6 / ((width if init.fan_in is None else init.fan_in) + width)) ** 0.5
        init = recore.Uniform(-bound, bound, init.seed)
    if isinstance(init, recore.Uniform):
        return replace(init, low=init.low * factor + shift, high=init.high * factor + shift)
    if isinstance(init, recore.Normal):
        return replace(init, mean=init.mean * factor + shift, std=init.std * factor)
    return recore.Constant(getattr(init, "value", 0.0) * factor + shift)
