"""Changes that a script makes to a table's parameter in place: initializing it, scaling it, and setting rows.

If ranks share the table, each makes the call, and the first one's values count.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

import recore

from .._bulk import sorted_keys
from . import _saving
from ._link import Link
from ._team import once


def seeded(init: recore.Init, generator: torch.Generator | None = None) -> recore.Init:
    """A seed that is left out is drawn from PyTorch's generator."""
    if getattr(init, "seed", 0) is not None:
        return init
    seed = torch.randint(2**62, (), generator=generator, device=generator.device if generator else "cpu")
    return replace(init, seed=int(seed))  # type: ignore[call-arg]


def _is_resumed(link: Link) -> bool:
    """Then a change comes from the model's constructor, which runs at every start."""
    if link.is_private or link.is_touched:
        return False
    return len(link.table) > 0 or bool(link.table.store.stats().get("read_only"))


def _edit(link: Link, change: Callable[[], bool]) -> None:
    if once(link.table.store, f"a change to the weight of table {link.table.name!r}", change):
        link.note_new_rows()


def initialize(link: Link, init: recore.Init) -> None:
    """Rows that the store had already stay, as if they had been loaded afterwards."""

    def change() -> bool:
        if _is_resumed(link):
            return False
        link.table.configure(init=init)
        link.table.clear()
        if link.padding is not None and init != recore.Zeros():
            link.table.write([link.padding], link.table.read([link.padding]))
        return True

    _edit(link, change)


def set_rows(table: recore.Table, keys: Tensor, rows: Tensor) -> None:
    """Their optimizer state stays, as a parameter's does."""
    has_state = table.state_width > 0 and len(table) > 0
    state = torch.from_numpy(table.read(keys.numpy(), state=True)[1]) if has_state else None
    _saving.fill(table, keys, rows, state)


def _check_unresumed(link: Link) -> None:
    if _is_resumed(link):
        raise recore.InvalidArgumentError(
            f"table {link.table.name!r} has rows from before this model was made, which this would "
            "overwrite. Initialize it only `if not len(layer.table)`, or to overwrite them, call "
            "layer.table.write(ids, rows)"
        )


def write(link: Link, keys: Tensor, rows: Tensor) -> None:
    def change() -> bool:
        if len(keys):
            _check_unresumed(link)
            set_rows(link.table, keys, rows)
        return len(keys) > 0

    _edit(link, change)


def transform(link: Link, factor: float, shift: float) -> None:
    """Multiplies every value and then adds to it, those of ids with no row too. `factor` is not negative."""
    table = link.table

    def change() -> bool:
        _check_unresumed(link)
        init = _transformed(table.init, table.width, factor, shift)
        keys = sorted_keys(table)
        for part in np.array_split(keys, 1 + (len(keys) * table.width >> 22)):
            set_rows(table, torch.from_numpy(part), torch.from_numpy(table.read(part)) * factor + shift)
        table.configure(init=init)
        if shift and link.padding is not None and not link.has_padding_row:
            table.write([link.padding], np.full((1, table.width), shift))
        return True

    _edit(link, change)


def _transformed(init: recore.Init, width: int, factor: float, shift: float) -> recore.Init:
    if isinstance(init, recore.Xavier):
        bound = init.gain * (6 / ((width if init.fan_in is None else init.fan_in) + width)) ** 0.5
        init = recore.Uniform(-bound, bound, init.seed)
    if isinstance(init, recore.Uniform):
        return replace(init, low=init.low * factor + shift, high=init.high * factor + shift)
    if isinstance(init, recore.Normal):
        return replace(init, mean=init.mean * factor + shift, std=init.std * factor)
    return recore.Constant(getattr(init, "value", 0.0) * factor + shift)
