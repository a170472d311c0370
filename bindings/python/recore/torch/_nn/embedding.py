"""`torch.nn`'s two layers, on a table."""

import inspect
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

import recore
from recore import _arguments as arguments
from recore._adapters import is_read_only
from recore._call import POOLINGS, Missing

from .._autograd.lookups import Pool, Read, as_keys, as_weights
from .._tables import editing
from .._tables.cache import CacheOption, DeviceCache
from .._tables.factory import give_initializer, given_settings, open_table, unused_name
from .._tables.table_state import TableState
from .base import LookupModule, TableModule, padding_key


class _Layer(TableModule, LookupModule):
    # Models of format 1 were saved without these.
    num_embeddings: Any = None
    max_norm: float | None = None
    norm_type, scale_grad_by_freq, sparse = 2.0, False, False
    _init: recore.Init = recore.Normal()

    def __init__(
        self,
        first: recore.Table | int | None,
        embedding_dim: int | None,
        padding_idx: int | None,
        weight: Tensor | None,
        device: Any,
        dtype: torch.dtype | None,
        *,
        num_embeddings: int | None = None,
        table: recore.Table | int | None = None,
        store: recore.Store | None = None,
        name: str | None = None,
        missing: Missing = "initial",
        cache: CacheOption | None = None,
        **settings: Any,
    ) -> None:
        if isinstance(first, recore.Table) or embedding_dim is None:
            table = table if first is None else first
        elif first is not None:
            num_embeddings = first
        if not isinstance(table, recore.Table | None):
            table, embedding_dim = None, table
        size = (
            0 if num_embeddings is None else arguments.integer("num_embeddings", num_embeddings, 0, 2**63 - 1)
        )
        padding = padding_key(padding_idx)
        if padding is not None and -size <= padding < 0:
            padding += size
        if not isinstance(dtype, torch.dtype | None):
            raise TypeError(f"dtype is that of the results; for that of the rows, write row_dtype={dtype!r}")
        arguments.choice("missing", missing, "initial", "zeros")

        given, own_cache = given_settings(settings), None if cache is None else DeviceCache(cache)
        state = _state_for(table, embedding_dim, store, name, given)
        if own_cache is not None:
            state.set_cache(own_cache)
        if state.parameter() is None:
            # No tensor has more elements than this, and the size is only a hint.
            state.size = min(size, 2**60 // state.table.width)
            state.padding = padding if size else None
        # A second layer on a table that has only been initialized is of the same model.
        state.is_touched &= state.parameter() is not None and state.last_optimizer is None and not state.steps
        state.has_padding_row = state.padding is not None and state.padding in state.table
        TableModule.__init__(self, state)
        self.num_embeddings, self.embedding_dim = num_embeddings, state.table.width
        self.padding_idx, self.missing = padding, missing
        self._init = given.get("init") or (state.table.init if table else recore.Normal())

        like = torch.empty(0, device=device, dtype=dtype) if weight is None else weight
        if table is None or device is not None or dtype is not None:
            self.to(like.device, like.dtype)
        if weight is not None:
            self.weight.data = weight
        elif type(self).reset_parameters is not _Layer.reset_parameters:
            self.reset_parameters()

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, *args: Any, **named: Any) -> Any:
        """As `torch.nn`'s, and it also takes this layer's further arguments. The rows are copied."""
        if embeddings.dim() != 2:
            raise recore.InvalidArgumentError(
                f"embeddings must be a matrix; got shape {tuple(embeddings.shape)}"
            )
        stock = nn.EmbeddingBag if issubclass(cls, nn.EmbeddingBag) else nn.Embedding
        names = list(inspect.signature(stock.from_pretrained).parameters)[2:]
        named |= dict(zip(names, args, strict=False), _weight=embeddings)
        layer = cls(embeddings.shape[0], embeddings.shape[1], **named)
        return layer.requires_grad_(not freeze)

    def reset_parameters(self) -> None:
        editing.initialize(self._table_state, editing.seeded(self._init))
        self._fill_padding_idx_with_zero()

    def _fill_padding_idx_with_zero(self) -> None:
        if self._table_state.has_padding_row and self._table_state.is_touched:
            self.weight.data[self._table_state.padding] = 0

    def _part_modules(self) -> Sequence[TableModule]:
        return [self]

    def _part_states(self) -> list[TableState]:
        return [self._table_state]

    def _rows(self, read: Read) -> Tensor:
        """One for each id, with `max_norm` and `scale_grad_by_freq` applied."""
        rows, keys = self._run(read)[0], read.keys[0]
        if self.max_norm is not None:
            rows = self._renormed(rows, keys)
        if self.scale_grad_by_freq and rows.requires_grad:
            rows = self._scaled_by_frequency(rows, keys)
        return rows

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _scaled_by_frequency(self, rows: Tensor, keys: Tensor) -> Tensor:
        _, places, counts = keys.to(rows.device).unique(return_inverse=True, return_counts=True)
        rows = rows.clone()
        rows.register_hook(lambda grad: grad / counts[places, None])
        return rows

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _renormed(self, rows: Tensor, keys: Tensor) -> Tensor:
        """The table gets them too, but a lookup that trains nothing adds no row to it."""
        renormed = rows.clone()
        every_row = torch.arange(len(keys), device=rows.device)
        torch.embedding_renorm_(renormed.detach(), every_row, self.max_norm or 0.0, self.norm_type)
        changed = (renormed != rows).any(1).cpu()
        if not rows.requires_grad:
            changed &= torch.from_numpy(self.table.contains(keys.cpu().numpy()))
        if changed.any() and not is_read_only(self.table.store):
            editing.set_rows(self.table, keys.cpu()[changed], renormed.detach().cpu()[changed])
        return renormed


