"""Lets `torch.distributed.checkpoint` save and load tables. Other state passes through untouched.

It expects each entry of a state dict to be named for a parameter or buffer, and to have its saved size.
"""

import copy
import dataclasses
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import default_planner, state_dict, state_dict_loader
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner

import recore
from recore._patching import Function, around, scoped

from .._nn.base import TableModule
from .._state_dict.entries import NAMES, Entry, source_of
from .._state_dict.references import FIELD as REFERENCE
from .._tables.serialization import FIELDS

_helpers: Any = state_dict

#: While a model loads: the names of its tables' parameters, which its state dict does not have.
_tables: ContextVar[frozenset[str]] = ContextVar("tables", default=frozenset())

#: While a checkpoint is read: the entries that it fills, by their prefix and field.
_filled: ContextVar[dict[str, dict[str, Any]] | None] = ContextVar("filled", default=None)


def _table_names(model: nn.Module) -> list[str]:
    modules = model.named_modules(remove_duplicate=False)
    return [f"{name}.weight".lstrip(".") for name, module in modules if isinstance(module, TableModule)]


@around(state_dict, "_get_fqns")
def _fqns(get_fqns: Function, model: nn.Module, name: str, *arguments: Any, **named: Any) -> Any:
    try:
        return get_fqns(model, name, *arguments, **named)
    except AttributeError:
        module, _, field = name.rpartition(".")
        if field not in NAMES:
            raise
        return {
            it.removesuffix("weight") + field
            for it in get_fqns(model, f"{module}.weight", *arguments, **named)
        }


@around(state_dict, "_iterate_valid_model_state")
def _without_tables(iterate: Function, *arguments: Any, **named: Any) -> Iterator[tuple[str, Any]]:
    return (item for item in iterate(*arguments, **named) if item[0] not in _tables.get())


@around(state_dict, "_get_model_state_dict")
def _get(get: Function, model: nn.Module, info: Any) -> Any:
    if not (info.ignore_frozen_params and info.handle_model and _table_names(model)):
        return get(model, info)
    saved = get(model, dataclasses.replace(info, ignore_frozen_params=False))
    tables = _table_names(model)
    for name in (name for name, parameter in model.named_parameters() if not parameter.requires_grad):
        for fqn in _helpers._get_fqns(model, name):
            for key in [fqn.removesuffix("weight") + field for field in NAMES] if name in tables else [fqn]:
                saved.pop(key, None)
    return saved


@around(state_dict, "_load_model_state_dict")
def _load(load: Function, model: nn.Module, saved: dict[str, Any], info: Any) -> Any:
    if not (info.handle_model and (names := _table_names(model))):
        return load(model, saved, info)
    saved, entries = copy.copy(saved), {}
    for name in names:
        fqns = [
            _helpers._get_fqns(model, name, skip_ddp_prefix=it, skip_compiler_prefix=it)
            for it in (True, False)
        ]
        bare, wrapped = (min(it).removesuffix("weight") for it in fqns)
        entries.update({wrapped + field: saved.pop(bare + field) for field in NAMES if bare + field in saved})
    if info.broadcast_from_rank0:
        box = [entries]
        dist.broadcast_object_list(box, src=0)
        entries = box[0]

    def add_entries(module: nn.Module, state: dict[str, Any], *_: Any) -> None:
        state.update(entries)

    # They come in last, since PyTorch would broadcast or shard them as if they were parameters.
    with scoped(_tables, frozenset(names)), model.register_load_state_dict_pre_hook(add_entries):
        return load(model, saved, info)


@around(DefaultSavePlanner, "set_up_planner")
def _set_up_save(set_up: Function, self: DefaultSavePlanner, *arguments: Any, **named: Any) -> None:
    set_up(self, *arguments, **named)
    if any(isinstance(it, Entry) for it in self.state_dict.values()):
        self.state_dict = {
            key: it.plain() if isinstance(it, Entry) else it for key, it in self.state_dict.items()
        }


@around(default_planner, "dedup_save_plans")
def _dedup_tables(dedup: Function, plans: list[Any], *arguments: Any, **named: Any) -> Any:
    """The first rank that has a table saves all its entries, so that they are consistent."""
    taken: set[str] = set()
    kept = []
    for plan in plans:
        names = {item.index.fqn for item in plan.items}
        kept.append(dataclasses.replace(plan, items=[it for it in plan.items if it.index.fqn not in taken]))
        for prefix in (name.removesuffix("optimizer_state") for name in names):
            if (entries := {prefix + field for field in FIELDS}) <= names:
                taken |= entries
    return dedup(kept, *arguments, **named)


@around(DefaultLoadPlanner, "set_up_planner")
def _set_up_load(set_up: Function, self: DefaultLoadPlanner, *arguments: Any, **named: Any) -> None:
    set_up(self, *arguments, **named)
    entries = {key: it for key, it in self.state_dict.items() if isinstance(it, Entry)}
    if not entries or self.metadata is None:
        return
    saved, self.state_dict = self.metadata.state_dict_metadata, dict(self.state_dict)
    for key, entry in entries.items():
        field = key.rpartition(".")[2]
        prefix = key.removesuffix(field)
        if not (fields := {it for it in NAMES if prefix + it in saved}):
            continue  # The planner reports it, or allows it.
        source = source_of(field, fields) if field in FIELDS else field
        if field == REFERENCE and field not in fields:
            raise recore.InvalidArgumentError(
                f"{prefix}* was saved by copy, so load it into model.state_dict()"
            )
        if source is not None and prefix + source not in saved:
            continue
        del self.state_dict[key]
        if (filled := _filled.get()) is not None:
            filled.setdefault(prefix, {})[field] = entry
        with torch._C.DisableTorchFunctionSubclass():
            entry.set_(entry.new_empty(0 if source is None else saved[prefix + source].size))  # type: ignore[call-overload, union-attr]
        if source is not None:
            self.state_dict[prefix + source] = entry.plain()


@around(state_dict_loader, "_load_state_dict")
def _read_in_place(read: Function, *arguments: Any, **named: Any) -> None:
    """A dense parameter's entry is the parameter, so filling a model's state dict loads the model."""
    filled: dict[str, dict[str, Any]] = {}
    with scoped(_filled, filled):
        read(*arguments, **named)
    errors: list[str] = []
    for prefix, entries in filled.items():
        if (module := next(iter(entries.values())).module()) is not None:
            module._load_entries(entries, prefix, errors)
    if errors:
        raise RuntimeError("\n".join(errors))
