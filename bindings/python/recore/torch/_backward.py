"""Hands a backward pass's gradients to the tables."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import torch

import recore

from ._link import Link

#: The backward pass that will call the hooks of these links as it ends.
_hooked: dict[Link, int] = {}


def _wants_gradient(link: Link) -> bool:
    """Whether this backward pass adds to its `.grad`, which `autograd.grad` and `inputs=` may rule out."""
    if not link.requires_grad or torch.autograd._is_checkpoint_valid():  # True in a plain `backward()`.
        return link.requires_grad
    # Autograd is switched off inside an operator, and finding the parameter's node needs it.
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False):
        node = torch.autograd.graph.get_gradient_edge(link.parameter()).node
    return bool(torch._C._will_engine_execute_node(node))


def deliver(links: Sequence[Link], send: Callable[[list[int], bool], bool]) -> None:
    """Part `p` is for `links[p]`.

    `send(parts, step)` accumulates those parts, or steps with them, and says whether they were finite.
    """
    wanted = [part for part, link in enumerate(links) if _wants_gradient(link)]
    for step in (False, True):
        if not (parts := [part for part in wanted if links[part].steps_in_backward == step]):
            continue
        chosen = dict.fromkeys(links[part] for part in parts)
        for link in chosen:
            link.before_gradients()
            if step and (optimizer := link.optimizer()):
                optimizer._prepare(link)
        overflowed = not send(parts, step)
        if overflowed and step:
            raise not_finite()
        for link in chosen:
            link.has_grad, link.is_used, link.is_pending = link.shows_grad, not step, not step
            link.overflowed |= overflowed
            link.steps += step
            if link.hooks:
                _call_hooks_at_the_end(link)
    if wanted and links[0].is_in_step:
        show_gradients(Link.all_in(links[0].table.store))


def _call_hooks_at_the_end(link: Link) -> None:
    def call() -> None:
        del _hooked[link]
        for hook in list(link.hooks.values()):
            hook(link.parameter())

    if _hooked.get(link) != (this_pass := torch._C._current_graph_task_id()):
        _hooked[link] = this_pass
        torch.autograd.Variable._execution_engine.queue_callback(call)


def show_gradients(links: Iterable[Link]) -> None:
    """Gives each a `.grad`, so that clipping and unscaling take a norm even on ranks that did not use it."""
    for link in links:
        if not link.has_grad and link.requires_grad and not link.steps_in_backward:
            link.discard()
            link.has_grad = True


def not_finite() -> recore.NonFiniteError:
    return recore.NonFiniteError(
        "a gradient for recore's tables is NaN or infinite, so they did not take this step; "
        'a GradScaler, or tables made with nonfinite="skip", would leave it out and go on'
    )
