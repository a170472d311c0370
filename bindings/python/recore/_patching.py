"""Helpers for hooking into a framework that has no extension point for tables."""

import functools
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
Function: TypeAlias = Callable[..., Any]


def around(owner: object, *names: str, decorator: Function = lambda it: it) -> Callable[[Function], None]:
    """Replaces these functions of a class or module. The decorated function takes the original first."""

    def wrap(original: Function, wrapper: Function) -> Any:
        return decorator(functools.wraps(original)(lambda *args, **named: wrapper(original, *args, **named)))

    def replace(wrapper: Function) -> None:
        for name in names:
            setattr(owner, name, wrap(getattr(owner, name), wrapper))

    return replace


@contextmanager
def scoped(variable: ContextVar[Any], value: T) -> Iterator[T]:
    """Sets the variable for a `with` block."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def alias_module(package: str, old: str, moved: dict[str, str]) -> None:
    """Lets old pickles find names in a module that is gone. `moved` has their paths within the package."""

    def find(name: str) -> Any:
        if name not in moved:
            raise AttributeError(f"module {old!r} has no attribute {name!r}")
        return pkgutil.resolve_name(f"{package}.{moved[name]}")

    sys.modules[f"{package}.{old}"] = module = ModuleType(f"{package}.{old}")
    vars(module)["__getattr__"] = find
