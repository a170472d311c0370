"""A save that takes a checkpoint of a table's store, and names it in place of copying the rows."""

from __future__ import annotations

import json
import os
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import recore
from recore._adapters import decoding
from recore._patching import scoped

from . import retention


@dataclass(frozen=True)
class Reference:
    """One table of one checkpoint."""

    #: Of the checkpoint. A store with no directory has none.
    uid: str | None
    #: A digest of each table's counts, to show which have changed since.
    digests: dict[str, int]
    #: Of all the store's tables, as in `Table._info`.
    client: int | None
    writers: list[dict[str, Any]]
    table: str = ""

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def decode(cls, text: str | bytes) -> Reference:
        with decoding("a table's reference is"):
            reference = cls(**json.loads(text))
            _ = dict(reference.digests)  # These fail now, and not halfway through a load.
            _ = [(it["client"], it["shard"], int(it["time"])) for it in reference.writers]
        return reference


@dataclass
class Save:
    #: Its path, if it has one.
    file: str | None = None
    is_in_memory: bool = False
    references: dict[str, Reference] = field(default_factory=dict)
    leases: list[retention.Lease] = field(default_factory=list)


current: ContextVar[Save | None] = ContextVar("save", default=None)


@contextmanager
def scope(file: Any = None, is_in_memory: bool = False) -> Iterator[Save]:
    """Joins the save in progress, or starts one. It takes one checkpoint of each store."""
    if (save := current.get()) is not None:
        yield save
        return
    path = retention.absolute(file) if isinstance(file, str | os.PathLike) else None
    overwritten = retention.checkpoints_in(path) if path else {}
    with scoped(current, Save(path, is_in_memory)) as save:
        yield save
    if path and (save.references or overwritten):
        retention.release_unless_copied(path, overwritten)
        retention.mark_unread(path)
    if save.references:
        retention.drop_released()


def digests(stats: dict[str, Any]) -> dict[str, int]:
    return {name: zlib.crc32(f"{it['steps']} {it['rows']}".encode()) for name, it in stats["tables"].items()}


def reference_to(table: recore.Table) -> Reference:
    with scope() as save:
        if table.store.name not in save.references:
            save.references[table.store.name] = _take(table.store, save)
        return replace(save.references[table.store.name], table=table.name)


def _take(store: recore.Store, save: Save) -> Reference:
    stats, uid = store.stats(), None
    infos = [store.table(name)._info() for name in stats["tables"]]
    writers = sorted((writer for it in infos for writer in it["writers"]), key=lambda it: it["time"])
    latest = list({(it["client"], it["shard"]): it for it in writers}.values())
    if store.path is not None:
        metadata = retention.metadata_for(save.file, save.is_in_memory)
        head = None if stats["changed"] else store.current_checkpoint()
        # With neither a file nor an array to go by, each table's save comes on its own.
        is_repeat = head is not None and head.metadata == metadata and not (save.file or save.is_in_memory)
        if stats["read_only"] or is_repeat:
            uid = head.uid if head else None
        else:
            uid = store.checkpoint(name=f"keras-{secrets.token_hex(8)}", metadata=metadata).uid
            save.leases += [retention.Lease(store, uid)] if save.is_in_memory else []
    return Reference(uid, digests(stats), infos[0]["client"], latest)
