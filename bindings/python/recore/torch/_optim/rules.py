"""The fused rule that does what a stock optimizer does."""

import functools
import inspect
import json
import sys
from typing import Any

import torch

import recore
from recore._settings import encode

from .._tables.table_state import TableState

#: The names in an optimizer's `state` of the parts of a row's state, in their order there.
STATE_NAMES = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "sum", "square_avg", "momentum_buffer", "grad_avg")

_ADAGRAD = ("lr_decay", "weight_decay", "initial_accumulator_value", "eps")
_ADAM = ("betas", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad")

#: For each optimizer, by its module and name: its rule, and the settings that they share.
_KINDS: dict[tuple[str, str], tuple[Any, tuple[str, ...]]] = {
    ("torch.optim", "SGD"): (recore.SGD, ("weight_decay", "momentum", "dampening", "nesterov")),
    ("torch.optim", "Adagrad"): (recore.Adagrad, _ADAGRAD),
    ("torch.optim", "Adam"): (recore.Adam, _ADAM),  # AdamW is this, with decoupled_weight_decay.
    ("torch.optim", "SparseAdam"): (recore.Adam, ("betas", "eps")),
    ("torch.optim", "RMSprop"): (recore.RMSprop, ("alpha", "eps", "weight_decay", "momentum", "centered")),
    ("torchrec.optim.rowwise_adagrad", "RowWiseAdagrad"): (recore.RowWiseAdagrad, _ADAGRAD),
}


def _kind(optimizer: torch.optim.Optimizer) -> tuple[Any, tuple[str, ...]] | None:
    """A subclass with a `step` of its own may do anything."""
    cls = type(optimizer)
    for (module, name), kind in _KINDS.items():
        known = getattr(sys.modules.get(module), name, None)
        if known and issubclass(cls, known) and inspect.unwrap(cls.step) is inspect.unwrap(known.step):
            return kind
    return None


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(float, value))
    return value if isinstance(value, bool) else float(value)


def rule_of(optimizer: torch.optim.Optimizer, group: dict[str, Any], lr: float) -> recore.Optimizer | None:
    """None if there is none."""
    if (kind := _kind(optimizer)) is None:
        return None
    cls, names = kind
    settings = {name: _plain(group[name]) for name in names}
    if "initial_accumulator_value" in settings:  # Adagrad ignores a group's own.
        settings["initial_accumulator_value"] = float(optimizer.defaults["initial_accumulator_value"])
    # As it comes, Adam gives SparseAdam's rows. The two differ only in where eps is added.
    if names is _ADAM:
        settings["corrected_eps"] = bool(group["eps"] != 1e-8 or group["weight_decay"] or group["amsgrad"])
    rule: recore.Optimizer = cls(lr, **settings)
    return rule


def has_state(rule: recore.Optimizer) -> bool:
    return not isinstance(rule, recore.SGD) or rule.momentum != 0


@functools.lru_cache(256)
def _as_offer(rule: recore.Optimizer | None, restart: bool, again: bool) -> str:
    optimizer = rule and encode("optimizer", rule, recore.Optimizer)
    return json.dumps({"optimizer": optimizer, "restart": restart, "again": again})


def takes_rule(state: TableState) -> bool:
    """Whether the table has no optimizer of its own. Asking is cheaper than an offer."""
    return state.table._native.offer("{}")


@functools.lru_cache(256)
def adam_offer(lr: float) -> str:
    return _as_offer(recore.Adam(lr), False, False)


def offer(
    state: TableState, rule: recore.Optimizer | None, restart: bool = False, again: bool = False
) -> bool:
    """Says whether the table took it, or would have."""
    return state.table._native.offer(_as_offer(rule, restart, again))


def no_rule(state: TableState, optimizer: torch.optim.Optimizer) -> recore.InvalidArgumentError:
    return recore.InvalidArgumentError(
        f"{type(optimizer).__name__} has no fused version for table {state.table.name!r}. Use SGD, Adagrad, "
        "Adam, AdamW, SparseAdam, RMSprop or RowWiseAdagrad for it, or give its layer its own optimizer, "
        "such as optimizer=recore.Adam(lr=0.01)"
    )


def is_known(optimizer: torch.optim.Optimizer) -> bool:
    return _kind(optimizer) is not None
