"""The operators of `ops.cpp`: as functions for eager code, and as custom operators for compiled code."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch._inductor.utils
from torch import Tensor
from torch._library.effects import EffectType

from recore import _ops
from recore._call import POOLINGS
from recore._errors import Error, from_status
from recore._patching import Function, around

from .._tables.table_state import TableState
from .backward import push_gradients

if torch.__version__ < "2.10":
    raise ImportError(f"recore.torch needs PyTorch 2.10 or later; this is {torch.__version__}")

#: The file that holds the operators. An exported program needs it, and no Python.
LIBRARY = str(_ops.library("torch", Path(torch.__file__).parent, torch.__version__))
torch.ops.load_library(LIBRARY)
ops = torch.ops.recore


_STATUS = re.compile(r"recore \(status (\d+)\): (.*)", re.DOTALL)


@functools.cache
def _kind_of(status: int) -> type[Error]:
    """The type is a `RuntimeError` too, since compiled code raises only that."""
    kind = type(from_status(status, ""))
    if issubclass(kind, RuntimeError):
        return kind
    return type(
        kind.__name__,
        (kind, RuntimeError),
        {"__module__": "recore", "__reduce__": lambda self: (kind, self.args)},
    )


def call(op: Any, *arguments: Any) -> Any:
    """Restores the type of an operator's error, which PyTorch makes a plain `RuntimeError`."""
    if torch.compiler.is_compiling():
        return op(*arguments)
    try:
        return op._op(*arguments)  # Skips a wrapper that takes a twentieth of a small call.
    except RuntimeError as cause:
        if not (found := _STATUS.search(str(cause))):
            raise
        raise _kind_of(int(found[1]))(found[2]) from None


def _names(states: Sequence[TableState]) -> tuple[str, list[str]]:
    return states[0].table.store.name, [state.table.name for state in states]


def _open_cache(states: Sequence[TableState], gpu: int) -> None:
    if gpu >= 0:
        for state in states:
            state.open_cache(gpu)


def read(states: Sequence[TableState], *arguments: Any) -> Any:
    _open_cache(states, arguments[-1])
    return call(ops.read.default, *_names(states), *arguments)


def pool(states: Sequence[TableState], *arguments: Any) -> Any:
    _open_cache(states, arguments[-1])
    return call(ops.pool.default, *_names(states), *arguments)


def prefetch(op: Any, states: Sequence[TableState], gpu: int, *arguments: Any) -> None:
    _open_cache(states, gpu)
    call(op.default, *_names(states), *arguments)


def pool_weight_grads(states: Sequence[TableState], *arguments: Any) -> Any:
    features, poolings, _, _, padding, keys, offsets, grad, missing_zeros = arguments
    if not (grad.is_cuda and states[0].cache):
        return call(ops.pool_weight_grads.default, *_names(states), *arguments).to(grad.device)
    # The host would need every dirty row back for this.
    bags = [offsets[feature * len(grad) : (feature + 1) * len(grad) + 1].long() for feature in features]
    ids, widths = [keys[it[0] : it[-1]] for it in bags], [state.table.width for state in states]
    rows, sums = (
        read(states, widths, padding, ids, missing_zeros, grad.device.index),
        grad.new_zeros(len(keys)),
    )
    for part, grads in enumerate(grad.split(widths, dim=1)):
        bag_of = torch.repeat_interleave(bags[part].diff())
        if poolings[part] == POOLINGS["mean"]:
            counted = bag_of if padding is None else bag_of[ids[part] != padding]
            grads = grads / _on(grad, counted.bincount(minlength=len(grad)).clamp(min=1))[:, None]
        sums[bags[part][0] : bags[part][-1]] += (rows[part] * grads[_on(grad, bag_of)]).sum(1)
    return sums


def _on(like: Tensor, tensor: Tensor) -> Tensor:
    return tensor.pin_memory().to(like.device, non_blocking=True)


def read_backward(states: Sequence[TableState], *arguments: Any) -> None:
    push_gradients(states, lambda *how: call(ops.read_backward.default, *_names(states), *arguments, *how))


def pool_backward(states: Sequence[TableState], *arguments: Any) -> None:
    push_gradients(states, lambda *how: call(ops.pool_backward.default, *_names(states), *arguments, *how))


