"""A clone or a loaded copy of a model with `carry_rows=False` has its own dense weights, but the same table.

So once one of them trains or rolls back the store, the others are stale, and are refused. Layers
that a program itself has put on one table share it on purpose.
"""

from collections.abc import Iterable
from typing import Any

import recore

from .._autodiff.anchors import Anchors

#: The models that are being fitted.
fitting: list[Any] = []

#: Rises each time that a copy is made or brought up to date.
version = 0


def mark_current(weights: Iterable[Any], copy: object) -> None:
    """Records that these are up to date, and belong to that copy of a model. None is the program's own."""
    global version
    version += 1
    for weight in weights:
        weight.copy, weight.is_stale = copy, False


def copy_of(weight: Any) -> object:
    return getattr(weight, "copy", None)


def weights_on(store: recore.Store) -> list[Any]:
    owners = [it for it in list(Anchors.alive) if it.is_referred]
    return [weight for it in owners if it.resource.store_name == store.name for weight in it.weights()]


def mark_others_stale(own: Iterable[Any], candidates: Iterable[Any]) -> None:
    copies = [copy_of(it) for it in own]
    for weight in candidates:
        if all(copy_of(weight) is not it for it in copies):
            weight.is_stale = True


def after_step(weights: list[Any]) -> None:
    for weight, owner in zip(weights, Anchors.owners(weights), strict=True) if version else ():
        if owner is not None and owner.is_referred:
            mark_others_stale([it for it in weights if hasattr(it, "copy")] or [weight], owner.weights())


def check_not_stale(weight: Any) -> None:
    if getattr(weight, "is_stale", False):
        raise recore.InvalidArgumentError(
            "this model shares a table that has carry_rows=False with a clone or a loaded copy, which has "
            "since trained it or rolled it back. So its dense weights are stale: load weights into it, or "
            'to follow the table on purpose, do that within recore.tensorflow.loading("keep")'
        )
