"""A save that takes a checkpoint of a table's store, and names it in place of copying the rows."""

from __future__ import annotations

import json
import os
import secrets
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import recore

from ._anchors import Anchors

#: In a checkpoint's metadata: the file that refers to it, and the sum of its tables' steps.
_FILE, _STEPS = "keras_file", "keras_steps"


@dataclass(frozen=True)
class Reference:
    """One table at one moment."""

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
        try:
            reference = cls(**json.loads(text))
            (
                dict(reference.digests),
                [(it["client"], it["shard"], int(it["time"])) for it in reference.writers],
            )
        except (ValueError, TypeError, KeyError) as cause:
            raise recore.InvalidArgumentError(
                f"a table's reference is damaged, or from a later release ({cause!r})"
            ) from None
        return reference


class Lease:
    """Keeps a checkpoint while an array refers to it, or for good once that has been written out."""

    def __init__(self, store: recore.Store, uid: str) -> None:
        self._release = weakref.finalize(self, _unwanted.append, (store.name, uid))

    def keep(self) -> None:
        self._release.detach()


@dataclass
class Save:
    #: Its path, if it has one.
    file: str | None = None
    is_in_memory: bool = False
    references: dict[str, Reference] = field(default_factory=dict)
    leases: list[Lease] = field(default_factory=list)


_current: ContextVar[Save | None] = ContextVar("save", default=None)

#: Stores' names, with the uids of checkpoints that nothing refers to. A store's head waits here for the next.
_unwanted: list[tuple[str, str]] = []


def current() -> Save | None:
    return _current.get()


@contextmanager
def scope(file: Any = None, is_in_memory: bool = False, suffix: str = "") -> Iterator[Save]:
    """Joins the save that is under way, or else is one. It takes one checkpoint of each store."""
    if (save := _current.get()) is not None:
        yield save
        return
    path = _absolute(file) if isinstance(file, str | os.PathLike) else None
    overwrites = path is not None and os.path.exists(path + suffix)
    token = _current.set(save := Save(path, is_in_memory))
    try:
        yield save
    finally:
        _current.reset(token)
    if save.references:
        # `BackupAndRestore` has copied the file that was there.
        release(path if overwrites else None, spare=2)


def _absolute(file: Any) -> str:
    path = str(os.fspath(file))
    return path if "://" in path else os.path.abspath(path)


def release(file: Any, spare: int = 0) -> None:
    """Drops the checkpoints of that file, but for those of its last `spare` moments."""
    for store in _stores() if file else ():
        notes = [(it.uid, it.metadata) for it in store.checkpoints() if isinstance(it.metadata, dict)]
        own = [(uid, note[_STEPS]) for uid, note in notes if note.get(_FILE) == _absolute(file)]
        spared = list(dict.fromkeys(steps for _, steps in reversed(own)))[:spare]
        _unwanted.extend((store.name, uid) for uid, steps in own if steps not in spared)
    for name, uid in list(_unwanted):
        with suppress(recore.Error):
            with suppress(recore.NotFoundError):
                recore.find(name).drop_checkpoint(uid)
            _unwanted.remove((name, uid))


def _stores() -> list[recore.Store]:
    stores = {}
    for owner in list(Anchors.alive):
        with suppress(recore.Error):
            if not owner.carries_rows and (store := owner.table.store).stats().get("path"):
                stores[store.name] = store
    return list(stores.values())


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
        note = {_FILE: save.file, _STEPS: sum(it["steps"] for it in stats["tables"].values())}
        head = None if stats["changed"] else store.current_checkpoint()
        is_loose = save.file is None and not save.is_in_memory
        if stats["read_only"] or (head and is_loose and head.metadata == {**note, "kept": True}):
            uid = head.uid if head else None
        else:
            uid = store.checkpoint(
                name=f"keras-{secrets.token_hex(8)}", metadata={**note, "kept": is_loose}
            ).uid
            save.leases += [Lease(store, uid)] if save.is_in_memory else []
    return Reference(uid, digests(stats), infos[0]["client"], latest)
