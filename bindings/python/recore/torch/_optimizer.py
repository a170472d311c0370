"""The `torch.optim.Optimizer` that steps only recore's tables."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import recore

from . import _rules
from ._link import Link, forgotten_optimizer
from ._steps import take_steps
from ._stock import Group, TableOptimizer, tables_of
from ._weight import TableParameter

_TABLE_SETTINGS = ("weight_decay", "momentum", "maximize", "betas", "eps", "lr_decay")

#: How many steps other optimizers may take, each after a backward pass, before one of these is ever called.
_PATIENCE = 3

#: For each that has never been called: those steps, and the gradients that its tables had at the last.
_idle: weakref.WeakKeyDictionary[Optimizer, tuple[int, int]] = weakref.WeakKeyDictionary()


class _Place:
    """A table's group, and what its rate is measured against."""

    def __init__(self, number: int, base_lr: float, has_lr: bool) -> None:
        self.number, self.base_lr = number, base_lr
        #: Whether the group's rate counts for a table that follows a stock optimizer, and its first value.
        self.has_lr, self.first_lr = has_lr, base_lr


class Optimizer(TableOptimizer):
    """Steps only a model's tables. Any other optimizer that holds them then leaves them alone.

    A table that was given no rule takes that of such another optimizer, or else Adam. A step uses up the
    gradients. The rows' optimizer state is in the model's `state_dict`, not in this one.

    Args:
        params: A model, its parameters, or groups of them. Only tables are taken. Unless groups are
            given, each table is one.
        lr: The learning rate; each table's base rate unless given.
        in_backward: Step inside every backward pass, which saves copying the gradients. Then a table that
            is looked up twice takes two steps, gradients cannot be accumulated, and clipping them or
            using a `GradScaler` is an error.
    """

    def __init__(
        self,
        params: nn.Module | Iterable[torch.Tensor] | Iterable[dict[str, Any]],
        lr: float | None = None,
        *,
        in_backward: bool = False,
    ) -> None:
        items = params.parameters() if isinstance(params, nn.Module) else params
        groups = [_tables_only(item if isinstance(item, dict) else {"params": [item]}) for item in items]
        if not (groups := [group for group in groups if group["params"]]):
            raise recore.InvalidArgumentError("there is no recore table among these parameters")
        self._places: dict[Link, _Place] = {}
        super().__init__(groups, {"lr": lr, "in_backward": in_backward, "_save_param_groups": False})
        if not in_backward:
            _idle[self] = (0, 0)

    def add_param_group(self, param_group: Group) -> None:
        group = _tables_only(param_group)
        if fixed := [name for name in _TABLE_SETTINGS if group.get(name)]:
            raise recore.InvalidArgumentError(
                f"a group sets only lr; {fixed[0]} is part of a table's rule, so give it to optimizer="
            )
        has_lr = group.get("lr", self.defaults["lr"]) is not None
        if not has_lr:
            rates = {_starting_rate(parameter.link) for parameter in group["params"]}
            if len(rates) != 1:
                raise recore.InvalidArgumentError(
                    "a group needs an lr, unless it has tables that all have the same one"
                )
            group["lr"] = rates.pop()
        super().add_param_group(group)
        self._claim_tables(has_lr)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # `load_state_dict` comes through here too, with new groups.
        vars(self).setdefault("_places", {})
        self._claim_tables(has_lr=True)

    def _claim_tables(self, has_lr: bool) -> None:
        for number, group in enumerate(self.param_groups):
            for link in (parameter.link for parameter in group["params"]):
                link.optimizer, link.steps_in_backward = weakref.ref(self), self.defaults["in_backward"]
                if is_new := link not in self._places:
                    self._places[link] = _Place(number, link.table._info()["base_lr"], has_lr)
                    self._places[link].first_lr = float(group["lr"])
                link.table._native.schedule_lr(float(group["lr"]), self._places[link].base_lr, is_new)
                if link.steps_in_backward:  # It needs no reference to be kept to this optimizer.
                    self._prepare(link)

    def _note_holder(self, link: Link) -> None:
        place = self._places[link]
        group = self.param_groups[place.number]
        if not place.has_lr and "initial_lr" not in group and len(group["params"]) == 1:
            group["lr"] = place.first_lr = _starting_rate(link)

    def _prepare(self, link: Link) -> None:
        """Gives the table its rule and its rate."""
        place = self._places[link]
        lr, unscaled = float(self.param_groups[place.number]["lr"]), place.base_lr
        if (stock := _stock_optimizer(link)) is None:
            link.table._native.offer(_rules.adam_offer(place.first_lr))
        else:
            group, stock_lr = (
                next(it for it, weight in tables_of(stock) if weight.link is link),
                link.holders[stock],
            )
            if _rules.offer(link, _rules.rule_of(stock, group, stock_lr)):
                if group.get("maximize"):
                    raise recore.InvalidArgumentError("to maximize, remove the recore.torch.Optimizer")
                if not place.has_lr:
                    lr, unscaled = self._follow(place, lr, float(group["lr"]), stock_lr), stock_lr
        link.table._native.schedule_lr(lr, unscaled, False)

    @staticmethod
    def _follow(place: _Place, lr: float, stock_lr: float, stock_unscaled: float) -> float:
        """The stock optimizer's rate, unless a schedule moves this one's."""
        if lr == place.first_lr or not place.first_lr:
            return stock_lr
        return lr if place.first_lr == stock_unscaled else stock_unscaled * lr / place.first_lr

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients that the tables have gathered."""
        _idle.pop(self, None)
        for link in self._places:
            link.discard()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step on each table that has had a backward pass since its last, on any rank."""
        _idle.pop(self, None)
        with torch.enable_grad():
            loss = None if closure is None else closure()
        take_steps(list(self._places), self._prepare, keeps_gradients=False)
        for link in self._places:
            if not link.steps_in_backward:
                link.discard()
        return loss

    # What TorchRec's `CombinedOptimizer` needs of its parts, each of which is a name and an optimizer.

    def __getitem__(self, index: int) -> Any:
        return ("", self)[index]

    @property
    def params(self) -> dict[str, torch.Tensor]:
        return {f"{it.link.table.store.name}/{it.link.table.name}": it for _, it in tables_of(self)}

    def save_param_groups(self, save: bool) -> None:
        self.defaults["_save_param_groups"] = save

    def post_load_state_dict(self) -> None:
        pass


