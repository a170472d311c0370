"""A table as a parameter."""

from __future__ import annotations

import copy
import math
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

import recore
from recore._adapters import sorted_keys

from .._autograd import operators
from .._autograd.lookups import Parts, Read, as_keys
from .._callers import in_module, is_called_from
from .._tables import editing
from .._tables.table_state import TableState
from .gradient import Gradient
from .virtual_tensor import EXCLUDE_TABLES, VirtualTensor, aten, scalar


class Weight(VirtualTensor):
    """A table's rows."""

    noun = "rows"

    def _view(self, like: Tensor, key: int | None) -> Any:
        view = Weight(self.table_state, like, key)
        self.table_state.views[id(view)] = view
        return view

    def _stored_keys(self) -> Tensor:
        return torch.from_numpy(sorted_keys(self.table))

    def _has_other_ids(self) -> bool:
        table, size = self.table, self.table_state.size
        if not 0 < (rows := len(table)) <= size:
            return rows > size
        if rows < size // 8:
            return super()._has_other_ids()
        return bool(table.contains(np.arange(size)).sum() < rows)

    def _read(self, keys: Tensor) -> Tensor:
        return torch.from_numpy(self.table.read(keys.numpy(), padding=self.table_state.masked_id))

    def _write(self, keys: Tensor, rows: Tensor) -> None:
        editing.write(self.table_state, keys, rows)

    def _stored_rows(self) -> Tensor:
        return self._look_up(self._stored_keys())

    def _look_up(self, ids: Tensor, padding: int | None = None) -> Tensor:
        """Only these rows get gradients."""
        state = self.table_state
        trains = self.requires_grad and torch.is_grad_enabled()
        if trains:
            _give_padding_a_row(state)
        masked = state.masked_id
        parts = Parts.of([state], padding if masked is None else masked, masked is None)
        rows = Read(parts, [as_keys(ids)]).attach(None, [state.parameter()] if trains else [])[0]
        return rows.view(*ids.shape, state.table.width).to(self.device, self.dtype)

    def _shortcut(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        if (init := _initializer(op, *args)) is not None:
            editing.initialize(self.table_state, editing.seeded(init, kwargs.get("generator")))
            return self
        if (change := _affine(op, *args, **kwargs)) is not None:
            editing.transform(self.table_state, *change)
            return self
        is_filled = (
            op is aten.copy_ and type(args[0]) in (Tensor, nn.Parameter) and args[0].shape == self.shape
        )
        if is_filled and self.table_state.size and not len(self.table):
            self._write(torch.arange(self.table_state.size, device="cpu"), args[0].detach().to(self.dtype))
            return self
        return None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = _SPECIAL[func](*args, **kwargs or {}) if func in _SPECIAL else None
        return super().__torch_function__(func, types, args, kwargs) if result is None else result

    def _ids(self, index: Any) -> Tensor | None:
        """The ids that an index names, if it chooses whole rows by number."""
        index = torch.as_tensor(index) if type(index) in (int, list, np.ndarray) else index
        if not (type(index) is Tensor and index.dtype in (torch.int32, torch.int64) and self.is_whole()):
            return None
        size, ids = self.table_state.size, index.long()
        return ids.where((ids >= 0) | (ids < -size), ids + size)

    def __getitem__(self, index: Any) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            if isinstance(index, tuple) and index and (ids := self._ids(index[0])) is not None:
                if all(isinstance(it, slice) for it in index[1:]):
                    return self[index[0]][(slice(None),) * ids.dim() + index[1:]]
            elif (ids := self._ids(index)) is not None:
                return self._look_up(ids) if ids.dim() else cast(Tensor, _Row.apply(self, int(ids)))
            return Tensor.__getitem__(self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        with torch._C.DisableTorchFunctionSubclass():
            if (ids := self._ids(index)) is None or (self.requires_grad and torch.is_grad_enabled()):
                return Tensor.__setitem__(self, index, value)
            before = self._look_up(ids)
            after = before.clone()
            after[...] = value
            width = self.table.width
            self._write_changes(ids.cpu().flatten(), before.view(-1, width), after.view(-1, width))

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if requires_grad and not self.requires_grad:
            raise recore.InvalidArgumentError(
                f"a view of table {self.table.name!r} cannot be a parameter of its own; clone() it "
                "first, or share the layer's weight itself"
            )
        return self


class _Row(torch.autograd.Function):
    """A view of one id's row. Only that row gets a gradient."""

    @staticmethod
    def forward(ctx: Any, weight: Weight, key: int) -> Any:
        ctx.table_state, ctx.key = weight.table_state, key
        return weight._view(torch.empty(weight.table.width, device="meta"), key)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, None]:
        _give_padding_a_row(ctx.table_state)
        keys, rows = torch.tensor([ctx.key], device=grads[0].device), grads[0].float().contiguous()[None]
        operators.read_backward([ctx.table_state], None, [keys], [rows])
        return None, None


class TableParameter(Weight, nn.Parameter):
    """A table has one, however many modules share it. Optimizers find the table through it."""

    _gradient: Gradient | None

    def __new__(cls, state: TableState) -> Any:
        self = Weight.__new__(cls, state)
        self._gradient, requires_grad = None, state.requires_grad
        Tensor.register_post_accumulate_grad_hook(self.requires_grad_(), _take_dense_gradient)  # type: ignore[no-untyped-call]
        self.requires_grad_(requires_grad)
        return self

    @staticmethod
    def of(state: TableState) -> TableParameter:
        parameter: TableParameter | None = state.parameter()
        return TableParameter(state).register() if parameter is None else parameter

    def register(self) -> TableParameter:
        self.table_state.parameter = weakref.ref(self)
        return self

    def move(self, device: torch.device, dtype: torch.dtype) -> None:
        """Changes only what it reports: the rows stay in host memory."""
        state = self.table_state
        if not dtype.is_floating_point:
            raise recore.InvalidArgumentError(f"a layer's dtype must be one of floating point; got {dtype}")
        device = state.device if device.type == "meta" else device
        if (device, dtype) != (state.device, state.dtype):
            state.device, state.dtype, self._gradient = device, dtype, None
            with torch._C.DisableTorchFunctionSubclass():
                Tensor.data.__set__(self, Weight(state))  # type: ignore[attr-defined]

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.shape == self.shape:
            if not self.is_alias_of(value):
                _detach_views(self.table_state)
            self.move(value.device, value.dtype)
        self.detach().assign(value)  # type: ignore[attr-defined]

    @property
    def requires_grad(self) -> bool:
        return self.table_state.requires_grad

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            Tensor.requires_grad_(self, requires_grad)
        self.table_state.requires_grad = requires_grad
        return self

    @property
    def grad(self) -> Gradient | None:
        if not self.table_state.grad.exists or self.table_state.grad.is_hidden:
            return None
        if self._gradient is None or self._gradient.version != self.table_state.grad.version:
            self._gradient = Gradient(self.table_state)
        return self._gradient

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is None:
            self.table_state.grad.zero(set_to_none=True)
            return
        if value.numel() or isinstance(value, VirtualTensor):
            Gradient(self.table_state).assign(value)
        else:
            self.table_state.grad.zero(set_to_none=False)
        self.table_state.grad.after_assignment()

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        raise recore.InvalidArgumentError(
            f"the gradients of table {self.table.name!r} go straight to it, past any hook on its "
            "weight. Use register_post_accumulate_grad_hook and .grad, hook the layer's output, or "
            f"{EXCLUDE_TABLES}"
        )

    def register_post_accumulate_grad_hook(self, hook: Callable[[Tensor], None]) -> RemovableHandle:
        handle = RemovableHandle(self.table_state.hooks)
        self.table_state.hooks[handle.id] = hook
        return handle

    def share_memory_(self) -> Tensor:
        self.table_state.shares_memory = True
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _unpickle, (self.table_state, self.device, self.requires_grad)

    def __deepcopy__(self, memo: Any) -> TableParameter:
        state = copy.deepcopy(self.table_state, memo)
        state.refusal = None
        return _unpickle(state, self.device, self.requires_grad)


def _unpickle(state: TableState, device: torch.device, requires_grad: bool) -> TableParameter:
    """Pickles name this function. A model saved on a GPU also loads on a host with none."""
    state.device = device if device.type != "cuda" or torch.cuda.is_available() else state.device
    state.requires_grad = requires_grad
    return TableParameter.of(state)


def _detach_views(state: TableState) -> None:
    """Each becomes a plain tensor with the rows as they are, since a parameter's views keep its old data."""
    copies = [(view, view.dense()) for view in list(state.views.values()) if not view.grad_fn]  # type: ignore[attr-defined]
    state.views.clear()
    for view, rows in copies:
        view.__class__, view.__dict__, rows.__class__ = Tensor, {}, Weight
        torch._C._swap_tensor_impl(view, rows)


def _give_padding_a_row(state: TableState) -> None:
    """It is about to get a gradient, and must then start from zeros."""
    if state.masked_id is not None:
        state.table.write([state.padding], np.zeros((1, state.table.width)))
        state.has_padding_row = True


def _take_dense_gradient(parameter: TableParameter) -> None:
    """From an operator that used the whole matrix. Rows whose gradient is zero count as not looked up."""
    with torch._C.DisableTorchFunctionSubclass():
        if (grad := Tensor.grad.__get__(parameter)) is None:  # type: ignore[union-attr]
            return
        Tensor.grad.__set__(parameter, None)  # type: ignore[union-attr]
    grad = grad.to_dense().float()
    keys = (grad != 0).any(1).nonzero().flatten()
    _give_padding_a_row(parameter.table_state)
    operators.read_backward([parameter.table_state], None, [keys], [grad[keys]])


def _initializer(op: Any, *args: Any) -> recore.Init | None:
    if op is aten.normal_:
        return recore.Normal(*args)
    if op is aten.uniform_:
        return recore.Uniform(*args)
    if op is aten.zero_ or (op is aten.fill_ and scalar(args[0]) == 0):
        return recore.Zeros()
    if op is aten.fill_ and (value := scalar(args[0])) is not None:
        return recore.Constant(value)
    return None


def _affine(op: Any, *args: Any, alpha: float = 1, rounding_mode: str | None = None, **_: Any) -> Any:
    """The factor and shift of an operator that has them, if the factor is not negative."""
    if op not in (aten.mul_, aten.div_, aten.add_, aten.sub_) or rounding_mode:
        return None
    if (value := scalar(args[0])) is None or not math.isfinite(value):
        return None
    if op in (aten.add_, aten.sub_):
        return 1.0, alpha * value * (1 if op is aten.add_ else -1)
    return (value if op is aten.mul_ else 1 / value, 0.0) if value > 0 else None


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    **options: Any,
) -> Tensor | None:
    needs_matrix = max_norm or options.get("scale_grad_by_freq")
    if needs_matrix or not (isinstance(weight, Weight) and weight.is_whole()):
        return None
    return weight._look_up(input, None if padding_idx is None else int(weight._ids(padding_idx)))  # type: ignore[arg-type]


