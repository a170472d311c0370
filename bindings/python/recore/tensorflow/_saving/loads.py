"""A load changes its tables last, once all have been checked. If it fails, the dense weights are restored."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

import tensorflow as tf

import recore
from recore import _arguments as arguments
from recore._adapters import is_copy
from recore._patching import scoped

from .. import _distribute
from .._autodiff.anchors import Anchors


@dataclass(frozen=True)
class Change:
    """What a load does to one table."""

    owner: Anchors
    apply: Callable[[], None]
    check: Callable[[], None] = lambda: None


@dataclass
class Load:
    changes: list[Change] = field(default_factory=list)
    #: The layers' weights that it loads.
    weights: list[Any] = field(default_factory=list)
    #: The optimizers whose state it loads.
    optimizers: list[Any] = field(default_factory=list)
    #: For each table, the base rate of the optimizer that had stepped it.
    base_rates: dict[Anchors, float] = field(default_factory=dict)
    #: For each store that it rolls back, by name, the checkpoint's uid.
    checkpoints: dict[str, str] = field(default_factory=dict)
    #: Why it must change no table.
    refusal: str | None = None
    is_aborted: bool = False

    def add_once(self, change: Change) -> None:
        """Layers that share a table each load it, and the first counts."""
        if all(it.owner is not change.owner for it in self.changes):
            self.changes.append(change)


current: ContextVar[Load | None] = ContextVar("load", default=None)
_row_policy: ContextVar[str | None] = ContextVar("rows", default=None)
#: Whether every disconnected client counts as an earlier run of this job.
is_resuming = ContextVar("is_resuming", default=False)


@contextmanager
def loading(rows: Literal["replace", "keep"]) -> Iterator[None]:
    """Says what the loads in the block do to tables.

    Args:
        rows: "replace" loads them even if that erases what other clients, or other tables of the store, have
            gained since the save. "keep" leaves them as they are, and loads only the dense weights.
    """
    with scoped(_row_policy, arguments.choice("rows", rows, "replace", "keep")):
        yield


def keeps_rows() -> bool:
    return _row_policy.get() == "keep"


@contextmanager
def scope(dense: Callable[[], Iterable[Any]] = tuple) -> Iterator[Load]:
    """Joins the load in progress, or starts one. `dense` gives the variables that it may change."""
    if (load := current.get()) is not None:
        yield load
        return
    variables = [it if isinstance(it, tf.Variable) else it.value for it in dense()]
    before = [(it, it.read_value()) for it in variables]
    token = current.set(load := Load())
    try:
        yield load
        if load.refusal and not keeps_rows():
            remedy = 'For the dense weights alone, load within recore.tensorflow.loading("keep")'
            raise recore.InvalidArgumentError(f"{load.refusal}, so nothing was loaded. {remedy}")
        if not load.is_aborted and not keeps_rows():
            _commit([it for it in load.changes if not is_copy(it.owner.table.store)])
    except Exception:
        load.is_aborted = True
        raise
    finally:
        current.reset(token)
        for variable, value in before if load.is_aborted else ():
            variable.assign(value)


def _commit(changes: list[Change]) -> None:
    strategies = [it.owner.strategy for it in changes if it.owner.table.store.servers]
    strategy = next(filter(_distribute.has_workers, strategies), None)
    if strategy is not None and not _distribute.is_first_worker(strategy):
        changes = [it for it in changes if not it.owner.table.store.servers]

    for phase in ([it.check for it in changes], [it.apply for it in changes]):
        with nullcontext() if strategy is None else _distribute.on_all_workers(strategy):
            for work in phase:
                work()


def check_may_erase(what: str) -> None:
    if _row_policy.get() != "replace":
        raise recore.InvalidArgumentError(
            f"loading would erase {what}, so nothing was loaded. Load within "
            'recore.tensorflow.loading("replace") to do that, or loading("keep") for the dense weights alone'
        )


def check_other_writers(
    owner: Anchors, table: recore.Table, saved: Mapping[str, Any], matches_save: bool
) -> None:
    """Refuses to erase another client's changes.

    `saved` has the "client" and "writers" of the save. `matches_save` says that the table has as many rows
    and steps as were saved, which is so once any client has loaded that save.
    """
    if not table.store.servers:
        return
    now, writers = table._info(), saved.get("writers", [])
    seen = {(it["client"], it["shard"]): it["time"] for it in writers}
    # A job that has ended may be resumed from its own files. Any of its workers may have written them.
    job = {saved.get("client")}
    if writers and _distribute.has_workers(owner.strategy):
        job.add(max(writers, key=lambda it: it["time"])["client"])
    for writer in now["writers"]:
        client = writer["client"]
        is_saved = writer["time"] <= seen.get((client, writer["shard"]), 0)
        has_ended = not writer["is_connected"] and (client in job or matches_save or is_resuming.get())
        if not (is_saved or has_ended or client == now["client"]) and len(table):
            check_may_erase(f"what another client has written to table {table.name!r}")
