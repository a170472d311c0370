"""A table's entries in a state dict."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import recore

from .._callers import in_module, is_called_from
from .._tables.serialization import FIELDS, Saved
from .references import FIELD as REFERENCE

#: All that a table's entries may be called.
NAMES = (*FIELDS, REFERENCE, "weight")

_HARMLESS = ("detach_", "requires_grad_", "share_memory_")
_ALIASES = (Tensor.detach, Tensor.data.__get__)  # type: ignore[attr-defined]
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "pow", "mod", "and", "or", "xor")
_IN_PLACE = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}


class Entry(Tensor):
    """A dense parameter's entry is the parameter itself, but this is a copy, so it refuses changes."""

    #: The module that it is a copy from, unless it is only to be filled.
    module: Callable[[], Any] = staticmethod(lambda: None)

    @classmethod
    def of(cls, tensor: Tensor, module: Callable[[], Any]) -> Entry:
        entry = tensor.as_subclass(cls)
        entry.module = module
        return entry

    def plain(self) -> Tensor:
        return self.as_subclass(Tensor)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_in_place = name in _IN_PLACE or (
            name.endswith("_") and not name.endswith("__") and name not in _HARMLESS
        )
        if any(isinstance(it, Entry) for it in tree_leaves((args[:is_in_place], kwargs.get("out")))):
            raise recore.InvalidArgumentError(
                "a table's entries in a state dict are copies, so changing one in place would not reach the "
                "table. Change layer.weight instead, as AveragedModel does, or clone() the entry and call "
                "load_state_dict"
            )
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            return cls.of(result, args[0].module) if func in _ALIASES else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.plain().clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.plain())


def is_for_dcp_load() -> bool:
    """`torch.distributed.checkpoint.load` asks for a state dict, which must then cost and change nothing."""
    return is_called_from(in_module("torch.distributed.checkpoint.state_dict_loader", "load"))


def placeholders() -> Saved:
    dtypes = (torch.int64, torch.float32, torch.float32, torch.int64, torch.uint8)
    return {
        field: torch.empty(0, dtype=dtype, device="cpu") for field, dtype in zip(FIELDS, dtypes, strict=True)
    }


def source_of(field: str, saved_fields: Container[str]) -> str | None:
    """The saved entry to load into one of `FIELDS`, which may be a reference or a dense matrix.

    That loader fills tensors in place, and cannot add or remove any. So `_unpacked` goes by their contents.
    """
    if "rows" in saved_fields:
        return field
    source = {"settings": REFERENCE, "rows": "weight"}.get(field)
    return source if source in saved_fields else None


def to_load(saved: Saved, module: object) -> Saved:
    """Those of a module's entries that count: all `FIELDS`, a reference, or a dense `weight`.

    A script may have put some of a checkpoint's entries into the module's own state dict.
    """
    saved = _unpacked({field: saved[field] for field in NAMES if field in saved})
    own = {field for field, it in saved.items() if isinstance(it, Entry) and it.module() is module}
    if "rows" not in saved or "rows" in own:
        for field in (REFERENCE, "weight"):
            if field in saved:
                return {field: saved[field]}
    given = {field: saved[field] for field in FIELDS if field in saved}
    if 0 < len(given) < len(FIELDS) or ("rows" in own and "steps" not in own):
        raise recore.InvalidArgumentError(
            f"its entries {', '.join(FIELDS)} must all come from one state dict; do not filter them by shape"
        )
    return given


def _unpacked(saved: Saved) -> Saved:
    if saved.keys() != set(FIELDS) or saved["steps"].numel():
        return saved
    return {REFERENCE: saved["settings"]} if saved["settings"].numel() else {"weight": saved["rows"]}
