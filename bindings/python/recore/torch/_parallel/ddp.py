"""Lets `DistributedDataParallel` wrap a model that holds tables. Other models pass through untouched.

Only the outermost module can tell DDP to leave a parameter alone, and that module is the user's.
"""

import threading
import weakref
from concurrent.futures import Future
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import recore
from recore._patching import Function, around

from .._autograd.backward import materialize_grads
from .._nn.base import dense_parameters, table_states
from .._tables.steps import shadow_steps
from .._tables.table_state import TableState
from ..distributed._rank_group import RankGroup
from .replicas import replicate


@around(DistributedDataParallel, "__init__")
def _init(
    init: Function, self: DistributedDataParallel, module: nn.Module, *arguments: Any, **named: Any
) -> None:
    if not (by_name := table_states(module)):
        init(self, module, *arguments, **named)
        return
    states = list(dict.fromkeys(by_name.values()))
    # A rank that is at another of our collectives then gets an error, and does not hang.
    for store in _sync_stores(states):
        RankGroup.of(store).all_gather("DistributedDataParallel()", None)  # type: ignore[union-attr]

    # In places, DDP spells the outermost module's own parameters with a dot in front.
    ignored = {*by_name, *(f".{it}" for it in by_name)}
    ignored.update(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    module._ddp_params_and_buffers_to_ignore = sorted(ignored)  # type: ignore[assignment]
    if any(it.requires_grad and name not in ignored for name, it in module.named_parameters()):
        init(self, module, *arguments, **named)
    else:  # DDP refuses a model that leaves it nothing to train.
        module.register_parameter("_unused", nn.Parameter(torch.zeros(1, device=states[0].device)))
        try:
            init(self, module, *arguments, **named)
        finally:
            del module._unused
        self.require_backward_grad_sync = False

    replicate(states, self.process_group, self.device, copies=named.get("init_sync", True))
    if synchronous := weakref.WeakSet(state for state in states if state.is_sync):
        _watch_backward(module, synchronous)


def _sync_stores(states: list[TableState]) -> list[recore.Store]:
    return list({state.table.store.name: state.table.store for state in states if state.is_sync}.values())


def _watch_backward(module: nn.Module, states: weakref.WeakSet[TableState]) -> None:
    """Gives the tables a `.grad` even on a rank whose backward pass reaches none of them."""
    last_pass = None

    def hook(_: torch.Tensor) -> None:
        nonlocal last_pass
        if last_pass != (this_pass := torch._C._current_graph_task_id()):
            last_pass = this_pass
            materialize_grads(states)

    for parameter in dense_parameters(module):
        if parameter.requires_grad and parameter.is_leaf:
            parameter.register_post_accumulate_grad_hook(hook)


def _joined_tables(join: Join) -> list[TableState]:
    """Those whose steps must go on when a rank has run out of inputs."""
    if not join._enable or join._throw_on_early_termination:
        return []
    models = [it for it in join._joinables if isinstance(it, DistributedDataParallel)]
    return [state for model in models for state in table_states(model).values() if state.is_sync]


@around(Join, "__init__")
def _begin_join(init: Function, self: Join, *arguments: Any, **named: Any) -> None:
    init(self, *arguments, **named)
    states = _joined_tables(self)
    if any(state.steps_in_backward for state in states):
        raise recore.InvalidArgumentError(
            "a rank that has joined cannot follow steps inside backward; drop in_backward"
        )
    if states and not named.get("divide_by_initial_world_size", True):
        raise recore.InvalidArgumentError(
            "tables always divide their gradients by the number of all ranks; drop "
            "divide_by_initial_world_size=False"
        )


@around(Join, "__exit__")
def _end_join(leave: Function, self: Join, kind: Any, *details: Any) -> None:
    shadows = [] if kind else [_start_shadowing(store) for store in _sync_stores(_joined_tables(self))]
    leave(self, kind, *details)
    for shadow in shadows:
        shadow.result()


def _start_shadowing(store: recore.Store) -> Future[None]:
    """On a thread, since DDP shadows the other ranks' dense gradients on this one."""
    future: Future[None] = Future()

    def run() -> None:
        try:
            future.set_result(shadow_steps(store, RankGroup.of(store)))  # type: ignore[arg-type, func-returns-value]
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="recore-join", daemon=True).start()
    return future
