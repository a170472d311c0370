"""What data parallelism needs of a model's tables: that all ranks train the same ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

import recore

from . import _saving
from ._link import Link
from ._team import Team

_ALONE = (
    "it is in this process alone, so each rank would train a copy of its own. Write store = "
    "recore.torch.distributed.open() on every rank, and give its layer store=store"
)


def replicate(
    links: Sequence[Link], group: dist.ProcessGroup | None, device: torch.device, copies: bool
) -> None:
    """A table that is not on servers must be frozen. If it `copies`, every rank then gets rank 0's rows."""
    size = dist.get_world_size(group)
    for link in links if size > 1 else ():
        store = link.table.store
        if (team := Team.of(store)) is not None and team.size < size:
            raise recore.InvalidArgumentError(
                f"the store of table {link.table.name!r} was opened by {team.size} of the {size} ranks; open "
                "it once they have all started, which under Lightning is in setup()"
            )
        if store.servers:
            continue
        link.refusal = _ALONE
        if link.requires_grad and not store.stats().get("read_only"):
            raise recore.InvalidArgumentError(f"table {link.table.name!r} cannot be trained: {_ALONE}")
        if copies and not store.stats().get("read_only"):
            _broadcast(link, group, device)


def _broadcast(link: Link, group: dist.ProcessGroup | None, device: torch.device) -> None:
    is_source = dist.get_rank(group) == 0
    box: list[Any] = [_saving.export(link.table) if is_source else None]
    dist.broadcast_object_list(box, group=group, device=device, group_src=0)
    if not is_source:
        _saving.restore(link.table, box[0])
        link.note_load()
