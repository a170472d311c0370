"""Has FSDP2's `fully_shard` leave tables alone, since their store shards them. Other models pass through."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from ._replicas import replicate
from ._table_module import links_in
from ._weight import TableParameter

_modules: list[Any] = [
    importlib.import_module(f"torch.distributed.fsdp._fully_shard.{name}")
    for name in ("_fsdp_init", "_fully_shard")
]
_get_managed_states, _state_init = _modules[0]._get_managed_states, FSDPState.init
_get_device = _modules[1]._get_device_from_mesh

#: That of the latest call of `fully_shard`, which does not pass it to the state.
_mesh: ContextVar[DeviceMesh] = ContextVar("mesh")


@functools.wraps(_get_device)
def _note_mesh(mesh: DeviceMesh) -> Any:
    _mesh.set(mesh)
    return _get_device(mesh)


@functools.wraps(_get_managed_states)
def _without_tables(*arguments: Any, **named: Any) -> tuple[list[nn.Parameter], list[torch.Tensor]]:
    parameters, buffers = _get_managed_states(*arguments, **named)
    return [it for it in parameters if not isinstance(it, TableParameter)], buffers


@functools.wraps(_state_init)
def _init(
    self: FSDPState, modules: Sequence[nn.Module], device: torch.device, policy: Any, *rest: Any
) -> None:
    _state_init(self, modules, device, policy, *rest)  # type: ignore[arg-type]
    # The innermost call of `fully_shard` decides, as it does for a dense parameter.
    links = dict.fromkeys(link for module in modules for link in links_in(module).values())
    new = [link for link in links if not link.is_beside_fsdp]
    for group in _mesh.get().get_all_groups() if new else ():
        replicate(new, group, device, copies=True)
    for link in new:
        link.is_beside_fsdp, link.compute_dtype = True, policy.param_dtype
        link.parameter().move(device, link.dtype)


for _module in _modules:  # Releases differ in which of them calls it.
    if hasattr(_module, "_get_managed_states"):
        _module._get_managed_states = _without_tables
_modules[1]._get_device_from_mesh = _note_mesh
FSDPState.init = _init  # type: ignore[method-assign, assignment]
