"""Plain tensors that stand for tables' parameters in autograd's graph."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from recore._patching import Function, around

from .._tables.table_state import TableState


class Anchor(torch.autograd.Function):
    """One that autograd traces back to the parameters. The compiler could not take those themselves."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


@contextmanager
def _outside_modes() -> Iterator[None]:
    """A leaf outlives the transform or mode that its first lookup ran in, so it must not belong to that."""
    with torch.inference_mode(False), torch._C._DisableFuncTorch(), _disable_current_modes():
        yield


def _new_leaf() -> Tensor:
    with _outside_modes():
        return torch.empty(0, device="cpu", requires_grad=True)


#: It is never among a pass's `inputs`, so only a pass that has none reaches it.
UNNAMED = _new_leaf()


def shared_anchors(states: Sequence[TableState]) -> list[Tensor]:
    """Two leaves for any number of tables, which spares each backward pass a node for each table."""
    with _outside_modes():
        group = tuple(int(state.handle) for state in states)
    anchor = states[0].shared_anchors.setdefault(group, _new_leaf())
    for state in states:
        state.shared_anchors[group] = anchor
    return [anchor, UNNAMED]


@around(torch.autograd, "_engine_run_backward")
def _run_backward(run: Function, roots: Any, grads: Any, *arguments: Any, **named: Any) -> Any:
    """`backward(inputs=...)` runs only the nodes that lead to those, and a shared anchor leads nowhere.

    So the anchors join the inputs, and the parameters join the graph, where `push_gradients` looks for them.
    """
    inputs = arguments[2] if len(arguments) > 2 and named.get("accumulate_grad") else ()
    leaves = (it if isinstance(it, Tensor) else getattr(it.node, "variable", None) for it in inputs)
    if weights := [it for it in leaves if hasattr(it, "table_state")]:
        with torch.enable_grad():
            root = Anchor.apply(*weights)
        if root.requires_grad:
            roots, grads = (*roots, root), (*grads, torch.empty_like(root))
        anchors = (anchor for it in weights for anchor in it.table_state.shared_anchors.values())  # type: ignore[union-attr]
        arguments = (*arguments[:2], (*inputs, *anchors), *arguments[3:])
    return run(roots, grads, *arguments, **named)
