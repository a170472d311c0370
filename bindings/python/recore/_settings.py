"""A table's settings. Optimizers and initializers are plain values, which the library checks.

Pickled models name this module.
"""

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

from . import _arguments as arguments
from ._errors import InvalidArgumentError


@dataclass(frozen=True)
class Optimizer:
    """How a step moves a row. Only the rows that a step names move or decay.

    With `keras`, the arithmetic is that of Keras's optimizer of the same name, and not PyTorch's.
    """

    lr: float
    keras: bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class SGD(Optimizer):
    """As `torch.optim.SGD`. A row's state is its momentum, if there is any."""

    lr: float = 1e-3
    weight_decay: float = 0.0
    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False


@dataclass(frozen=True)
class _Adagrad(Optimizer):
    lr: float = 1e-2
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10


class Adagrad(_Adagrad):
    """As `torch.optim.Adagrad`. A row's state is a sum of squares for each column."""


class RowWiseAdagrad(_Adagrad):
    """As `torchrec.optim.RowWiseAdagrad`. A row's state is one sum of mean squares."""


@dataclass(frozen=True)
class Adam(Optimizer):
    """As `torch.optim.SparseAdam`, with the further settings of `torch.optim.Adam`.

    A row's state is its first moments, its second, and with `amsgrad` the largest second ones so far. With
    `corrected_eps`, `eps` is added after the correction for bias, as `torch.optim.Adam` adds it. With
    `keras`, that correction adds `step_offset` to the step's number.
    """

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    decoupled_weight_decay: bool = False
    amsgrad: bool = False
    corrected_eps: bool = False
    step_offset: int = 0


@dataclass(frozen=True)
class RMSprop(Optimizer):
    """As `torch.optim.RMSprop`. A row's state is its mean squares, then any momentum, then any means."""

    lr: float = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False


@dataclass(frozen=True)
class Ftrl(Optimizer):
    """FTRL-Proximal (McMahan et al., 2013). A row's state is its sums of squares, then its linear terms.

    `l2_shrinkage` and `lr_power`, which is -0.5 unless given, are for `keras`.
    """

    lr: float = 1e-3
    l1: float = 0.0
    l2: float = 0.0
    beta: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.1
    l2_shrinkage: float = 0.0
    lr_power: float | None = None


@dataclass(frozen=True)
class Init:
    """What a key reads as before it has a row. A seed of None comes from the table's name."""


@dataclass(frozen=True)
class Zeros(Init):
    """Every value is zero."""


@dataclass(frozen=True)
class Constant(Init):
    """Every value is `value`."""

    value: float


@dataclass(frozen=True)
class Uniform(Init):
    """Uniform between `low` and `high`."""

    low: float = 0.0
    high: float = 1.0
    seed: int | None = None


@dataclass(frozen=True)
class Normal(Init):
    """Normal, with this mean and standard deviation."""

    mean: float = 0.0
    std: float = 1.0
    seed: int | None = None


@dataclass(frozen=True)
class Xavier(Init):
    """Uniform within `gain * sqrt(6 / (fan_in + width))` of zero. `fan_in` is the width unless given."""

    gain: float = 1.0
    fan_in: int | None = None
    seed: int | None = None


T = TypeVar("T")

_KINDS = {
    **{cls.__name__.lower(): cls for cls in (SGD, Adagrad, Adam, RMSprop, Ftrl)},
    "row_wise_adagrad": RowWiseAdagrad,
    **{cls.__name__.lower(): cls for cls in (Zeros, Constant, Uniform, Normal, Xavier)},
}


def encode(what: str, setting: object, base: type[Optimizer | Init]) -> dict[str, Any]:
    """The JSON object that the library takes for `setting`."""
    choices = {kind: cls for kind, cls in _KINDS.items() if issubclass(cls, base)}
    for kind, cls in choices.items():
        if isinstance(setting, cls):
            return {"kind": kind, **asdict(setting)}
    names = ", ".join(f"recore.{cls.__name__}(...)" for cls in choices.values())
    raise InvalidArgumentError(f"{what} must be one of {names}; got {setting!r}")


def decode(fields: dict[str, Any]) -> Any:
    values: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()
    }
    return _KINDS[values.pop("kind")](**values)


class _Field(Generic[T]):
    """A table's setting. It is never cached, since another handle may change it."""

    def __init__(self, check: Callable[..., Any], *limits: Any, default: T | None = None) -> None:
        self._check, self._limits, self.default = check, limits, default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, table: Any, owner: type) -> T:
        return self if table is None else table._settings()[self._name]  # type: ignore[return-value]

    def __set__(self, table: Any, value: T) -> None:
        raise AttributeError(f"to change a table's {self._name}, call table.configure({self._name}=...)")

    def encode(self, value: Any) -> Any:
        is_unset = value is None and self.default is None
        return None if is_unset else self._check(self._name, value, *self._limits)


class TableSettings:
    """A table's settings: `Table`'s attributes, and `create_table`'s arguments, in their order there."""

    optimizer = _Field[Optimizer](encode, Optimizer)
    init = _Field[Init](encode, Init)
    dtype = _Field[str](arguments.choice, "f32", "f16", "bf16", "int8", default="f32")
    admit_after = _Field[int](arguments.integer, 1, 65535, default=1)
    ttl_steps = _Field[int | None](arguments.integer, 1, 2**63 - 1)
    max_rows = _Field[int | None](arguments.integer, 1, 2**63 - 1)
    evict = _Field[str](arguments.choice, "lru", "lfu", default="lru")
    nonfinite = _Field[str](arguments.choice, "refuse", "skip", "allow", default="refuse")
    admit_keys = _Field[int](arguments.integer, 1, 2**40, default=500_000)


SETTINGS = {name: it for name, it in vars(TableSettings).items() if isinstance(it, _Field)}


def check_keywords(given: Iterable[str], known: Collection[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise TypeError(f"unexpected argument {unknown[0]!r}; a table's settings are {', '.join(known)}")


def encode_settings(settings: Mapping[str, Any]) -> str:
    """The JSON for some of a table's settings, and perhaps its `lr` and `dense_keys`."""
    encoders: dict[str, Callable[[Any], Any]] = {name: it.encode for name, it in SETTINGS.items()}
    encoders["lr"] = partial(arguments.number, "lr")
    encoders["dense_keys"] = lambda it: (
        it if it is None else arguments.integer("dense_keys", it, 0, 2**63 - 1)
    )
    if unknown := [name for name in settings if name not in encoders]:
        raise InvalidArgumentError(f"a table has no setting {unknown[0]!r}; it has {', '.join(encoders)}")
    return to_json("settings", {name: encoders[name](value) for name, value in settings.items()})


def decode_settings(text: str | bytes) -> dict[str, Any]:
    settings = json.loads(text)
    return {**settings, "optimizer": decode(settings["optimizer"]), "init": decode(settings["init"])}


def to_json(what: str, fields: dict[str, Any]) -> str:
    try:
        # `tolist` turns the scalars of NumPy and PyTorch into Python's.
        return json.dumps(fields, allow_nan=False, default=lambda value: value.tolist())
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise InvalidArgumentError(f"{what} must be finite numbers or text; got {fields!r:.500}") from None


def with_tokens(options: dict[str, Any], **tokens: str | None) -> str:
    """The JSON for options and tokens. The tokens are added last, so that no error message shows them."""
    if wrong := [token for token in tokens.values() if not isinstance(token, str | None)]:
        raise InvalidArgumentError(f"a token must be text; got {type(wrong[0]).__name__}")
    return json.dumps({**json.loads(to_json("options", options)), **tokens})
