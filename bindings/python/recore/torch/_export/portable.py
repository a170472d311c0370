"""A copy of a model whose tables are sorted keys and a matrix, read with stock operators."""

import copy
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

import recore
from recore._adapters import has_random_init, sorted_rows
from recore._call import POOLINGS

from .._autograd.lookups import Pool, Read
from .._nn.base import LookupModule
from .._nn.embedding import check_offsets
from .._tables.table_state import TableState
from .detached import Rows, detach
from .pooling import bags_of_feature, pool_rows

Model = TypeVar("Model", bound=nn.Module)


def _unseen(table: str, remedy: str) -> recore.InvalidArgumentError:
    return recore.InvalidArgumentError(
        f"ids that table {table!r} has not seen read as random rows, which stock operators cannot make; "
        + remedy
    )


class SortedTable(nn.Module):
    keys: Tensor
    rows: Tensor

    def __init__(self, state: TableState) -> None:
        super().__init__()
        keys, rows = sorted_rows(state.table)
        self.name, self.count = state.table.name, len(keys)
        self.is_dense = np.array_equal(keys, np.arange(len(keys)))
        # Only the layer's `weight` reads initial rows where `missing` is "zeros".
        self.lacks_initial_rows = has_random_init(state.table) and not (
            self.is_dense and self.count >= state.size
        )
        self.register_buffer("keys", torch.from_numpy(keys[: 0 if self.is_dense else None].copy()))
        self.register_buffer("rows", torch.from_numpy(rows))

    def read(self, ids: Tensor, padding: int | None, missing_zeros: bool) -> Tensor:
        if self.lacks_initial_rows and not missing_zeros:
            raise _unseen(
                self.name, "the model uses its weight, so call table.configure(init=recore.Zeros())"
            )
        ids, zeros = ids.to(self.rows.device), self.count + 1
        if self.is_dense:
            places, is_found = ids, (ids >= 0) & (ids < self.count)
        else:
            places = self._search(ids)
            is_found = self.keys.index_select(0, places) == ids
        places = torch.where(is_found, places, zeros if missing_zeros else self.count)
        return self.rows.index_select(
            0, places if padding is None else torch.where(ids == padding, zeros, places)
        )

    def _search(self, ids: Tensor) -> Tensor:
        """The place of the last key that is not greater, or else 0. ONNX has no `searchsorted`."""
        places, left = torch.zeros_like(ids), self.count
        while left > 1:
            middle = places + left // 2
            places, left = (
                torch.where(self.keys.index_select(0, middle) <= ids, middle, places),
                left - left // 2,
            )
        return places


class SortedRows(Rows):
    #: It is empty, and has the dtype of the results.
    like: Tensor

    def __init__(self, states: list[TableState]) -> None:
        super().__init__()
        self.places = {state.table.name: at for at, state in enumerate(states)}
        self.tables = nn.ModuleList(map(SortedTable, states))
        self.register_buffer("like", torch.empty(0, dtype=states[0].dtype), persistent=False)
        self.to(states[0].device)

    def fetch(self, lookup: Read | Pool) -> list[Tensor]:
        infos, _, padding, reads_padding, zeros = lookup.parts
        tables: list[SortedTable] = [self.tables[self.places[it.name]] for it in infos]  # type: ignore[misc]
        if isinstance(lookup, Read):
            each = zip(tables, lookup.keys, strict=True)
            rows = [table.read(ids, None if reads_padding else padding, zeros) for table, ids in each]
        else:
            if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):  # type: ignore[attr-defined, no-untyped-call]
                check_offsets(lookup.offsets, len(lookup.keys))
            rows = [torch.cat([_pool(table, lookup, part) for part, table in enumerate(tables)], dim=1)]
        return [part.to(self.like.dtype) for part in rows]


def _pool(table: SortedTable, lookup: Pool, part: int) -> Tensor:
    device, padding = table.rows.device, lookup.parts.padding
    ids, offsets = lookup.keys.to(device), lookup.offsets.to(device, torch.int64)
    weights = None if lookup.weights is None else lookup.weights.to(table.rows)
    if lookup.feature_count > 1:
        offsets, own = bags_of_feature(offsets, lookup.features[part], lookup.feature_count)
        ids = ids.index_select(0, own)
        weights = None if weights is None else weights.index_select(0, own)
    rows = table.read(ids, padding, lookup.parts.missing_zeros)
    mode = "mean" if lookup.poolings[part] == POOLINGS["mean"] else "sum"
    return pool_rows(rows, None if padding is None else ids != padding, offsets, weights, mode)


def portable(model: Model) -> Model:
    """A copy for inference that needs none of recore's operators, so that any runtime can take its export.

    Each table becomes its sorted keys and a float32 matrix. Ids that a table has not seen must read as a
    constant: give its layer `missing="zeros"`, unless its initializer is one.
    """
    layers = {
        child
        for it in nn.Module.modules(model)
        if isinstance(it, LookupModule)
        for child in nn.Module.modules(it)
        if child is not it
    }
    for module in nn.Module.modules(model):
        if isinstance(module, LookupModule) and module.missing != "zeros" and module not in layers:
            for state in module._part_states():
                if isinstance(state, TableState) and has_random_init(state.table):
                    raise _unseen(
                        state.table.name, 'give its layer missing="zeros", or set layer.missing to that'
                    )

    changes = list(detach(model, SortedRows, keeps=lambda _: False))
    copies: dict[int, object] = {id(module): object.__new__(kind) for module, kind, _ in changes}
    copies |= {id(rows): rows for _, _, attributes in changes for rows in attributes.get("_rows_of", ())}
    for module, _, attributes in changes:
        vars(copies[id(module)]).update(copy.deepcopy(attributes, copies))
    return copy.deepcopy(model, copies).eval()
