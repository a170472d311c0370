"""A load that puts a table's store at the checkpoint that a save refers to."""

from __future__ import annotations

import functools
from dataclasses import asdict
from typing import Any

import recore
from recore import _bulk as bulk

from . import _copies as copies
from . import _loads as loads
from ._anchors import Anchors
from ._references import Reference, digests


def load(owner: Anchors, weight: Any, reference: Reference) -> None:
    """Puts the table's store at the moment of the save."""
    table = owner.table
    if reference.table != table.name:
        raise recore.InvalidArgumentError(
            f"what was saved is table {reference.table!r}, and not {table.name!r}"
        )
    weights = [weight] if weight is not None else owner.weights()
    if loads.keeps_rows():
        copies.mark(weights, None)
    with loads.scope() as load:
        load.weights += weights
        if reference.uid is None:
            check = functools.partial(_check_unchanged, table, reference)
            load.changes.append(loads.Change(owner, lambda: _note_loaded(load), check))
        elif table.store.name not in load.checkpoints:
            load.checkpoints[table.store.name] = reference.uid
            change = loads.Change(
                owner,
                lambda: _roll_back(table.store, reference, load),
                lambda: _check(owner, reference, load),
            )
            load.changes.append(change)
        elif load.checkpoints[table.store.name] != reference.uid:
            raise recore.InvalidArgumentError("the tables of one store must come from one save")


def _check_unchanged(table: recore.Table, reference: Reference) -> None:
    if digests(table.store.stats()).get(table.name) != reference.digests.get(table.name):
        raise recore.InvalidArgumentError(
            f"table {table.name!r} has changed since the save, which could take no checkpoint of its store, "
            "so nothing was loaded. Give the store a path, or the layer carry_rows=True. For the dense "
            'weights alone, load within recore.tensorflow.loading("keep")'
        )


def _check(owner: Anchors, reference: Reference, load: loads.Load) -> None:
    store, uid = owner.table.store, str(reference.uid)
    if store.path is None or all(it.uid != uid for it in store.checkpoints()):
        raise recore.NotFoundError(
            f"store {store.name!r} lacks the checkpoint that has the rows of this save (uid {uid}), so "
            "nothing was loaded: it is another store, or the checkpoint was dropped, or a later save to that "
            "file replaced it"
        )
    stats = store.stats()
    if bulk.is_at(store, uid) or stats["read_only"]:
        return
    others = {id(it) for it in copies.weights_on(store)} - {id(it) for it in load.weights}
    if any(id(it) in others for model in copies.fitting for it in model.trainable_weights):
        raise recore.InvalidArgumentError(
            f"loading this model would roll back store {store.name!r}, which another is being fitted on; "
            "load it in a process that has opened the store with read_only=True"
        )
    own = {it.table.name for it in Anchors.owners(load.weights) if it and it.table.store.name == store.name}
    for name, digest in digests(stats).items():
        if name not in own and digest != reference.digests.get(name):
            loads.check_may_erase(f"the changes to table {name!r}, which is in the same store")
        is_alike = digest == reference.digests.get(name)
        loads.check_other_writers(owner, store.table(name), asdict(reference), is_alike)


def _roll_back(store: recore.Store, reference: Reference, load: loads.Load) -> None:
    moves = not bulk.is_at(store, str(reference.uid))
    bulk.go_to(store, str(reference.uid))
    _note_loaded(load)
    if moves:
        copies.leave_behind(load.weights, copies.weights_on(store))


def _note_loaded(load: loads.Load) -> None:
    is_copy = any(copies.copy_of(it) is not None for it in load.weights)
    copies.mark(load.weights, object() if is_copy else None)