def _state_for(
    table: recore.Table | None,
    width: int | None,
    store: recore.Store | None,
    name: str | None,
    given: dict[str, Any],
) -> TableState:
    if table is not None:
        own = [*given, *(what for what, it in (("store", store), ("name", name)) if it is not None)]
        if own or width not in (None, table.width):
            raise recore.InvalidArgumentError(
                f"a table that exists has its own {' and '.join(own) or 'width'}"
            )
        give_initializer(table, recore.Normal)
        return TableState.of(table)
    if width is None:
        raise TypeError("a layer needs its embedding_dim, or a table")
    if store is not None:
        return TableState.of(open_table(store, name or unused_name(store), width, given, recore.Normal))
    init = editing.seeded(given.get("init") or recore.Normal())
    table = recore.open().create_table(name or "embedding", width, **{**given, "init": init})
    return TableState(table, is_private=True)


class Embedding(_Layer, nn.Embedding):  # type: ignore[misc]
    """As `nn.Embedding`, for any 64-bit ids: `Embedding(1000, 16)`, `Embedding(16)` or `Embedding(table)`.

    `num_embeddings` is never a limit. It only makes `weight` a matrix, whose row `i` is that of id `i`.

    Args:
        padding_idx: An id that is never trained. A negative one counts from `num_embeddings`, if given.
        sparse: Changes nothing: a step always moves only the rows that it names.
        device, dtype: Results are of this dtype, on the device of the ids. Rows stay in host memory.
        store, name: Where the table is made, or found; in a store of its own unless given.
        missing: With "zeros", ids that have no row read as zeros, except in lookups that train them.
        cache: How much of a GPU's memory holds the hottest rows, such as "4GiB", or a dict of that `size` and
            `exclusive`. The ids of a layer that is on a GPU may then stay on the CPU.
        optimizer, init, settings: As in `Store.create_table`, whose `dtype` is called `row_dtype`. `init` is
            `Normal()` unless given, and a seed that is left out is drawn from PyTorch's generator.
    """

    def __init__(
        self,
        first: recore.Table | int | None = None,
        /,
        embedding_dim: int | None = None,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **settings: Any,
    ) -> None:
        _Layer.__init__(self, first, embedding_dim, padding_idx, _weight, device, dtype, **settings)
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        if _freeze:
            self.requires_grad_(False)

    def _lookup(self, input: Tensor) -> Read:
        state, gpu = self._table_state, self._cache_gpu(input)
        keys = as_keys(self._for_cache(input.values() if getattr(input, "is_nested", False) else input, gpu))
        return Read(self._parts(state.has_padding_row and self.padding_idx == state.padding), [keys], gpu)

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, torch.fx.Proxy):
            return self._as_leaf(input)
        rows = self._rows(self._lookup(input))
        if not input.is_nested:
            return rows.view(*input.shape, self.embedding_dim)
        _check_jagged(input)
        rows = rows.view(*input.values().shape, self.embedding_dim)
        ids: Any = input if input.device == rows.device else input.to(rows.device)
        return torch.nested.nested_tensor_from_jagged(rows, ids.offsets(), ids.lengths())


