"""A table as tensors, for `state_dict`, `pickle` and `deepcopy`."""

from __future__ import annotations

import json
import warnings
import weakref
from typing import Any, ClassVar

import numpy as np
import torch

import recore
from recore._adapters import batches, check_max_rows, decoding, sorted_keys
from recore._settings import decode_settings, encode

Saved = dict[str, torch.Tensor]

FIELDS = ("keys", "rows", "optimizer_state", "steps", "settings")


class StoreRef:
    """One for each store. It unpickles as one new store, so that tables which shared a store still do."""

    _by_name: ClassVar[weakref.WeakValueDictionary[str, StoreRef]] = weakref.WeakValueDictionary()

    def __init__(self, store: recore.Store) -> None:
        self.store = store
        #: The last `load_state_dict` call to change the store, and its checkpoint unless it copied rows in.
        self.load: object = None
        self.loaded_uid: str | None = None

    @classmethod
    def of(cls, store: recore.Store) -> StoreRef:
        store_ref = cls._by_name.setdefault(store.name, cls(store))
        store_ref.store = store
        return store_ref

    def __reduce__(self) -> tuple[Any, ...]:
        # The copy has no disk, so a budget that only moved rows to disk would refuse them there.
        return _unpickle_store, (self.store.stats()["memory"] if self.store.path is None else None,)


def _unpickle_store(memory: int | None) -> StoreRef:
    """Pickles name this function."""
    return StoreRef.of(recore.open(memory=memory))


def export(table: recore.Table) -> Saved:
    """Sorted by key, so that equal tables save equal tensors."""
    keys = sorted_keys(table)
    rows, state, found = table.read(keys, state=True, found=True)
    if not found.all():  # Deleted meanwhile.
        keys, rows, state = keys[found], rows[found], state[found]
    settings = np.frombuffer(table._native.settings().encode(), np.uint8).copy()
    arrays = (keys, rows, state, np.array(table._info()["optimizer_steps"]), settings)
    return {field: torch.from_numpy(array) for field, array in zip(FIELDS, arrays, strict=True)}


def _settings(saved: Saved) -> dict[str, Any]:
    with decoding("its settings are"):
        return decode_settings(bytes(saved["settings"].tolist()))


def _array(tensor: torch.Tensor) -> Any:
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()


def fill(table: recore.Table, keys: torch.Tensor, rows: torch.Tensor, state: torch.Tensor | None) -> None:
    for part in batches(table, len(keys)):
        table.write(_array(keys[part]), _array(rows[part]), None if state is None else _array(state[part]))


def _check_shape(what: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise recore.InvalidArgumentError(
            f"its {what} have shape {tuple(tensor.shape)}, but the table needs {shape}"
        )


def _check_rows(table: recore.Table, rows: torch.Tensor, count: int) -> None:
    _check_shape("rows", rows, (count, table.width))
    check_max_rows(table, count)
    if table.dtype == "int8" and not rows.isfinite().all():
        raise recore.InvalidArgumentError("it has NaN or infinite values, which int8 rows cannot hold")


def create(store: recore.Store, name: str, saved: Saved) -> recore.Table:
    table = store.create_table(name, saved["rows"].shape[1], **_settings(saved))
    restore(table, saved)
    return table


def _state_layout(table: recore.Table) -> tuple[Any, ...]:
    rule = table.optimizer
    has_velocity = rule.keras and bool(getattr(rule, "momentum", 0))
    return type(rule), table.state_width, getattr(rule, "centered", None), has_velocity


def restore(table: recore.Table, saved: Saved) -> None:
    """Checks all it can, then replaces the table's contents."""
    keys, settings, steps = saved["keys"], _settings(saved), saved["steps"]
    if keys.dtype != torch.int64 or keys.dim() != 1 or steps.dtype != torch.int64 or steps.dim() or steps < 0:
        raise recore.InvalidArgumentError(
            "its keys must be a vector of int64, and its steps one int64 from 0 up"
        )
    _check_rows(table, saved["rows"], len(keys))
    rule, init = settings["optimizer"], settings["init"]
    origin = recore.open().create_table(table.name, table.width, rule, init)  # This checks them.
    _check_shape("optimizer states", saved["optimizer_state"], (len(keys), origin.state_width))

    table.clear()
    if table.dtype != "int8":
        table._native.offer(json.dumps({"optimizer": encode("optimizer", rule, recore.Optimizer)}))
    # Keys without a row read from the initializer, so it is part of what was saved.
    if init != table.init:
        table.configure(init=init)
    state = saved["optimizer_state"] if _state_layout(origin) == _state_layout(table) else None
    if state is None:
        warnings.warn(
            f"loading rows trained by {rule} into a table with {table.optimizer}: its state starts afresh",
            stacklevel=1,
        )
    table.steps = 0 if state is None else int(steps)  # First, since `ttl_steps` counts from the write.
    fill(table, keys, saved["rows"], state)


def restore_dense(table: recore.Table, weight: torch.Tensor) -> None:
    """Takes an `nn.Embedding`'s matrix: row `i` goes under key `i`."""
    _check_rows(table, weight, len(weight) if weight.dim() else 0)
    table.clear()
    table.steps = 0
    fill(table, torch.arange(len(weight), device="cpu"), weight, None)
