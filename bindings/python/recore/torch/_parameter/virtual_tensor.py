"""Tensors that hold no values: they stand for a table's rows or gradients, or for a view of them.

Row `i` is that of id `i`. An operator gets a copy of the rows that its view covers, and what it changes is
written back. A table with no size, or with other ids than those below it, is no such matrix. Operators that
treat all values alike then get the rows that there are, and the rest are refused.
"""

import os
from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from recore import InvalidArgumentError, OutOfMemoryError, Table

from .._tables.table_state import TableState

aten = torch.ops.aten

EXCLUDE_TABLES = "leave the tables out with recore.torch.dense_parameters(model)"

#: Functions for which neither the order of the rows matters, nor their ids.
_ON_ANY_ROWS = {
    *("abs", "clamp", "clip", "clone", "isfinite", "isinf", "isnan", "nan_to_num", "neg", "sign", "square"),
    *("all", "any", "linalg_vector_norm", "max", "mean", "min", "norm", "std", "sum", "var"),
    *("div", "mul", "pow", "rmul", "truediv"),
}


class _Copy(NamedTuple):
    keys: Tensor
    rows: Tensor
    view: Tensor


class VirtualTensor(Tensor):
    table_state: TableState
    #: The id of the one row that it views, if it was chosen by id.
    key: int | None

    #: What errors call it.
    noun: ClassVar[str]

    def __new__(cls, state: TableState, like: Tensor | None = None, key: int | None = None) -> Any:
        """`like` has the layout of a view."""
        shape = (state.size, state.table.width)
        layout: Any = (shape,) if like is None else (like.shape, like.stride(), like.storage_offset())
        self = Tensor._make_wrapper_subclass(cls, *layout, dtype=state.dtype, device=state.device)  # type: ignore[misc]
        self.table_state, self.key = state, key
        return self

    @property
    def table(self) -> Table:
        return self.table_state.table

    @abstractmethod
    def _view(self, like: Tensor, key: int | None) -> Any: ...

    @abstractmethod
    def _stored_keys(self) -> Tensor:
        """The ids that have rows, in order."""

    def _has_other_ids(self) -> bool:
        """Whether any of those is not below the size."""
        keys = self._stored_keys()
        return bool(((keys < 0) | (keys >= self.table_state.size)).any())

    @abstractmethod
    def _read(self, keys: Tensor) -> Tensor:
        """In float32, on the host."""

    @abstractmethod
    def _write(self, keys: Tensor, rows: Tensor) -> None: ...

    @abstractmethod
    def _shortcut(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """The result of an operator on the whole matrix, if it needs no copy of it; or else None."""

    def _stored_rows(self) -> Tensor:
        return self._read(self._stored_keys()).to(self.device, self.dtype)

    def is_whole(self) -> bool:
        return (
            self.key is None
            and self.shape == (self.table_state.size, self.table.width)
            and self.is_contiguous()
        )

    def is_matrix(self) -> bool:
        return self.table_state.size > 0 and not self._has_other_ids()

    def refusal(self, action: object) -> InvalidArgumentError:
        size = self.table_state.size
        why = f"has ids outside 0 to {size - 1}" if size else "has no size"
        return InvalidArgumentError(
            f"{action} needs the {self.noun} of table {self.table.name!r} as a matrix, but the table "
            f"{why}. Give its layer a num_embeddings above all ids, look rows up by id, or {EXCLUDE_TABLES}"
        )

    def _copy(self, action: object) -> _Copy:
        width, start = self.table.width, int(self.storage_offset())
        if self.key is None and self.numel() >= self.table_state.size * width:
            if self.table_state.size * width * 4 > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
                raise OutOfMemoryError(
                    f"{action} needs all {self.table_state.size} rows of table {self.table.name!r} at once, "
                    f"which memory cannot hold; look rows up by id, or {EXCLUDE_TABLES}"
                )
            if not self.is_matrix():
                raise self.refusal(action)
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.stride(), strict=True))
        first, end = start // width, (start + reach) // width + 1
        keys = torch.arange(first, end if self.numel() else first, device="cpu") + (self.key or 0)
        rows = self._read(keys).to(self.device, self.dtype)
        return _Copy(keys, rows, rows.as_strided(self.shape, self.stride(), start - first * width))

    def _write_changes(self, keys: Tensor, before: Tensor, after: Tensor) -> None:
        changed = (before != after).any(1)
        self._write(keys[changed.cpu()], after[changed].detach().to("cpu", torch.float32))

    def dense(self) -> Tensor:
        return self._copy("reading it").view

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if name.startswith("_foreach_"):
                return _one_by_one(func, args, kwargs)
            if name == "_has_compatible_shallow_copy_type":  # So that `Module.to` assigns to `.data`.
                return True
            if name.strip("_") in _ON_ANY_ROWS and (name.endswith("__") or not name.endswith("_")):
                args = tuple(it._or_stored_rows(name) if isinstance(it, VirtualTensor) else it for it in args)
            return func(*args, **kwargs)

    def _or_stored_rows(self, function: str) -> Tensor:
        return self._stored_rows() if self.is_whole() and not self.is_matrix() else self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first, name = kwargs or {}, args[0], op.overloadpacket.__name__
        with torch._C.DisableTorchFunctionSubclass():
            if isinstance(first, VirtualTensor):
                if op.is_view and op is not aten.view.dtype:
                    return first._views(op, args[1:], kwargs)
                if name.startswith("new_") or name.endswith("_like"):
                    like = torch.empty((), dtype=first.dtype, device=first.device).expand(first.shape)
                    return op(like, *args[1:], **kwargs)
                if first.is_whole():
                    result = first._shortcut(op.overloadpacket, *args[1:], **kwargs)
                    if result is not None:
                        return result
            return _on_copies(op, args, kwargs)

    def _views(self, op: Any, args: Any, kwargs: Any) -> Any:
        is_alias = op in (aten.detach.default, aten.alias.default) or (
            op is aten.view.default and tuple(args[0]) == self.shape
        )
        if self.key is None and not self.table_state.size and not is_alias:
            raise self.refusal(op)
        base = torch.empty(max(self.table_state.size, 1) * self.table.width, device="meta")
        views = op(base.as_strided(self.shape, self.stride(), self.storage_offset()), *args, **kwargs)
        return tree_map_only(Tensor, lambda like: self._view(like, self.key), views)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.detach().assign(value)  # type: ignore[attr-defined]

    def is_alias_of(self, other: Tensor) -> bool:
        return (
            isinstance(other, VirtualTensor)
            and (other.table_state, other.noun) == (self.table_state, self.noun)
            and other.is_whole()
        )

    def assign(self, value: Tensor) -> None:
        if self.is_alias_of(value):
            return  # As after `tensor.data *= 2`.
        if not self.table_state.size:
            raise self.refusal("assigning to it")
        if value.shape != self.shape:
            raise InvalidArgumentError(
                f"the {self.noun} of table {self.table.name!r} have shape {tuple(self.shape)}, not "
                f"{tuple(value.shape)}; a table grows by itself, and layer.table.write(ids, rows) sets any "
                "rows"
            )
        self.copy_(value.detach())

    def numpy(self, *, force: bool = False) -> Any:
        """Read-only, since it is a copy: a change to it would not reach the table."""
        array = self.dense().requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return (
            self.numpy() if dtype is None and not copy else self.numpy().astype(dtype or self.numpy().dtype)
        )

    def tolist(self) -> Any:
        return self.dense().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dense().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.dense()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if self.is_whole():
            return f"<{self.noun} of table {self.table.name!r}, shape {tuple(self.shape)}>"
        return repr(self.dense())


