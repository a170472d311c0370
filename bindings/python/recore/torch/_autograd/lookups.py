"""Lookups that autograd and `torch.compile` understand, over the operators of `ops.cpp`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import recore

from .._tables.table_state import TableState
from . import operators
from .operators import call, ops


def as_keys(ids: Tensor, what: str = "ids") -> Tensor:
    if not isinstance(ids, Tensor):
        raise recore.InvalidArgumentError(
            f"{what} must be a tensor, not a {type(ids).__name__}; convert them with torch.as_tensor, "
            "and strings first with recore.hash"
        )
    # After a large lookup the caches are cold, and even an operator that does nothing is slow.
    if ids.dtype is torch.int64 and ids.dim() == 1 and ids.is_contiguous():
        return ids
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise recore.InvalidArgumentError(f"{what} must be a tensor of integers; got {ids.dtype}")
    return ids.to(torch.int64).reshape(-1).contiguous()


def as_weights(weights: Tensor) -> Tensor:
    return weights.float().reshape(-1).contiguous()


def is_exporting() -> bool:
    """PyTorch 2.10's compiler takes `torch.compiler.is_exporting()` to be always true."""
    return torch.compiler._is_exporting_flag


class Parts(NamedTuple):
    """The tables of a lookup, one for each part. They are all in one store."""

    #: Their states, or while compiling, their states' handles.
    tables: list[Any]
    widths: list[int]
    padding: int | None
    #: Whether the padding has a row to read. It never gets a gradient.
    reads_padding: bool
    missing_zeros: bool

    @staticmethod
    def of(
        states: list[TableState], padding: int | None, reads_padding: bool, missing_zeros: bool = False
    ) -> Parts:
        # An exported program that carries no rows has the tables' names, so that it runs without Python.
        is_compiled = torch.compiler.is_compiling() and not is_exporting()
        tables: list[Any] = [state.handle for state in states] if is_compiled else states
        return Parts(tables, [state.table.width for state in states], padding, reads_padding, missing_zeros)


def _operators_for(tables: list[Any]) -> Any:
    return operators if type(tables[0]) is TableState else operators.compiled


class Read(NamedTuple):
    """Gives, for each part, a row for each of its keys."""

    parts: Parts
    keys: list[Tensor]
    #: That of the tables' cache, where the results go. With -1, they go to the device of the keys.
    gpu: int = -1

    def prefetch(self) -> None:
        tables, _, padding, reads_padding, _ = self.parts
        operators.prefetch(ops.read_prefetch, tables, self.gpu, None if reads_padding else padding, self.keys)

    def fetch(self) -> list[Tensor]:
        tables, widths, padding, reads_padding, missing_zeros = self.parts
        padding = None if reads_padding else padding
        return list(_operators_for(tables).read(tables, widths, padding, self.keys, missing_zeros, self.gpu))

    def attach(self, rows: list[Tensor] | None, parameters: list[Tensor]) -> list[Tensor]:
        """The rows, fetched unless given, whose gradients flow to the tables if there are `parameters`."""
        if not parameters:
            return self.fetch() if rows is None else rows
        return list(_Read.apply(self, rows, *parameters))


class Pool(NamedTuple):
    """Gives [samples, sum of widths]. Part `p` pools the bags of feature `features[p]`."""

    parts: Parts
    features: list[int]
    poolings: list[int]
    feature_count: int
    keys: Tensor
    offsets: Tensor
    weights: Tensor | None
    gpu: int = -1

    def prefetch(self) -> None:
        tables, *layout = self.layout()
        operators.prefetch(ops.pool_prefetch, tables, self.gpu, *layout, self.keys, self.offsets)

    def layout(self) -> tuple[Any, ...]:
        tables, widths, padding, _, _ = self.parts
        return tables, self.features, self.poolings, self.feature_count, sum(widths), padding

    def fetch(self) -> list[Tensor]:
        (tables, widths, padding, _, zeros), features, poolings, count, keys, offsets, weights, gpu = self
        pool, width = _operators_for(tables).pool, sum(widths)
        return [pool(tables, features, poolings, count, width, padding, keys, offsets, weights, zeros, gpu)]

    def attach(self, rows: list[Tensor] | None, parameters: list[Tensor]) -> list[Tensor]:
        weighs = self.weights is not None and self.weights.requires_grad and torch.is_grad_enabled()
        if not (parameters or weighs):
            return self.fetch() if rows is None else rows
        return [_Pool.apply(self, rows, self.weights, *parameters)]


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, read: Read, rows: list[Tensor] | None, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.tables, ctx.padding, ctx.parameters = read.parts.tables, read.parts.padding, len(parameters)
        ctx.save_for_backward(*read.keys)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)  # A table whose rows went unused takes no step.
        return tuple(read.fetch() if rows is None else rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        used = {part: grad.contiguous() for part, grad in enumerate(grads) if grad is not None}
        tables, keys = ([column[part] for part in used] for column in (ctx.tables, ctx.saved_tensors))
        empty = None
        if used:
            empty = _operators_for(tables).read_backward(tables, ctx.padding, keys, list(used.values()))
        return None, None, *[empty] * ctx.parameters


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, pool: Pool, rows: list[Tensor] | None, weights: Tensor | None, *parameters: Tensor
    ) -> Tensor:
        ctx.layout, ctx.missing_zeros = pool.layout(), pool.parts.missing_zeros
        ctx.tables, ctx.parameters = pool.parts.tables, len(parameters)
        ctx.save_for_backward(pool.keys, pool.offsets, weights)
        return (pool.fetch() if rows is None else rows)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        keys, offsets, weights = ctx.saved_tensors
        grad, weight_grads, empty = grad.contiguous(), None, None
        if ctx.needs_input_grad[2]:  # First, since a step inside backward moves the rows.
            arguments = (*ctx.layout, keys, offsets, grad, ctx.missing_zeros)
            weight_grads = _operators_for(ctx.tables).pool_weight_grads(*arguments).to(weights.device)
        if ctx.parameters:
            empty = _operators_for(ctx.tables).pool_backward(*ctx.layout, keys, offsets, weights, grad)
        return None, None, weight_grads, *[empty] * ctx.parameters


def read(table: recore.Table, keys: Tensor) -> Tensor:
    """`Table.read` for tensors, giving `keys.shape + (width,)`. It takes no gradient, and can be compiled."""
    rows: Tensor = call(
        ops.read.default, table.store.name, [table.name], [table.width], None, [as_keys(keys)]
    )[0]
    return rows if keys.dim() == 1 else rows.view(*keys.shape, table.width)


def update(table: recore.Table, keys: Tensor, grads: Tensor) -> None:
    """`Table.update` for tensors, with `grads` shaped as `read`'s result. It can be compiled."""
    if grads.shape != (*keys.shape, table.width):
        raise recore.InvalidArgumentError(
            f"grads must have shape {(*keys.shape, table.width)}; got {tuple(grads.shape)}"
        )
    call(
        ops.update.default,
        table.store.name,
        table.name,
        as_keys(keys),
        grads.detach().float().reshape(-1, table.width).contiguous(),
    )
