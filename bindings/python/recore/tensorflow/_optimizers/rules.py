"""The fused rule, and the rates, of a Keras optimizer."""

import json
import secrets
import weakref
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src import backend

import recore
from recore._patching import Function
from recore._settings import encode

from .._wrapping import around

#: For each optimizer: its rule, and Keras's name for each of the rule's settings. AdamW is an Adam.
_KINDS: dict[type, tuple[Any, dict[str, str]]] = {
    keras.optimizers.SGD: (recore.SGD, {"momentum": "momentum", "nesterov": "nesterov"}),
    keras.optimizers.Adagrad: (
        recore.Adagrad,
        {"initial_accumulator_value": "initial_accumulator_value", "eps": "epsilon"},
    ),
    keras.optimizers.Adam: (recore.Adam, {"eps": "epsilon", "amsgrad": "amsgrad"}),
    keras.optimizers.RMSprop: (
        recore.RMSprop,
        {"alpha": "rho", "eps": "epsilon", "momentum": "momentum", "centered": "centered"},
    ),
    keras.optimizers.Ftrl: (
        recore.Ftrl,
        {
            "lr_power": "learning_rate_power",
            "initial_accumulator_value": "initial_accumulator_value",
            "l1": "l1_regularization_strength",
            "l2": "l2_regularization_strength",
            "l2_shrinkage": "l2_shrinkage_regularization_strength",
            "beta": "beta",
        },
    ),
}
_FLAGS = ("nesterov", "amsgrad", "centered")


@dataclass
class _Record:
    """What is kept for each optimizer."""

    #: Its rate before its first step, if that is a number.
    base_lr: float | None = None
    #: Whether it has begun to train.
    has_started: bool = False
    id: int = field(default_factory=lambda: secrets.randbits(62))
    #: A schedule or function that it has had, with its full rate.
    schedule: tuple[Any, float] | None = None


_records: weakref.WeakKeyDictionary[Any, _Record] = weakref.WeakKeyDictionary()


def record_of(optimizer: Any) -> _Record:
    return _records.setdefault(optimizer, _Record())


@around(keras.optimizers.Optimizer, "__init__")
def _record_first_rate(init: Function, optimizer: Any, *args: Any, **named: Any) -> None:
    init(optimizer, *args, **named)
    rate = args[0] if args else named.get("learning_rate")
    _records[optimizer] = _Record(rate if isinstance(rate, float) else None)


def record_base_rate(optimizer: Any) -> None:
    """Until its first step, setting an optimizer's rate sets the base rate."""
    for inner in getattr(optimizer, "optimizers", [getattr(optimizer, "inner_optimizer", optimizer)]):
        if isinstance(getattr(inner, "_learning_rate", None), backend.Variable):
            record = record_of(inner)
            with tf.init_scope():
                is_new = not record.has_started and inner._iterations.numpy() == 0
                if record.base_lr is None or is_new:
                    record.base_lr = _shortest(inner._learning_rate.numpy())
            record.has_started = True


def _shortest(rate: Any) -> float:
    return float(str(np.float32(rate)))


def base_rate(optimizer: Any) -> float:
    """The rate that a callback or a schedule scales."""
    record, rate = record_of(optimizer), optimizer._learning_rate
    if not callable(rate):
        record_base_rate(optimizer)
        return record.base_lr or 0.0
    if record.schedule is None or record.schedule[0] is not rate:
        is_schedule = isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)
        with tf.init_scope():
            record.schedule = rate, _shortest(_full_rate(rate) if is_schedule else rate())
    return record.schedule[1]


def _full_rate(schedule: Any) -> float:
    """Its peak, since a warm-up starts far below that. One that never stops rising has only its first."""

    def rate_at(step: int) -> float:
        try:
            return float(schedule(tf.constant(step, tf.int64)))
        except Exception:  # It may cover only the steps that it was made for.
            return 0.0

    steps = np.unique(np.geomspace(1, 2**24, 25).round().astype(int) - 1)
    rates = np.nan_to_num([rate_at(it) for it in steps], posinf=np.inf)
    if rates.argmax() == len(steps) - 1 or np.isinf(rates).any():
        return float(rates[(rates > 0).argmax()])
    while True:
        best = int(rates.argmax())
        low, high = steps[max(best - 1, 0)], steps[min(best + 1, len(steps) - 1)]
        if high - low <= 2:
            return float(rates[best])
        steps = np.unique([steps[best], *np.linspace(low, high, 9).round().astype(int)])
        rates = np.nan_to_num([rate_at(it) for it in steps])


def _kind(optimizer: Any) -> tuple[Any, dict[str, str]] | None:
    """A subclass with a step of its own may do anything, and so may a setting that is a variable."""
    for kind, found in _KINDS.items():
        steps = ("update_step", "_backend_update_step", "_apply_weight_decay")
        if isinstance(optimizer, kind) and all(
            getattr(type(optimizer), it) is getattr(kind, it) for it in steps
        ):
            values = [
                getattr(optimizer, it, 0) for it in (*found[1].values(), "weight_decay", "beta_1", "beta_2")
            ]
            changes = any(callable(it) or isinstance(it, tf.Variable | backend.Variable) for it in values)
            return None if changes else found
    return None


def is_known(optimizer: Any) -> bool:
    return _kind(optimizer) is not None


def rule_of(optimizer: Any, weight: Any) -> recore.Optimizer | None:
    """None if there is none."""
    if (kind := _kind(optimizer)) is None:
        return None
    cls, names = kind
    settings: dict[str, Any] = {
        name: (bool if name in _FLAGS else float)(getattr(optimizer, theirs))
        for name, theirs in names.items()
    }
    if cls is recore.Adam:
        settings["betas"] = float(optimizer.beta_1), float(optimizer.beta_2)
    if cls is recore.SGD and not settings["momentum"]:
        settings["nesterov"] = False
    if optimizer.weight_decay is not None and optimizer._use_weight_decay(weight):
        settings["weight_decay"] = float(optimizer.weight_decay)
    rule: recore.Optimizer = cls(base_rate(optimizer), keras=True, **settings)
    return rule


def encoded_rule(optimizer: Any, weight: Any) -> str:
    rule = rule_of(optimizer, weight)
    return json.dumps(rule and encode("optimizer", rule, recore.Optimizer))


def no_rule(optimizer: Any, weight: Any) -> recore.InvalidArgumentError:
    name, label = type(optimizer).__name__, getattr(weight, "path", weight.name)
    is_plain = any(name == it.__name__ for it in (*_KINDS, keras.optimizers.AdamW))
    remedy = (
        "Make all its settings but the rate numbers"
        if is_plain
        else "Use SGD, Adagrad, Adam, AdamW, RMSprop or Ftrl"
    )
    return recore.InvalidArgumentError(
        f"{'this ' if is_plain else ''}{name} has no fused version for {label}. {remedy}, "
        "or give the layer its own optimizer, such as optimizer=recore.Adam(lr=0.01)"
    )
