"""recore's modules, detached from their tables. Each keeps its class's handling of its inputs, and gets
its rows from a module that holds them as tensors."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import recore

from .._autograd.lookups import Parts, Pool, Read
from .._nn.base import LOOKED_AHEAD, LookupModule, TableModule
from .._parameter.weight import TableParameter
from .._tables.table_state import TableState
from .pooling import bags_of_feature, pool_rows


@dataclass
class TableInfo:
    """What a lookup needs of a `TableState`."""

    name: str
    width: int
    size: int
    padding: int | None
    has_padding_row: bool


class Rows(nn.Module):
    """Some tables of one store. A subclass holds them."""

    def fetch(self, lookup: Read | Pool) -> list[Tensor]:
        raise NotImplementedError


class Detached(nn.Module):
    """It comes first among a class's bases, and replaces all that would use a table."""

    _base: type[nn.Module]
    #: Only one of the modules that share it has it as a child, so that its tensors have one name.
    _rows_of: list[Rows]

    _apply, extra_repr = nn.Module._apply, nn.Module.extra_repr
    _save_to_state_dict, _load_from_state_dict = (
        nn.Module._save_to_state_dict,
        nn.Module._load_from_state_dict,
    )
    __setstate__ = nn.Module.__setstate__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return new_detached, (self._base,), nn.Module.__getstate__(self)

    def __prepare_scriptable__(self) -> None:
        raise recore.InvalidArgumentError("TorchScript cannot compile a table's layer; use torch.export")

    def _infos(self) -> list[TableInfo]:
        return self._part_states()  # type: ignore[operator, no-any-return]

    def _cache_gpu(self, ids: Tensor) -> int:
        return -1

    def _parts(self, reads_padding: bool = False) -> Parts:
        infos, padding = self._infos(), self.padding_idx
        return Parts(infos, [it.width for it in infos], padding, reads_padding, self.missing == "zeros")  # type: ignore[arg-type]

    def _run(self, lookup: Read | Pool) -> list[Tensor]:
        return self._rows_of[0].fetch(lookup)

    @property
    def weight(self) -> Tensor:
        (info,) = self._infos()
        if not info.size:
            raise recore.InvalidArgumentError(
                f"the model uses the weight of table {info.name!r}, which has no size; call its layer instead"
            )
        parts = Parts([info], [info.width], info.padding, info.has_padding_row, False)
        return self._run(Read(parts, [torch.arange(info.size)]))[0]

    def _offsets(self, features: Any) -> Any:
        """TorchRec's would come from an operator of FBGEMM's."""
        offsets = features.offsets_or_none()
        return nn.functional.pad(features.lengths().cumsum(0), (1, 0)) if offsets is None else offsets

    def _by_feature(self, features: Any) -> dict[str, tuple[Tensor, Tensor]]:
        if features.variable_stride_per_key():
            return super()._by_feature(features)  # type: ignore[misc, no-any-return]
        names, offsets, found = features.keys(), self._offsets(features), {}
        for name in self._features:  # type: ignore[union-attr]
            own, places = bags_of_feature(offsets, names.index(name), len(names))
            found[name] = (
                features.values().index_select(0, places),
                (own[1:] - own[:-1]).to(features.lengths().dtype),
            )
        return found

    def _renormed(self, rows: Tensor, keys: Tensor) -> Tensor:
        most: Any = self.max_norm
        norms = torch.linalg.vector_norm(rows, self.norm_type, dim=1, keepdim=True)
        return rows * torch.where(norms > most, most / (norms + 1e-7), 1.0)

    def _pool_rows(self, rows: Tensor, keys: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        padding: Any = self.padding_idx
        is_real = None if padding is None else keys.ne(padding).to(rows.device)
        weights = None if weights is None else weights.to(rows)
        return pool_rows(rows, is_real, offsets.to(rows.device), weights, str(self.mode))


@functools.cache
def detached_class(base: type[nn.Module]) -> type[Detached]:
    return type(base.__name__, (Detached, base), {"_base": base})


def new_detached(base: type) -> Detached:
    """Pickles name this function."""
    return object.__new__(detached_class(base))


def detach(
    model: nn.Module, hold: Callable[[list[TableState]], Rows], keeps: Callable[[LookupModule], bool]
) -> Iterator[tuple[nn.Module, type[nn.Module], dict[str, Any]]]:
    """Gives each module that must change, with its new class and attributes, and changes none.

    `hold` makes the rows of some tables. A module that it `keeps` stays on its tables, with its children.
    """
    held: dict[frozenset[TableState], Rows] = {}
    matrices: dict[int, nn.Parameter] = {}
    kept: set[nn.Module] = set()
    # A collection comes before its layers, so they share its rows.
    for module in nn.Module.modules(model):
        if module in kept or isinstance(module, Detached):
            continue
        if isinstance(module, LookupModule) and keeps(module):
            kept.update(nn.Module.modules(module))
        elif isinstance(module, LookupModule):
            yield module, detached_class(type(module)), _attributes(module, held, hold)
        elif tied := {name: it for name, it in module._parameters.items() if isinstance(it, TableParameter)}:
            for name, weight in tied.items():
                if id(weight) not in matrices:
                    matrices[id(weight)] = nn.Parameter(weight.dense().detach(), requires_grad=False)
                tied[name] = matrices[id(weight)]  # type: ignore[assignment]
            yield module, type(module), vars(module) | {"_parameters": module._parameters | tied}


def _attributes(
    module: LookupModule, held: dict[frozenset[TableState], Rows], hold: Callable[[list[TableState]], Rows]
) -> dict[str, Any]:
    attributes = {
        name: it for name, it in vars(module).items() if name not in ("_anchor", "_prepared", *LOOKED_AHEAD)
    }
    states = list(dict.fromkeys(module._part_states()))
    rows = next((rows for has, rows in held.items() if has.issuperset(states)), None)
    if rows is None:
        if len({state.table.store.name for state in states}) > 1:
            raise recore.InvalidArgumentError("a collection's tables must be in one store")
        rows = held[frozenset(states)] = hold(states)
        attributes["_modules"] = module._modules | {"recore": rows}
    attributes["_rows_of"] = [rows]
    if isinstance(module, TableModule):
        (state,) = states
        table = state.table
        attributes["_table_state"] = TableInfo(
            table.name, table.width, state.size, state.padding, state.has_padding_row
        )
        attributes["_parameters"] = {name: it for name, it in module._parameters.items() if name != "weight"}
    return attributes
