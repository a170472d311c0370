"""What data parallelism needs of a model's tables: that all ranks train the same ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

import recore
from recore._adapters import is_read_only

from .._tables import serialization
from .._tables.table_state import TableState
from ..distributed._rank_group import RankGroup

_NOT_SHARED = (
    "it is in this process alone, so each rank would train a copy of its own. Write store = "
    "recore.torch.distributed.open() on every rank, and give its layer store=store"
)


def replicate(
    states: Sequence[TableState], group: dist.ProcessGroup | None, device: torch.device, copies: bool
) -> None:
    """A table that is not on servers must be frozen. If it `copies`, every rank then gets rank 0's rows."""
    size = dist.get_world_size(group)
    for state in states if size > 1 else ():
        store = state.table.store
        if (ranks := RankGroup.of(store)) is not None and ranks.size < size:
            raise recore.InvalidArgumentError(
                f"the store of table {state.table.name!r} was opened by {ranks.size} of the {size} ranks; "
                "open it once they have all started, which under Lightning is in setup()"
            )
        if store.servers:
            continue
        state.refusal = _NOT_SHARED
        if state.requires_grad and not is_read_only(store):
            raise recore.InvalidArgumentError(f"table {state.table.name!r} cannot be trained: {_NOT_SHARED}")
        if copies and not is_read_only(store):
            _broadcast(state, group, device)


def _broadcast(state: TableState, group: dist.ProcessGroup | None, device: torch.device) -> None:
    is_source = dist.get_rank(group) == 0
    box: list[Any] = [serialization.export(state.table) if is_source else None]
    dist.broadcast_object_list(box, group=group, device=device, group_src=0)
    if not is_source:
        serialization.restore(state.table, box[0])
        state.after_load()
