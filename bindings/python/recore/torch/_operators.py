"""The operators of `ops.cpp` as functions of links, and the same as operators for compiled code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType

from . import _extension
from ._backward import deliver
from ._errors import call
from ._link import Link

_extension.load()
ops = torch.ops.recore


def _names(links: Sequence[Link]) -> tuple[str, list[str]]:
    return links[0].table.store.name, [link.table.name for link in links]


def read(links: Sequence[Link], *arguments: Any) -> Any:
    return call(ops.read.default, *_names(links), *arguments)


def pool(links: Sequence[Link], *arguments: Any) -> Any:
    return call(ops.pool.default, *_names(links), *arguments)


def pool_weight_grads(links: Sequence[Link], *arguments: Any) -> Any:
    return call(ops.pool_weight_grads.default, *_names(links), *arguments)


def read_backward(links: Sequence[Link], *arguments: Any) -> None:
    deliver(links, lambda *how: call(ops.read_backward.default, *_names(links), *arguments, *how))


def pool_backward(links: Sequence[Link], *arguments: Any) -> None:
    deliver(links, lambda *how: call(ops.pool_backward.default, *_names(links), *arguments, *how))


def _fake_read(widths: list[int], padding: Any, keys: list[Tensor], *_: Any) -> list[Tensor]:
    shapes = zip(keys, widths, strict=True)
    return [ids.new_empty((ids.shape[0], width), dtype=torch.float32) for ids, width in shapes]


def _fake_pool(*arguments: Any) -> Any:
    feature_count, width, _, keys, offsets = arguments[2:7]
    return keys.new_empty(((offsets.shape[0] - 1) // feature_count, width), dtype=torch.float32)


def _fake_weight_grads(*arguments: Any) -> Tensor:
    return torch.empty(arguments[5].shape[0], dtype=torch.float32, device="cpu")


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


def _define(function: Callable[..., Any], signature: str, fake: Callable[..., Any]) -> None:
    def run(handles: list[Tensor], *arguments: Any) -> Any:
        return function([Link.behind(handle) for handle in handles], *arguments)

    name = f"recore_python::{function.__name__}"
    torch.library.custom_op(name, run, mutates_args=(), schema=f"(Tensor[] tables, {signature}")
    _register(name, fake, leading=1)


_BAGS = (
    "int[] features, int[] poolings, int feature_count, int width, int? padding, Tensor keys, Tensor offsets"
)
_no_result = _in_backward(lambda *arguments: None)

_register("recore::read", _fake_read, leading=2)
_register("recore::pool", _fake_pool, leading=2)
_register("recore::update", lambda *arguments: None, leading=2)
_define(read, "int[] widths, int? padding, Tensor[] keys, bool missing_zeros) -> Tensor[]", _fake_read)
_define(pool, f"{_BAGS}, Tensor? weights, bool missing_zeros) -> Tensor", _fake_pool)
_define(
    pool_weight_grads,
    f"{_BAGS}, Tensor grad, bool missing_zeros) -> Tensor",
    _in_backward(_fake_weight_grads),
)
_define(read_backward, "int? padding, Tensor[] keys, Tensor[] grads) -> ()", _no_result)
_define(pool_backward, f"{_BAGS}, Tensor? weights, Tensor grad) -> ()", _no_result)

compiled = torch.ops.recore_python