def _check_jagged(input: Tensor) -> None:
    if input.layout is not torch.jagged:
        raise recore.InvalidArgumentError("nested ids must have layout=torch.jagged")


class EmbeddingBag(_Layer, nn.EmbeddingBag):  # type: ignore[misc]
    """As `nn.EmbeddingBag`, with `Embedding`'s further arguments. Weights work with `mode="mean"` too."""

    def __init__(
        self,
        first: recore.Table | int | None = None,
        /,
        embedding_dim: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: Literal["sum", "mean", "max"] = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **settings: Any,
    ) -> None:
        arguments.choice("mode", mode, "sum", "mean", "max")
        _Layer.__init__(self, first, embedding_dim, padding_idx, _weight, device, dtype, **settings)
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self.mode, self.include_last_offset = mode, include_last_offset

    def _bags(self, input: Tensor, offsets: Tensor | None, weights: Tensor | None) -> tuple[Any, ...]:
        """Flat ids, offsets with the last one, flat weights, and the cache's GPU."""
        gpu = self._cache_gpu(input)
        if getattr(input, "is_nested", False):
            _check_jagged(input)
            input, weights = input.contiguous(), None if weights is None else weights.contiguous().values()
            keys = as_keys(self._for_cache(input.values(), gpu))
            offsets = as_keys(self._for_cache(input.offsets(), gpu), "offsets")  # type: ignore[attr-defined]
            return keys, offsets, None if weights is None else _flat(weights, input.values()), gpu
        keys, dimensions = as_keys(self._for_cache(input, gpu)), input.dim()
        if dimensions == 2 and offsets is None:
            offsets = torch.arange(input.shape[0] + 1, device="cpu") * input.shape[1]
        elif dimensions != 1 or offsets is None or getattr(offsets, "ndim", 1) != 1:
            raise recore.InvalidArgumentError(
                "give a matrix with a bag in each row, or a vector of ids and one of offsets"
            )
        else:
            offsets = as_keys(self._for_cache(offsets, gpu), "offsets")
            if not self.include_last_offset:
                offsets = torch.cat([offsets, offsets.new_full((1,), keys.shape[0])])
        return keys, offsets, None if weights is None else _flat(weights, input), gpu

    def _lookup(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Read | Pool:
        keys, offsets, weights, gpu = self._bags(input, offsets, per_sample_weights)
        if self.mode == "max" or self.max_norm is not None or self.scale_grad_by_freq:
            return Read(self._parts(), [keys], gpu)  # PyTorch pools these.
        return Pool(self._parts(), [0], [POOLINGS[self.mode]], 1, keys, offsets, weights, gpu)

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if isinstance(input, torch.fx.Proxy):
            return self._as_leaf(input, offsets, per_sample_weights)
        if type(lookup := self._lookup(input, offsets, per_sample_weights)) is Pool:
            return self._run(lookup)[0]
        keys, offsets, weights, gpu = self._bags(input, offsets, per_sample_weights)
        if not torch.compiler.is_compiling():
            check_offsets(offsets, len(keys))
        return self._pool_rows(self._rows(Read(self._parts(), [keys], gpu)), keys, offsets, weights)

    def _pool_rows(self, rows: Tensor, keys: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        count = keys.shape[0]
        places, keys = torch.arange(count, device=rows.device), keys.to(rows.device)
        return nn.functional.embedding_bag(
            places if self.padding_idx is None else places.where(keys != self.padding_idx, count),
            nn.functional.pad(rows, (0, 0, 0, 1)),
            offsets.to(keys.device),
            mode=self.mode,
            per_sample_weights=None if weights is None else weights.to(rows),
            include_last_offset=True,
            padding_idx=count,
        )


def _flat(weights: Tensor, ids: Tensor) -> Tensor:
    if weights.shape != ids.shape:
        raise recore.InvalidArgumentError("per_sample_weights must have the shape of the ids")
    return as_weights(weights)


def check_offsets(offsets: Tensor, count: int) -> None:
    if not len(offsets) or offsets[0] != 0 or offsets[-1] != count or (offsets.diff() < 0).any():
        raise recore.InvalidArgumentError(
            f"offsets must start at 0, never fall, and end at the number of keys, {count}"
        )