def _on_copies(op: Any, args: Any, kwargs: Any) -> Any:
    matrices = {id(it): it for it in tree_leaves((args, kwargs)) if isinstance(it, VirtualTensor)}
    copies = {key: matrix._copy(op) for key, matrix in matrices.items()}
    given = {**dict(zip((it.name for it in op._schema.arguments), args, strict=False)), **kwargs}
    outputs = [given.get(it.name) for it in op._schema.arguments if it.alias_info and it.alias_info.is_write]
    if is_collective := op.namespace == "c10d":  # Their schemas do not say what they write.
        outputs = list(matrices.values())
    before = {
        id(it): copies[id(it)].rows.clone() for it in tree_leaves(outputs) if isinstance(it, VirtualTensor)
    }
    plain_args, plain_kwargs = tree_map_only(VirtualTensor, lambda it: copies[id(it)].view, (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    for work in tree_leaves(result) if is_collective else ():
        if isinstance(work, torch.ScriptObject):
            torch.distributed.Work.unbox(work).wait()
    for key, rows in before.items():
        matrices[key]._write_changes(copies[key].keys, rows, copies[key].rows)
    originals = {id(copies[key].view): matrices[key] for key in before}
    return tree_map(lambda it: originals.get(id(it), it), result)


def _one_by_one(func: Any, args: Any, kwargs: Any) -> Any:
    """Runs a `_foreach_` function on each matrix by itself, and on the other tensors together."""
    name = func.__name__.removeprefix("_foreach_")
    single = torch.linalg.vector_norm if name == "norm" else getattr(Tensor, name)

    def at(value: Any, places: int | list[int]) -> Any:
        if not isinstance(value, list | tuple):
            return value
        return value[places] if isinstance(places, int) else [value[place] for place in places]

    def run(function: Any, places: int | list[int], positional: Any, named: Any) -> Any:
        return function(
            *(at(it, places) for it in positional), **{key: at(named[key], places) for key in named}
        )

    # These take their factor by position only in lists.
    factor = {"value": args[3]} if name.startswith(("addcmul", "addcdiv")) and len(args) > 3 else {}
    lists = [it for it in args if isinstance(it, list | tuple)]
    ours = [
        place for place in range(len(lists[0])) if any(isinstance(it[place], VirtualTensor) for it in lists)
    ]
    others = sorted(set(range(len(lists[0]))) - set(ours))
    results = {place: run(single, place, args[: len(args) - len(factor)], kwargs | factor) for place in ours}
    if others:
        results.update(zip(others, run(func, others, args, kwargs) or (), strict=False))
    return args[0] if name.endswith("_") else tuple(results[place] for place in sorted(results))


def scalar(value: Any) -> float | None:
    """None unless it is a number, or a tensor that is one."""
    if not isinstance(value, Tensor):
        return float(value)
    if isinstance(value, VirtualTensor) or value.numel() != 1:
        return None
    return float(value.full_tensor() if hasattr(value, "full_tensor") else value)
