"""The `torch.optim.Optimizer` that steps only recore's tables."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import recore

from .._parameter.weight import TableParameter
from .._tables.grad_state import forgotten_optimizer
from .._tables.steps import take_steps
from .._tables.table_state import TableState
from . import rules
from .stock import Group, TableOptimizer, tables_of

_TABLE_SETTINGS = ("weight_decay", "momentum", "maximize", "betas", "eps", "lr_decay")

#: How many steps other optimizers may take, each after a backward pass, before one of these is ever called.
_MOST_IDLE_STEPS = 3

#: For each that has never been called: those steps, and the gradients that its tables had at the last.
_idle: weakref.WeakKeyDictionary[Optimizer, tuple[int, int]] = weakref.WeakKeyDictionary()


@dataclass
class _Rate:
    """Where a table's learning rate comes from."""

    #: Its index in `param_groups`.
    group: int
    #: The table's base rate and the group's rate, when the table was added.
    base_lr: float
    first_lr: float
    #: Whether the group was given a rate. If not, the table follows its stock optimizer's.
    has_lr: bool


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
        self._rates: dict[TableState, _Rate] = {}
        super().__init__(groups, {"lr": lr, "in_backward": in_backward, "_save_param_groups": False})
        if not in_backward:
            _idle[self] = (0, 0)

    def add_param_group(self, param_group: Group) -> None:
        group = _tables_only(param_group)
        if fixed := [name for name in _TABLE_SETTINGS if group.get(name)]:
            raise recore.InvalidArgumentError(
                f"a group sets only lr; {fixed[0]} is a setting of a table, so give it to optimizer="
            )
        has_lr = group.get("lr", self.defaults["lr"]) is not None
        if not has_lr:
            rates = {_starting_rate(parameter.table_state) for parameter in group["params"]}
            if len(rates) != 1:
                raise recore.InvalidArgumentError(
                    "a group needs an lr, unless it has tables that all have the same one"
                )
            group["lr"] = rates.pop()
        super().add_param_group(group)
        self._claim_tables(has_lr)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # `load_state_dict` comes through here too, with new groups.
        vars(self).setdefault("_rates", {})
        self._claim_tables(has_lr=True)

    def _claim_tables(self, has_lr: bool) -> None:
        for number, group in enumerate(self.param_groups):
            for state in (parameter.table_state for parameter in group["params"]):
                state.optimizer, state.steps_in_backward = weakref.ref(self), self.defaults["in_backward"]
                if is_new := state not in self._rates:
                    base_lr = state.table._info()["base_lr"]
                    self._rates[state] = _Rate(number, base_lr, float(group["lr"]), has_lr)
                state.table._native.schedule_lr(float(group["lr"]), self._rates[state].base_lr, is_new)
                if state.steps_in_backward:  # It needs no reference to be kept to this optimizer.
                    self._prepare(state)

    def _on_stock_optimizer(self, state: TableState) -> None:
        rate = self._rates[state]
        group = self.param_groups[rate.group]
        if not rate.has_lr and "initial_lr" not in group and len(group["params"]) == 1:
            group["lr"] = rate.first_lr = _starting_rate(state)

    def _prepare(self, state: TableState) -> None:
        """Gives the table its rule and its rate."""
        rate = self._rates[state]
        lr, unscaled = float(self.param_groups[rate.group]["lr"]), rate.base_lr
        if rules.takes_rule(state):
            lr, unscaled = self._give_rule(state, rate, lr) or (lr, unscaled)
        state.table._native.schedule_lr(lr, unscaled, False)

    def _give_rule(self, state: TableState, rate: _Rate, lr: float) -> tuple[float, float] | None:
        """Returns the table's rate, with and without a schedule, if it follows a stock optimizer's."""
        if (stock := _stock_optimizer(state)) is None:
            state.table._native.offer(rules.adam_offer(rate.first_lr))
            return None
        group = next(it for it, weight in tables_of(stock) if weight.table_state is state)
        stock_lr = state.stock_lrs[stock]
        rules.offer(state, rules.rule_of(stock, group, stock_lr))
        if group.get("maximize"):
            raise recore.InvalidArgumentError("to maximize, remove the recore.torch.Optimizer")
        return None if rate.has_lr else (self._effective_lr(rate, lr, float(group["lr"]), stock_lr), stock_lr)

    @staticmethod
    def _effective_lr(rate: _Rate, lr: float, stock_lr: float, stock_unscaled: float) -> float:
        """The stock optimizer's rate, unless a schedule moves this one's."""
        if lr == rate.first_lr or not rate.first_lr:
            return stock_lr
        return lr if rate.first_lr == stock_unscaled else stock_unscaled * lr / rate.first_lr

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients that the tables have accumulated."""
        _idle.pop(self, None)
        for state in self._rates:
            state.grad.discard()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step on each table that has had a backward pass since its last, on any rank."""
        _idle.pop(self, None)
        with torch.enable_grad():
            loss = None if closure is None else closure()
        stepped = take_steps(list(self._rates), self._prepare, keeps_gradients=False)
        for state in self._rates.keys() - stepped:
            if not state.steps_in_backward:
                state.grad.discard()
        return loss

    # What TorchRec's `CombinedOptimizer` needs of its parts, each of which is a name and an optimizer.

    def __getitem__(self, index: int) -> Any:
        return ("", self)[index]

    @property
    def params(self) -> dict[str, torch.Tensor]:
        return {f"{it.table.store.name}/{it.table.name}": it for _, it in tables_of(self)}

    def save_param_groups(self, save: bool) -> None:
        self.defaults["_save_param_groups"] = save

    def post_load_state_dict(self) -> None:
        pass


def _stock_optimizer(state: TableState) -> torch.optim.Optimizer | None:
    """The latest to hold the table, of those that have a fused rule."""
    return next(filter(rules.is_known, reversed(list(state.stock_lrs))), None) if state.stock_lrs else None


def _starting_rate(state: TableState) -> float:
    info, stock = state.table._info(), _stock_optimizer(state)
    return float(state.stock_lrs[stock] if stock and info["inherits"]["lr"] else info["base_lr"])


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
        passes = sum(state.passes for state in optimizer._rates if state.optimizer() is optimizer)
        _idle[optimizer] = (missed + (passes > seen), passes)
        if passes > seen and missed >= _MOST_IDLE_STEPS:
            raise forgotten_optimizer()


register_optimizer_step_pre_hook(_refuse_if_forgotten)
