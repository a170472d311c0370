"""State dicts that name a store's checkpoint in place of copying its rows."""

from __future__ import annotations

import json
import zlib
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

import recore
from recore._adapters import decoding, rollback_to

from .._tables import serialization
from .._tables.table_state import TableState
from ..distributed._rank_group import RankGroup, run_once

FIELD = "checkpoint"


@dataclass(frozen=True)
class Reference:
    """One table of one checkpoint. Only `uid` finds the checkpoint: `name` and `path` are for messages."""

    uid: str
    name: str
    path: str
    table: str
    width: int
    settings: dict[str, Any]
    #: A digest of the settings of each of the checkpoint's tables. PyTorch shows a module only its own
    #: entries, and the first one to load must know what its rollback would do to the others.
    digests: dict[str, int]
    #: The identity of each, which stays when it is configured.
    identities: dict[str, int] = field(default_factory=dict)

    def to_tensor(self) -> torch.Tensor:
        return torch.frombuffer(bytearray(json.dumps(asdict(self)).encode()), dtype=torch.uint8).clone()

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor) -> Reference:
        with decoding("its reference is"):
            reference = cls(**json.loads(bytes(tensor.tolist())))
            if not all(
                isinstance(it, dict) for it in (reference.settings, reference.digests, reference.identities)
            ):
                raise TypeError("expected objects")
        return reference


#: Inside `recore.torch.state_dict`: the references to save, by the names of store and table.
being_saved: ContextVar[dict[tuple[str, str], Reference] | None] = ContextVar("being_saved", default=None)


def _settings(table: recore.Table) -> dict[str, Any]:
    return dict(json.loads(table._native.settings()))


def _digest(table: recore.Table, fields: dict[str, Any]) -> int:
    """Of only these settings, so that one which a later release adds does not change it."""
    settings = _settings(table)
    return zlib.crc32(json.dumps([table.width, [settings.get(name) for name in fields]]).encode())


def take(store: recore.Store, name: str, metadata: Any) -> dict[tuple[str, str], Reference]:
    """Takes a checkpoint, and refers to each of its tables."""
    references = run_once(store, f"recore.torch.state_dict({name!r})", lambda: _take(store, name, metadata))
    return {(store.name, reference.table): reference for reference in references}


def _take(store: recore.Store, name: str, metadata: Any) -> list[Reference]:
    uid = store.checkpoint(name=name, metadata=metadata).uid
    tables = [store.table(table) for table in store.tables()]
    digests = {table.name: _digest(table, _settings(table)) for table in tables}
    identities = {table.name: table._info()["identity"] for table in tables}
    return [
        Reference(uid, name, str(store.path), table.name, table.width, _settings(table), digests, identities)
        for table in tables
    ]


def _is_same(table: recore.Table, reference: Reference) -> bool:
    """Whether the checkpoint has this same table, though perhaps with other settings."""
    identity = reference.identities.get(table.name)
    return identity is not None and identity == table._info()["identity"]


def _check_table(table: recore.Table, reference: Reference) -> None:
    if table.store.path is None:
        raise recore.InvalidArgumentError(
            f"its rows are in the store that was at {reference.path}, but this table is in memory only; "
            "build the model on that store"
        )
    if table.name != reference.table:
        raise recore.InvalidArgumentError(f"it was saved from table {reference.table!r}")
    now = {"width": table.width, **_settings(table)}
    must_match = {} if _is_same(table, reference) else reference.settings
    for name, saved in {"width": reference.width, **must_match}.items():
        if now.get(name) != saved:
            raise recore.InvalidArgumentError(
                f"it was saved with {name}={saved}, but the table has {now.get(name)}"
            )


def _roll_back(store: recore.Store, reference: Reference) -> None:
    if all(checkpoint.uid != reference.uid for checkpoint in store.checkpoints()):
        resharded = f", or it is in an earlier set of shards: open with checkpoint={reference.name!r}"
        raise recore.NotFoundError(
            f"the store at {store.path} does not have the checkpoint that was saved as {reference.name!r} "
            f"in {reference.path} (uid {reference.uid}): it is another store, or the checkpoint was "
            f"dropped, or a later one took its name{resharded if RankGroup.of(store) else ''}"
        )
    for table in (state.table for state in TableState.all_in(store)):
        saved = reference.digests.get(table.name)
        if not _is_same(table, reference) and saved != _digest(table, reference.settings):
            fault = "has other settings for" if table.name in reference.digests else "lacks"
            raise recore.InvalidArgumentError(
                f"checkpoint {reference.name!r} {fault} table {table.name!r}, which a module uses"
            )
    rollback_to(store, reference.uid)


def restore(table: recore.Table, tensor: torch.Tensor, load: object) -> None:
    """Puts the table's store at the checkpoint, once for each `load`."""
    reference, store_ref = Reference.from_tensor(tensor), serialization.StoreRef.of(table.store)
    _check_table(table, reference)
    if store_ref.load is not load:
        what = f"load_state_dict() of {reference.name!r} (uid {reference.uid})"
        run_once(table.store, what, lambda: _roll_back(table.store, reference))
        for state in TableState.all_in(table.store):
            state.after_load()
        store_ref.load, store_ref.loaded_uid = load, reference.uid
    elif store_ref.loaded_uid != reference.uid:
        raise recore.InvalidArgumentError(
            f"it needs its whole store at checkpoint {reference.name!r}, but another of the store's tables "
            "was just loaded from elsewhere"
        )