def _is_optimizers_constructor(frame: FrameType) -> bool:
    return frame.f_code.co_name == "__init__" and isinstance(
        frame.f_locals.get("self"), torch.optim.Optimizer
    )


def _state_like(input: Weight, *_: Any, **__: Any) -> Tensor | None:
    """An optimizer's own state for a table has no rows, since the table holds it."""
    primes = in_module("torch.distributed.checkpoint.state_dict", "_init_optim_state")
    if is_called_from(lambda frame: _is_optimizers_constructor(frame) or primes(frame)):
        return torch.zeros(0, input.table.width, dtype=input.dtype, device=input.device)
    return None


def _square_for_init(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.nn.init` does nothing to a tensor with no elements, so there a table with no size is square."""

    def special(weight: Weight, *args: Any, **kwargs: Any) -> Any:
        if weight.table_state.size or not weight.is_whole() or not is_called_from(in_module("torch.nn.init")):
            return None
        return function(torch.empty(weight.table.width, weight.table.width, device="meta"), *args, **kwargs)

    return special


def _kaiming_uniform(tensor: Weight, a: float, nonlinearity: Any, generator: Any, **_: Any) -> Tensor | None:
    """It is called with this class switched off, and so would not see a square."""
    if tensor.table_state.size or not tensor.is_whole():
        return None
    bound = nn.init.calculate_gain(nonlinearity, a) * math.sqrt(3 / tensor.table.width)
    return tensor.detach().uniform_(-bound, bound, generator=generator)


def _element_size(weight: Weight) -> int | None:
    """TorchRec's planner would reserve device memory for a table, as for any dense parameter."""
    return 0 if is_called_from(in_module("torchrec.distributed.planner.storage_reservations")) else None


def _refuse_grad(*_: Any, **__: Any) -> None:
    raise recore.InvalidArgumentError(
        "autograd.grad cannot give the gradient of a recore table; call backward() and read .grad, or "
        f"{EXCLUDE_TABLES}"
    )


#: Each gives its function's result, or None if there is nothing special about this call.
_SPECIAL: dict[Any, Callable[..., Any]] = {
    nn.functional.embedding: _embedding,
    nn.init.kaiming_uniform_: _kaiming_uniform,
    Tensor.element_size: _element_size,
    torch.full_like: _state_like,
    torch.zeros_like: _state_like,
    torch.autograd.grad: _refuse_grad,
    **{it: _square_for_init(it) for it in (Tensor.shape.__get__, Tensor.size, Tensor.numel)},  # type: ignore[attr-defined]
}
