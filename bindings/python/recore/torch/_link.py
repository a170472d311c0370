"""What PyTorch's side knows about a table, however many modules share it."""

from __future__ import annotations

import itertools
import json
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

import recore

from .._settings import encode
from . import _saving
from ._team import Team

#: Gradients that nothing drops are merged this often, so that they take no more memory than their rows.
_PASSES_BETWEEN_MERGES = 64

#: The most steps in a row that a stock optimizer may leave to a `recore.torch.Optimizer` which takes none.
_MOST_MISSED_STEPS = 8

_ids = itertools.count()
_by_id: weakref.WeakValueDictionary[int, Link] = weakref.WeakValueDictionary()
_by_name: weakref.WeakValueDictionary[tuple[str, str], Link] = weakref.WeakValueDictionary()


def _nothing() -> Any:
    return None


class Link:
    """It refers to its parameter and optimizers weakly, so that the rows go when their modules do."""

    def __init__(self, table: recore.Table, is_private: bool) -> None:
        self.table = table
        #: Whether a module made the table and its store, so that nothing else has them.
        self.is_private = is_private
        team = Team.of(table.store)
        #: Whether its steps and norms wait for other ranks.
        self.is_in_step = team is not None and team.is_sync
        #: Stands for it in compiled code, which is then the same for every table.
        self.handle = torch.tensor(next(_ids), device="cpu")

        self.parameter: Callable[[], Any] = _nothing
        #: The rows of the parameter, which are those of the ids from 0. It is 0 if no size was given.
        self.size = 0
        #: The views of the parameter, by their `id`.
        self.views: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self.dtype, self.device, self.requires_grad = torch.float32, torch.device("cpu"), True
        #: The dtype of lookups under FSDP's mixed precision.
        self.compute_dtype: torch.dtype | None = None
        self.is_beside_fsdp = False
        #: A sized layer's `padding_idx`. It reads as zeros unless it has a row.
        self.padding: int | None = None
        self.has_padding_row = False
        #: Why it must not be trained, if it must not.
        self.refusal: str | None = None
        self.shares_memory = False

        #: Whether this process has changed it since its last module was made. If not, its rows are older.
        self.is_touched = False
        #: How often this process has loaded or edited its rows, given it gradients, and stepped it.
        self.loads = self.passes = self.steps = 0

        #: Whether `.grad` is not None, and whether a backward pass on this rank has made it so.
        self.has_grad = self.is_used = False
        #: Whether the table may hold gradients, and whether a step has had them already.
        self.is_pending = self.is_applied = False
        self.overflowed = self.is_unscaled = False
        #: While a stock optimizer takes its step, `.grad` reads as None.
        self.is_hidden = False
        #: A stock optimizer has stepped, so the gradients are meant for recore's, and outlast a `zero_grad`.
        self.is_due = False
        #: How often in a row that has happened.
        self.missed_steps = 0
        #: How often `.grad` has been set to None.
        self.grad_version = 0
        self._undropped = 0

        #: The `recore.torch.Optimizer` that holds it, and the stock ones.
        self.optimizer: Callable[[], Any] = _nothing
        self.holders: weakref.WeakKeyDictionary[torch.optim.Optimizer, float] = weakref.WeakKeyDictionary()
        #: The stock optimizer whose state its rows hold. None if they hold what their store did.
        self.state_owner: Callable[[], Any] | None = None
        self.steps_in_backward = False
        #: Whether it has a `.grad` after such a step, which makes clipping an error. TorchRec's have none.
        self.shows_grad = True
        self.hooks: dict[int, Callable[[Any], None]] = OrderedDict()

        self._home = _saving.Home.of(table.store)
        _by_id[int(self.handle)] = _by_name[table.store.name, table.name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        # Arrays, since `multiprocessing` would send tensors by descriptors that close with them.
        saved = {field: tensor.numpy() for field, tensor in _saving.export(self.table).items()}
        info = self.table._info()
        state = {name: getattr(self, name) for name in ("size", "padding", "has_padding_row", "dtype")}
        if self.shares_memory:
            state["refusal"] = (
                "share_memory() cannot share a table, so this process would train a copy of it; make it on "
                "servers, with recore.serve and recore.connect"
            )
        return _restored, (self._home, self.table.name, info["base_lr"], saved, info["inherits"]), state

    @staticmethod
    def of(table: recore.Table, is_private: bool) -> Link:
        link = _by_name.get((table.store.name, table.name))
        return link if link is not None and link._is_alive() else Link(table, is_private)

    @staticmethod
    def behind(handle: torch.Tensor) -> Link:
        return _by_id[int(handle)]

    @staticmethod
    def all_in(store: recore.Store) -> list[Link]:
        return [link for (name, _), link in list(_by_name.items()) if name == store.name and link._is_alive()]

    def _is_alive(self) -> bool:
        """If not, a later table may have its name."""
        try:
            _ = self.table.lr
        except (recore.NotFoundError, recore.ClosedError, recore.ForkedError):
            return False
        return True

    def note_new_rows(self) -> None:
        """After anything but a step has changed them."""
        self.is_touched, self.loads = True, self.loads + 1
        self.has_padding_row = self.padding is not None and self.padding in self.table

    def note_load(self) -> None:
        self.table._info()  # If another rank loaded it, this brings its settings here.
        self.note_new_rows()
        self.state_owner = _nothing
        self.discard()

    def zero(self, set_to_none: bool) -> None:
        if not self.is_due:
            self._drop()
            self.is_used &= not set_to_none
        self.has_grad &= not set_to_none
        self.grad_version += set_to_none

    def _drop(self) -> None:
        if self.is_pending:
            self.table.discard()
        self.is_pending = self.is_applied = self.overflowed = self.is_unscaled = self.is_due = False
        self._undropped = 0

    def discard(self) -> None:
        self._drop()
        self.has_grad = self.is_used = self.is_hidden = False
        self.grad_version += 1

    def note_step(self, keeps_gradients: bool) -> None:
        self.steps, self.is_applied, self.missed_steps = self.steps + 1, True, 0
        if not keeps_gradients:
            self.is_pending = False
            self.discard()

    def note_stock_step(self, is_its_own: bool) -> None:
        self.is_hidden, self.is_due = True, self.is_pending and not is_its_own
        self.missed_steps += self.is_due
        if self.missed_steps > _MOST_MISSED_STEPS:
            self.is_hidden = False
            raise forgotten_optimizer()

    def before_gradients(self) -> None:
        if self.refusal:
            raise recore.InvalidArgumentError(f"table {self.table.name!r} cannot be trained: {self.refusal}")
        # If it is still hidden, a step failed after the table had taken it, and `zero_grad` could not see it.
        if (self.is_due and not self.has_grad) or (self.is_hidden and self.is_applied):
            self.discard()
        is_held = self.steps_in_backward or self.optimizer() is not None or bool(self.holders)
        if self._undropped == _PASSES_BETWEEN_MERGES and not is_held:
            warnings.warn(
                f"table {self.table.name!r} gathers gradients, but no optimizer holds it: give one its "
                "parameter, or freeze it with requires_grad_(False)",
                stacklevel=1,
            )
        self.passes, self._undropped = self.passes + 1, self._undropped + 1
        if self._undropped % _PASSES_BETWEEN_MERGES == 0 and (self.is_applied or not is_held):
            keys, grads, _ = self.table.gradients()
            self.table.discard()
            self.table.accumulate(keys, grads)
        self.is_touched, self.is_hidden, self.is_due, self.is_unscaled = True, False, False, False


def forgotten_optimizer() -> recore.InvalidArgumentError:
    return recore.InvalidArgumentError(
        "a recore.torch.Optimizer holds tables that get gradients, but only other optimizers are stepped. "
        "Call its step() too, or remove it: a stock optimizer steps the tables that it holds"
    )


def offer(table: recore.Table, init: recore.Init) -> None:
    """A table that was given no initializer takes this one, if it is empty."""
    table._native.offer(json.dumps({"init": encode("init", init, recore.Init)}))


def _restored(
    home: _saving.Home, name: str, lr: float, saved: dict[str, Any], inherits: dict[str, bool] | None = None
) -> Link:
    """Saved models name this function."""
    table = _saving.create(home.store, name, {field: torch.as_tensor(it) for field, it in saved.items()})
    if inherits and inherits["optimizer"]:
        table.configure(optimizer=None)
    if not (inherits and inherits["lr"]):
        table.lr = lr
    link = Link(table, is_private=True)
    link.state_owner = _nothing
    return link
