"""Makes `torch.export` carry a model's tables, as frozen files in its buffers."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.export._trace
from torch import Tensor, nn

import recore
from recore._adapters import check_memory_for
from recore._patching import Function, around

from .._autograd.lookups import Pool, Read
from .._autograd.operators import ops
from .._tables.table_state import TableState
from .detached import Rows, detach

_VALUE_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "int8": 1}


class FrozenRows(Rows):
    file: Tensor

    def __init__(self, states: list[TableState]) -> None:
        super().__init__()
        first, tables = states[0], [state.table for state in states]
        for table in tables:
            check_memory_for("an exported program", table, 14 + _VALUE_BYTES[table.dtype] * table.width)
        with tempfile.TemporaryDirectory(prefix="recore-") as scratch:
            recore.freeze(first.table.store, path := Path(scratch, "rows"), tables=[it.name for it in tables])
            # PyTorch's own memory starts on a cache line, as the rows then do.
            file = torch.empty(path.stat().st_size, dtype=torch.uint8, device="cpu")
            file.numpy()[:] = np.memmap(path, mode="r")
        self.register_buffer("file", file)
        self.dtype = first.compute_dtype or first.dtype
        #: A layer with a cache gives its results there, wherever its ids are.
        self.device = first.device if first.cache is not None and first.device.type == "cuda" else None

    def fetch(self, lookup: Read | Pool) -> list[Tensor]:
        infos, widths, padding, reads_padding, zeros = lookup.parts
        names = [it.name for it in infos]
        if isinstance(lookup, Read):
            rows = ops.read_frozen(
                self.file, names, widths, None if reads_padding else padding, lookup.keys, zeros
            )
        else:
            bags = (lookup.keys, lookup.offsets, None if lookup.weights is None else lookup.weights.detach())
            rows = [ops.pool_frozen(self.file, names, *lookup.layout()[1:], *bags, zeros)]
        if self.device is None and self.dtype is torch.float32:
            return list(rows)
        return [part.to(self.device or part.device, self.dtype) for part in rows]


def _become(module: nn.Module, kind: type[nn.Module], attributes: dict[str, Any]) -> None:
    object.__setattr__(module, "__class__", kind)
    object.__setattr__(module, "__dict__", attributes)


@around(torch.export._trace, "_export")
def _carry_rows(export: Function, mod: nn.Module, *args: Any, **named: Any) -> Any:
    """The model itself is changed meanwhile, and not a copy, since its code may hold its own modules."""
    with ExitStack() as undo:
        for module, kind, attributes in list(detach(mod, FrozenRows, keeps=lambda it: not it.carry_rows)):
            undo.callback(_become, module, type(module), vars(module))
            _become(module, kind, attributes)
        return export(mod, *args, **named)
