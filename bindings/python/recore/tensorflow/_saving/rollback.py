"""A load that puts a table's store at the checkpoint that a save refers to."""

import functools
from dataclasses import asdict
from typing import Any

import recore
from recore import _adapters as adapters

from .._autodiff.anchors import Anchors
from . import copies, loads
from .references import Reference, digests


def load(owner: Anchors, weight: Any, reference: Reference) -> None:
    """Puts the table's store at the checkpoint of the save."""
    table = owner.table
    if reference.table != table.name:
        raise recore.InvalidArgumentError(
            f"what was saved is table {reference.table!r}, and not {table.name!r}"
        )
    weights = [weight] if weight is not None else owner.weights()
    if loads.keeps_rows() or adapters.is_copy(table.store):
        copies.mark_current(weights, None)
    with loads.scope() as load:
        load.weights += weights
        if reference.uid is None:
            check = functools.partial(_check_unchanged, table, reference)
            load.changes.append(loads.Change(owner, lambda: _mark_loaded(load), check))
        elif table.store.name not in load.checkpoints:
            load.checkpoints[table.store.name] = reference.uid
            apply = functools.partial(_roll_back, table.store, reference, load)
            load.changes.append(loads.Change(owner, apply, lambda: _check(owner, reference, load)))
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
    if adapters.is_at(store, uid) or stats["read_only"]:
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
        matches_save = digest == reference.digests.get(name)
        loads.check_other_writers(owner, store.table(name), asdict(reference), matches_save)


def _roll_back(store: recore.Store, reference: Reference, load: loads.Load) -> None:
    moves = not adapters.is_at(store, str(reference.uid))
    adapters.rollback_to(store, str(reference.uid))
    _mark_loaded(load)
    if moves:
        copies.mark_others_stale(load.weights, copies.weights_on(store))


def _mark_loaded(load: loads.Load) -> None:
    is_copy = any(copies.copy_of(it) is not None for it in load.weights)
    copies.mark_current(load.weights, object() if is_copy else None)