def _stock_optimizer(link: Link) -> torch.optim.Optimizer | None:
    """The latest to hold the table, of those that have a fused rule."""
    return (
        next((it for it in reversed(list(link.holders)) if _rules.is_known(it)), None)
        if link.holders
        else None
    )


def _starting_rate(link: Link) -> float:
    info, stock = link.table._info(), _stock_optimizer(link)
    return float(link.holders[stock] if stock and info["inherits"]["lr"] else info["base_lr"])


def _tables_only(group: Group) -> Group:
    params = [group["params"]] if isinstance(group["params"], torch.Tensor) else group["params"]
    unnamed = (item[1] if isinstance(item, tuple) else item for item in params)
    return {**group, "params": [parameter for parameter in unnamed if isinstance(parameter, TableParameter)]}


def _refuse_if_forgotten(stepping: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if _idle and not isinstance(stepping, Optimizer):
        _count_missed_step()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _count_missed_step() -> None:
    for optimizer, (missed, seen) in list(_idle.items()):
        passes = sum(link.passes for link in optimizer._places if link.optimizer() is optimizer)
        _idle[optimizer] = (missed + (passes > seen), passes)
        if passes > seen and missed >= _PATIENCE:
            raise forgotten_optimizer()


register_optimizer_step_pre_hook(_refuse_if_forgotten)
