"""Has FSDP2's `fully_shard` leave tables alone, since their store shards them. Other models pass through."""

import importlib
from contextvars import ContextVar
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from recore._patching import Function, around

from .._nn.base import table_states
from .._parameter.weight import TableParameter
from .replicas import replicate

_modules: list[Any] = [
    importlib.import_module(f"torch.distributed.fsdp._fully_shard.{name}")
    for name in ("_fsdp_init", "_fully_shard")
]
#: The mesh of the latest call of `fully_shard`, which does not pass it to `FSDPState.init`.
_mesh: ContextVar[DeviceMesh] = ContextVar("mesh")


@around(_modules[1], "_get_device_from_mesh")
def _record_mesh(get_device: Function, mesh: DeviceMesh) -> Any:
    _mesh.set(mesh)
    return get_device(mesh)


def _without_tables(get: Function, *arguments: Any, **named: Any) -> Any:
    parameters, buffers = get(*arguments, **named)
    return [it for it in parameters if not isinstance(it, TableParameter)], buffers


for _module in _modules:  # Releases differ in which of them calls it.
    if hasattr(_module, "_get_managed_states"):
        around(_module, "_get_managed_states")(_without_tables)


@around(FSDPState, "init")
def _init(init: Function, self: Any, modules: Any, device: torch.device, policy: Any, *rest: Any) -> None:
    init(self, modules, device, policy, *rest)
    # The innermost call of `fully_shard` decides, as it does for a dense parameter.
    states = dict.fromkeys(state for module in modules for state in table_states(module).values())
    new = [state for state in states if not state.is_under_fsdp]
    for group in _mesh.get().get_all_groups() if new else ():
        replicate(new, group, device, copies=True)
    for state in new:
        state.is_under_fsdp, state.compute_dtype = True, policy.param_dtype
        state.parameter().move(device, state.dtype)
