"""What recore's modules share: a table among a model's parameters, and a lookup as its forward pass."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

import recore
from recore import _arguments as arguments
from recore._adapters import is_copy, offer_size
from recore._call import Missing
from recore._patching import scoped

from .._autograd.lookups import Parts, Pool, Read, is_exporting
from .._parameter.weight import TableParameter, Weight
from .._state_dict import entries, references
from .._tables import serialization
from .._tables.table_state import TableState
from ..distributed._rank_group import run_once
from . import host_copies

#: What a `Prefetcher` leaves in a module, and no copy takes.
LOOKED_AHEAD = ("_prefetched", "_host_copies")


class _Anchor(torch.autograd.Function):
    """A plain tensor that autograd traces back to a table's parameter, which the compiler could not take."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor) -> Tensor:
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        return None


class TableModule(nn.Module):
    """Makes a table part of a model: of its parameters, its `state_dict` and its copies."""

    weight: TableParameter

    #: TorchRec's `load_state_dict` would otherwise throw this module's errors away.
    _FORCE_STATE_DICT_LOAD = True

    def __init__(self, state: TableState) -> None:
        nn.Module.__init__(self)
        offer_size(state.table, state.size)
        self._bind(TableParameter.of(state))

    def _bind(self, weight: TableParameter) -> None:
        self._table_state, self._parameters["weight"] = weight.table_state, weight
        requires_grad = weight.requires_grad
        with torch.inference_mode(False), torch.enable_grad():
            self._anchor = _Anchor.apply(weight.requires_grad_())
        weight.requires_grad_(requires_grad)

    @property
    def table(self) -> recore.Table:
        """The table, for use outside autograd."""
        return self._table_state.table

    def extra_repr(self) -> str:
        size = f"{self._table_state.size}, " if self._table_state.size else ""
        return f"{size}{self.table.width}, table={self.table.name!r}, optimizer={self.table.optimizer}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self.register_parameter(name, value)
        else:
            super().__setattr__(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name != "weight":
            super().register_parameter(name, param)
        elif isinstance(param, TableParameter) and param.table.width == self.table.width:
            self._bind(param)
        else:
            raise self._replaced()

    def __delattr__(self, name: str) -> None:
        if name == "weight":
            raise self._replaced()
        super().__delattr__(name)

    def _replaced(self) -> recore.InvalidArgumentError:
        return recore.InvalidArgumentError(
            f"the weight of this layer is table {self.table.name!r}, which only another table of its width "
            "can replace. To set its rows, use from_pretrained or layer.weight.data.copy_(rows); to tie it, "
            "write other.weight = layer.weight; and to transform it, transform the layer's output"
        )

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name not in ("_anchor", *LOOKED_AHEAD)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_link" in state:  # As earlier releases named it.
            state["_table_state"] = state.pop("_link")
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if (old := self._parameters.pop("table_parameter", None)) is not None:  # As format 1 saved it.
            if not isinstance(old, TableParameter):
                self._table_state.requires_grad = old.requires_grad
                torch.utils.swap_tensors(old, TableParameter(self._table_state))
            self._parameters["weight"] = old.register()  # type: ignore[attr-defined]
        offer_size(self.table, self._table_state.size)
        self._bind(self.weight)

    def _apply(self, fn: Any, recurse: bool = True) -> TableModule:
        """The rows stay as they are, in host memory. Only the dtype of lookups follows."""
        probe = fn(torch.empty(0, dtype=self._table_state.dtype, device=self._table_state.device))
        self._table_state.shares_memory |= not probe.is_cuda and probe.is_shared()
        if (
            self._table_state.cache is not None
            and self._table_state.device.type == "cuda" != probe.device.type
        ):
            self._table_state.cache.close()
        self.weight.move(probe.device, probe.dtype)
        self._bind(self.weight)
        with self._without_weight():
            return super()._apply(fn, recurse)  # type: ignore[no-any-return, no-untyped-call]

    @contextmanager
    def _without_weight(self) -> Iterator[None]:
        """Lets PyTorch handle whatever else a subclass holds."""
        parameters = self._parameters
        vars(self)["_parameters"] = others = {name: it for name, it in parameters.items() if name != "weight"}
        try:
            yield
        finally:
            vars(self)["_parameters"] = parameters | others

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        module: Any = weakref.ref(self)
        if self._table_state.cache is not None:  # A step that was refused late must not go unheard.
            self.table.store.flush()
        if entries.is_for_dcp_load():
            saved, module = entries.placeholders(), entries.Entry.module
        elif reference := (references.being_saved.get() or {}).get((self.table.store.name, self.table.name)):
            saved = {references.FIELD: reference.to_tensor()}
        else:
            saved = serialization.export(self.table)
        destination.update({prefix + field: entries.Entry.of(it, module) for field, it in saved.items()})
        with self._without_weight():
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        others: list[str] = []
        with self._without_weight():
            super()._load_from_state_dict(
                state_dict, prefix, local_metadata, strict, missing_keys, others, error_msgs
            )
        saved = {key.removeprefix(prefix): it for key, it in state_dict.items() if key.startswith(prefix)}
        unexpected_keys.extend(key for key in others if key.removeprefix(prefix) not in entries.NAMES)
        if not self._load_entries(saved, prefix, error_msgs):
            missing_keys.extend(prefix + field for field in serialization.FIELDS)

    def _load_entries(self, saved: serialization.Saved, prefix: str, errors: list[str]) -> bool:
        """Says whether there were any. The list of errors also identifies the `load_state_dict` call."""
        if is_copy(self.table.store):
            return True
        try:
            if not (saved := entries.to_load(saved, self)):
                return False
            if references.FIELD in saved:
                references.restore(self.table, saved[references.FIELD], load=errors)
            else:
                self._copy_in(saved, load=errors)
        except (recore.InvalidArgumentError, recore.NotFoundError, recore.ReadOnlyError) as cause:
            errors.append(f"cannot load {prefix}* into table {self.table.name!r}: {cause}")
        return True

    def _copy_in(self, saved: serialization.Saved, load: object) -> None:
        if type(saved.get("weight")) is Weight:  # It may be a view of this very table.
            saved = {"weight": saved["weight"].detach().clone()}

        def restore() -> None:
            if "weight" in saved:
                serialization.restore_dense(self.table, saved["weight"])
            else:
                serialization.restore(self.table, saved)

        run_once(self.table.store, f"load_state_dict() into table {self.table.name!r}", restore)
        self._table_state.after_load()
        store_ref = serialization.StoreRef.of(self.table.store)
        if store_ref.load is not load:
            store_ref.load, store_ref.loaded_uid = load, None


class LookupModule(nn.Module, ABC):
    """A module whose forward pass is one lookup, which a `Prefetcher` can make early."""

    padding_idx: int | None
    #: What ids without a row read as, in lookups that do not train them.
    missing: Missing = "initial"
    #: Whether `torch.export` takes its rows. If not, the program finds the tables by name when it runs.
    carry_rows = True

    #: A lookup that a `Prefetcher` made, with its rows.
    _prefetched: tuple[Read | Pool, list[Tensor]] | None = None
    #: Those that a `Prefetcher` made for this batch.
    _host_copies: host_copies.HostCopies | None = None

    def cache_stats(self) -> dict[str, Any] | None:
        """The counters of its `cache`, or None until that is on a GPU. It waits for nothing."""
        cache = self._first_state().cache
        return None if cache is None else cache.stats()

    def _cache_gpu(self, ids: Tensor) -> int:
        """That of the ids, or else that of the module. It is -1 if there is none, or no cache."""
        state = self._first_state()
        if state.cache is None:
            return -1
        device = ids.device if isinstance(ids, Tensor) and ids.is_cuda else state.device
        return device.index if device.type == "cuda" else -1

    def _for_cache(self, tensor: Tensor, gpu: int) -> Tensor:
        """A cache plans on the host."""
        if gpu < 0 or not (isinstance(tensor, Tensor) and tensor.is_cuda):
            return tensor
        if torch.compiler.is_compiling() and not self._host_copies:
            return tensor.cpu()
        return host_copies.on_host(tensor, self._host_copies)  # type: ignore[no-any-return]

    def __prepare_scriptable__(self) -> None:
        raise recore.InvalidArgumentError("TorchScript cannot compile a table's layer; use torch.compile")

    @abstractmethod
    def _lookup(self, *inputs: Any, **named: Any) -> Read | Pool:
        """The lookup that `forward` makes for these inputs."""

    @abstractmethod
    def _part_modules(self) -> Sequence[TableModule]:
        """The table of each of the lookup's parts."""

    def _part_states(self) -> list[TableState]:
        return [module._table_state for module in self._part_modules()]

    def _first_state(self) -> TableState:
        return self._part_states()[0]

    def _parts(self, reads_padding: bool = False) -> Parts:
        states = self._part_states()
        return Parts.of(states, self.padding_idx, reads_padding, self._reads_zeros(states))

    def _reads_zeros(self, states: Sequence[TableState]) -> bool:
        return self.missing == "zeros" and not (self.training and _may_train(states))

    def _run(self, lookup: Read | Pool) -> list[Tensor]:
        modules = self._part_modules()
        prefetched = None if self._prefetched is None else self._take_prefetched(lookup)
        rows = lookup.attach(prefetched, _inputs(modules))
        dtype = modules[0]._table_state.compute_dtype or modules[0]._table_state.dtype
        return rows if dtype is torch.float32 else [part.to(dtype) for part in rows]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _take_prefetched(self, lookup: Read | Pool) -> list[Tensor] | None:
        # Compiled code has other stand-ins for the same tables.
        if self._prefetched is None or not _equal(
            (lookup.parts[1:], *lookup[1:]), (self._prefetched[0].parts[1:], *self._prefetched[0][1:])
        ):
            return None
        rows, self._prefetched = self._prefetched[1], None
        for part in rows:
            if part.is_cuda:  # Another thread's stream allocated it.
                part.record_stream(torch.cuda.current_stream(part.device))
        return rows

    def _as_leaf(self, *inputs: Any) -> Any:
        """`torch.fx` must not trace into a lookup."""
        tracer = next(it for it in inputs if isinstance(it, torch.fx.Proxy)).tracer
        return tracer.create_proxy("call_module", tracer.path_of_module(self), inputs, {})  # type: ignore[attr-defined]


def _may_train(states: Sequence[TableState]) -> bool:
    """Activation checkpointing first runs a forward pass without gradients, inside an autograd function."""
    is_recomputed = not (
        torch.compiler.is_compiling() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )
    return (torch.is_grad_enabled() or is_recomputed) and any(state.requires_grad for state in states)


def _inputs(modules: Sequence[TableModule]) -> list[Tensor]:
    """What autograd takes for the tables. There are none if no table gets a gradient."""
    if torch.compiler.is_compiling():
        trains = torch.is_grad_enabled() and not is_exporting()
        return [module._anchor for module in modules if trains and module._table_state.requires_grad]
    weights: list[Tensor] = []
    for module in modules:
        weight, state = module._parameters.get("weight"), module._table_state
        if weight is None or weight is not state.parameter():
            raise module._replaced()
        if state.requires_grad:
            weights.append(weight)
    return weights if weights and torch.is_grad_enabled() else []


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.device == other.device and torch.equal(one, other)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_equal, one, other))
    return type(one) is type(other) and bool(one == other)


