"""Lets `DistributedDataParallel` wrap a model that holds tables. Other models pass through untouched.

Only the outermost module can tell DDP to leave a parameter alone, and that module is the user's.
"""

from __future__ import annotations

import functools
import threading
import weakref
from concurrent.futures import Future
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import recore

from ._backward import show_gradients
from ._link import Link
from ._replicas import replicate
from ._steps import follow
from ._table_module import dense_parameters, links_in
from ._team import Team

_ddp_init, _join_init, _join_exit = DistributedDataParallel.__init__, Join.__init__, Join.__exit__


@functools.wraps(_ddp_init)
def _init(self: DistributedDataParallel, module: nn.Module, *arguments: Any, **named: Any) -> None:
    if not (by_name := links_in(module)):
        return _ddp_init(self, module, *arguments, **named)
    links = list(dict.fromkeys(by_name.values()))
    # A rank that is at another call of ours hears of it, and does not hang.
    for store in _stores_in_step(links):
        Team.of(store).gather("DistributedDataParallel()", None)  # type: ignore[union-attr]

    # In places, DDP spells the outermost module's own parameters with a dot in front.
    ignored = {
        *getattr(module, "_ddp_params_and_buffers_to_ignore", ()),
        *by_name,
        *(f".{it}" for it in by_name),
    }
    module._ddp_params_and_buffers_to_ignore = sorted(ignored)  # type: ignore[assignment]
    if any(it.requires_grad and name not in ignored for name, it in module.named_parameters()):
        _ddp_init(self, module, *arguments, **named)
    else:  # DDP refuses a model that leaves it nothing to train.
        module.register_parameter("_unused", nn.Parameter(torch.zeros(1, device=links[0].device)))
        try:
            _ddp_init(self, module, *arguments, **named)
        finally:
            del module._unused
        self.require_backward_grad_sync = False

    replicate(links, self.process_group, self.device, copies=named.get("init_sync", True))
    if in_step := [link for link in links if link.is_in_step]:
        _watch_backward(module, in_step)


def _stores_in_step(links: list[Link]) -> list[recore.Store]:
    return list({link.table.store.name: link.table.store for link in links if link.is_in_step}.values())


def _watch_backward(module: nn.Module, in_step: list[Link]) -> None:
    """For a rank whose backward pass reaches no table at all."""
    links, last_pass = weakref.WeakSet(in_step), None

    def hook(_: torch.Tensor) -> None:
        nonlocal last_pass
        if last_pass != (this_pass := torch._C._current_graph_task_id()):
            last_pass = this_pass
            show_gradients(links)

    for parameter in dense_parameters(module):
        if parameter.requires_grad and parameter.is_leaf:
            parameter.register_post_accumulate_grad_hook(hook)


def _joined_links(join: Join) -> list[Link]:
    """Those whose steps must go on when a rank has run out of inputs."""
    if not join._enable or join._throw_on_early_termination:
        return []
    models = [it for it in join._joinables if isinstance(it, DistributedDataParallel)]
    return [link for model in models for link in links_in(model).values() if link.is_in_step]


@functools.wraps(_join_init)
def _begin_join(self: Join, *arguments: Any, **named: Any) -> None:
    _join_init(self, *arguments, **named)
    links = _joined_links(self)
    if any(link.steps_in_backward for link in links):
        raise recore.InvalidArgumentError(
            "a rank that has joined cannot follow steps inside backward; drop in_backward"
        )
    if links and not named.get("divide_by_initial_world_size", True):
        raise recore.InvalidArgumentError(
            "tables always divide their gradients by the number of all ranks; drop "
            "divide_by_initial_world_size=False"
        )


@functools.wraps(_join_exit)
def _end_join(self: Join, kind: Any, *details: Any) -> None:
    followers = [] if kind else [_start_following(store) for store in _stores_in_step(_joined_links(self))]
    _join_exit(self, kind, *details)
    for follower in followers:
        follower.result()


def _start_following(store: recore.Store) -> Future[None]:
    """On a thread, since DDP follows the other ranks' dense gradients on this one."""
    future: Future[None] = Future()

    def run() -> None:
        try:
            future.set_result(follow(store, Team.of(store)))  # type: ignore[arg-type, func-returns-value]
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="recore-join", daemon=True).start()
    return future


DistributedDataParallel.__init__ = _init  # type: ignore[method-assign]
Join.__init__, Join.__exit__ = _begin_join, _end_join  # type: ignore[method-assign]
