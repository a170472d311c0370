"""What the PyTorch adapter keeps for each table, however many modules share it."""

from __future__ import annotations

import itertools
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

import recore
from recore._adapters import is_open

from ..distributed._rank_group import RankGroup
from . import serialization
from .cache import DeviceCache
from .grad_state import GradState

_ids = itertools.count()
_by_id: weakref.WeakValueDictionary[int, TableState] = weakref.WeakValueDictionary()
_by_name: weakref.WeakValueDictionary[tuple[str, str], TableState] = weakref.WeakValueDictionary()


def _dead_ref() -> Any:
    return None


class TableState:
    """It refers to its parameter and optimizers weakly, so that the rows are freed with their modules."""

    def __init__(self, table: recore.Table, is_private: bool) -> None:
        self.table = table
        #: Whether a module made the table and its store, so that nothing else uses them.
        self.is_private = is_private
        ranks = RankGroup.of(table.store)
        #: Whether its steps and norms wait for other ranks.
        self.is_sync = ranks is not None and ranks.is_sync
        #: Stands for it in compiled code, which is then the same for every table.
        self.handle = torch.tensor(next(_ids), device="cpu")
        self._store_ref = serialization.StoreRef.of(table.store)

        self.parameter: Callable[[], Any] = _dead_ref
        #: The rows of the parameter, which are those of the ids from 0. It is 0 if no size was given.
        self.size = 0
        #: The views of the parameter, by their `id`.
        self.views: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self.dtype, self.device, self.requires_grad = torch.float32, torch.device("cpu"), True
        #: The dtype of lookups under FSDP's mixed precision.
        self.compute_dtype: torch.dtype | None = None
        self.cache: DeviceCache | None = None
        self.is_under_fsdp = self.shares_memory = False
        #: A sized layer's `padding_idx`. It reads as zeros unless it has a row.
        self.padding: int | None = None
        self.has_padding_row = False

        #: Why it must not be trained, if it must not.
        self.refusal: str | None = None
        #: Whether this process has changed it since its last module was made. If not, its rows are older.
        self.is_touched = False
        #: How often this process has loaded or edited its rows, given it gradients, and stepped it.
        self.loads = self.passes = self.steps = 0
        self.grad = GradState(table)
        self.hooks: dict[int, Callable[[Any], None]] = OrderedDict()

        #: The `recore.torch.Optimizer` that holds it.
        self.optimizer: Callable[[], Any] = _dead_ref
        #: The stock optimizers that hold it, each with its learning rate before any schedule.
        self.stock_lrs: weakref.WeakKeyDictionary[torch.optim.Optimizer, float] = weakref.WeakKeyDictionary()
        #: The stock optimizer whose state its rows hold. None if they hold what they had in the store.
        self.last_optimizer: Callable[[], Any] | None = None
        self.steps_in_backward = False
        #: Whether it has a `.grad` after such a step, which makes clipping an error. TorchRec's have none.
        self.shows_grad = True
        _by_id[int(self.handle)] = _by_name[table.store.name, table.name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        # Arrays, since `multiprocessing` would send tensors by descriptors that close with them.
        saved = {field: tensor.numpy() for field, tensor in serialization.export(self.table).items()}
        info = self.table._info()
        fields = {name: getattr(self, name) for name in ("size", "padding", "has_padding_row", "dtype")}
        if self.cache is not None:
            fields["cache"] = self.cache
        if self.shares_memory:
            fields["refusal"] = (
                "share_memory() cannot share a table, so this process would train a copy of it; make it on "
                "servers, with recore.serve and recore.connect"
            )
        return _unpickle, (self._store_ref, self.table.name, info["base_lr"], saved, info["inherits"]), fields

    @staticmethod
    def of(table: recore.Table) -> TableState:
        state = _by_name.get((table.store.name, table.name))
        return state if state is not None and is_open(state.table) else TableState(table, is_private=False)

    @staticmethod
    def from_handle(handle: torch.Tensor) -> TableState:
        return _by_id[int(handle)]

    @staticmethod
    def all_in(store: recore.Store) -> list[TableState]:
        return [it for (name, _), it in list(_by_name.items()) if name == store.name and is_open(it.table)]

    @property
    def masked_id(self) -> int | None:
        return None if self.has_padding_row else self.padding

    def set_cache(self, cache: DeviceCache) -> None:
        if self.cache is not None:
            self.cache.close()
        self.cache = cache

    def open_cache(self, gpu: int) -> None:
        if (cache := self.cache) is not None:
            cache.open(gpu, lambda: [it.table for it in self.all_in(self.table.store) if it.cache is cache])

    def after_edit(self) -> None:
        """After anything but a step has changed the rows."""
        self.is_touched, self.loads = True, self.loads + 1
        self.has_padding_row = self.padding is not None and self.padding in self.table

    def after_load(self) -> None:
        self.table._info()  # If another rank loaded it, this fetches its settings.
        self.after_edit()
        self.last_optimizer = _dead_ref
        self.grad.discard()

    def before_backward(self) -> None:
        if self.refusal:
            raise recore.InvalidArgumentError(f"table {self.table.name!r} cannot be trained: {self.refusal}")
        self.grad.before_backward(
            self.steps_in_backward or self.optimizer() is not None or bool(self.stock_lrs)
        )
        self.passes, self.is_touched = self.passes + 1, True


def _unpickle(
    store_ref: serialization.StoreRef,
    name: str,
    lr: float,
    saved: dict[str, Any],
    inherits: dict[str, bool] | None = None,
) -> TableState:
    """Pickles name this function."""
    table = serialization.create(
        store_ref.store, name, {field: torch.as_tensor(it) for field, it in saved.items()}
    )
    if inherits and inherits["optimizer"]:
        table.configure(optimizer=None)
    if not (inherits and inherits["lr"]):
        table.lr = lr
    state = TableState(table, is_private=True)
    state.last_optimizer = _dead_ref
    return state