def padding_key(padding_idx: int | None) -> int | None:
    return None if padding_idx is None else arguments.signed_key(padding_idx, "padding_idx")


def table_states(model: nn.Module) -> dict[str, TableState]:
    """The model's tables, under each name that their parameters have."""
    # TorchRec's modules override `named_parameters`, and not all of them take `remove_duplicate`.
    return {
        f"{prefix}.{name}".removeprefix("."): it.table_state
        for prefix, module in nn.Module.named_modules(model, remove_duplicate=False)
        for name, it in module._parameters.items()
        if isinstance(it, TableParameter)
    }


def dense_parameters(model: nn.Module) -> Iterator[nn.Parameter]:
    """The model's parameters, without those that stand for recore's tables."""
    return (parameter for parameter in model.parameters() if not isinstance(parameter, TableParameter))


def state_dict(model: nn.Module, name: str, metadata: Any = None) -> dict[str, Any]:
    """`model.state_dict()`, with references to checkpoints in place of the rows of stores that have a path.

    It takes one checkpoint of each such store. `load_state_dict` rolls the whole store back to it.
    With a store from `recore.torch.distributed`, every rank must make both calls.

    Args:
        name: Keeps the checkpoints until they are dropped, or later ones take the name.
        metadata: As in `Store.checkpoint`.
    """
    if not isinstance(name, str):
        raise recore.InvalidArgumentError(f"the checkpoints need a name, which keeps them; got {name!r}")
    if entries.is_for_dcp_load():
        return model.state_dict()
    tables = [module.table for module in model.modules() if isinstance(module, TableModule)]
    stores = {table.store.name: table.store for table in tables if table.store.path is not None}
    for store in stores.values():
        if store.stats()["read_only"]:
            raise recore.ReadOnlyError(
                f"the store at {store.path} is read-only, so it cannot take a checkpoint; "
                "model.state_dict() copies the rows"
            )
    by_table = {}
    for store in stores.values():
        by_table.update(references.take(store, name, metadata))
    with scoped(references.being_saved, by_table):
        return model.state_dict()