def _fake_rows(keys: Tensor, gpu: int, *shape: Any) -> Tensor:
    return torch.empty(
        shape, dtype=torch.float32, device=keys.device if gpu < 0 else torch.device("cuda", gpu)
    )


def _fake_read(widths: list[int], padding: Any, keys: list[Tensor], _: bool = False, gpu: int = -1) -> Any:
    return [_fake_rows(ids, gpu, ids.shape[0], width) for ids, width in zip(keys, widths, strict=True)]


def _fake_pool(*arguments: Any) -> Any:
    (feature_count, width, _, keys, offsets), gpu = arguments[2:7], (*arguments[9:], -1)[0]
    return _fake_rows(keys, gpu, (offsets.shape[0] - 1) // feature_count, width)


def _fake_weight_grads(*arguments: Any) -> Any:
    return arguments[7].new_empty(arguments[5].shape[0])


def _no_gradient(*_: Any) -> Tensor:
    """For a table's parameter in compiled code, which would cut it off from autograd if this were None.

    It comes from an operator, since the compiler moves other new tensors to the GPU.
    """
    return torch.empty(0, dtype=torch.float32, device="cpu")


def _in_backward(fake: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch 2.10 loses track of which pass a `Function`'s nodes are in, and then cannot split its graph."""

    def tagging(*arguments: Any) -> Any:
        meta = torch.fx.traceback.get_current_meta()
        if "from_node" in meta:  # Then it belongs to the one node that is being traced.
            meta["partitioner_tag"] = "is_backward"
        return fake(*arguments)

    return tagging if torch.__version__ < "2.11" else fake


def _register(name: str, fake: Callable[..., Any], leading: int) -> None:
    """`fake` gets the arguments after those that name the tables."""
    torch.library.register_fake(name, lambda *arguments: fake(*arguments[leading:]))
    # Tables are not among the compiler's tensors, so it must not drop, merge or reorder these calls.
    torch.library._register_effectful_op(name, EffectType.ORDERED)


def _is_graph_unsafe(is_unsafe: Function, node: torch.fx.Node) -> bool:
    """A CUDA graph would replay a lookup without its work on the host. The tag that says so is lost on an
    operator with effects."""
    operator = node.args[1] if node.target is torch.ops.higher_order.with_effects else node.target
    return getattr(operator, "namespace", None) in ("recore", "recore_python") or is_unsafe(node)


if hasattr(torch._inductor.utils, "is_cudagraph_unsafe_fx_node"):
    around(torch._inductor.utils, "is_cudagraph_unsafe_fx_node")(_is_graph_unsafe)


def _define(function: Callable[..., Any], signature: str, fake: Callable[..., Any]) -> None:
    def run(handles: list[Tensor], *arguments: Any) -> Any:
        result = function([TableState.from_handle(handle) for handle in handles], *arguments)
        return _no_gradient() if result is None else result

    name = f"recore_python::{function.__name__}"
    torch.library.custom_op(name, run, mutates_args=(), schema=f"(Tensor[] tables, {signature}")
    _register(name, fake, leading=1)


_BAGS = (
    "int[] features, int[] poolings, int feature_count, int width, int? padding, Tensor keys, Tensor offsets"
)

_register("recore::read", _fake_read, leading=2)
_register("recore::pool", _fake_pool, leading=2)
_register("recore::update", lambda *arguments: None, leading=2)
torch.library.register_fake("recore::read_frozen", lambda *arguments: _fake_read(*arguments[2:]))
torch.library.register_fake("recore::pool_frozen", lambda *arguments: _fake_pool(*arguments[2:]))
_define(
    read, "int[] widths, int? padding, Tensor[] keys, bool missing_zeros, int gpu) -> Tensor[]", _fake_read
)
_define(pool, f"{_BAGS}, Tensor? weights, bool missing_zeros, int gpu) -> Tensor", _fake_pool)
_define(
    pool_weight_grads,
    f"{_BAGS}, Tensor grad, bool missing_zeros) -> Tensor",
    _in_backward(_fake_weight_grads),
)
_define(read_backward, "int? padding, Tensor[] keys, Tensor[] grads) -> Tensor", _in_backward(_no_gradient))
_define(pool_backward, f"{_BAGS}, Tensor? weights, Tensor grad) -> Tensor", _in_backward(_no_gradient))

compiled = torch.ops.recore_python
