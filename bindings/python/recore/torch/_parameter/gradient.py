"""The `.grad` of a table's parameter: the gradients accumulated in the table, with equal ids summed.

In synchronous training it is the mean over the ranks, and using it waits for them all.
"""

import math
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.utils import _foreach_utils
from torch.utils._pytree import tree_leaves, tree_map_only

from recore import InvalidArgumentError

from .._tables.steps import all_reduce_gradients, norm
from .._tables.table_state import TableState
from ..distributed._rank_group import RankGroup
from .virtual_tensor import EXCLUDE_TABLES, VirtualTensor, aten, scalar

#: In-place operators that may leave zeros as they are, and then need only the rows that have gradients.
_ELEMENTWISE = (
    aten.clamp_,
    aten.clamp_min_,
    aten.clamp_max_,
    aten.clip_,
    aten.nan_to_num_,
    aten.neg_,
    aten.sign_,
)


class _Coalesced(NamedTuple):
    keys: Tensor
    grads: Tensor
    #: How often each key occurred, which admission and eviction count.
    counts: Tensor


class Gradient(VirtualTensor):
    noun = "gradients"

    #: The `GradState.version` that it belongs to.
    version: int

    def __new__(cls, state: TableState, like: Tensor | None = None, key: int | None = None) -> Any:
        self = VirtualTensor.__new__(cls, state, like, key)
        self.version = state.grad.version
        return self

    def _view(self, like: Tensor, key: int | None) -> Any:
        return Gradient(self._current(), like, key)

    def _current(self) -> TableState:
        if self.version != self.table_state.grad.version:
            raise InvalidArgumentError(
                f"this .grad of table {self.table.name!r} has been dropped; to keep one, clone() it"
            )
        return self.table_state

    def is_alias_of(self, other: Tensor) -> bool:
        return super().is_alias_of(other) and cast(Gradient, other)._current() is self.table_state

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._amp_foreach_non_finite_check_and_unscale_:
            return _unscale(*args)
        return super().__torch_function__(func, types, args, kwargs)

    def _or_stored_rows(self, function: str) -> Tensor:
        return self if "norm" in function else super()._or_stored_rows(function)

    def _coalesced(self) -> _Coalesced:
        state = _require_pending(self._current())
        keys, grads, counts = all_reduce_gradients(state)
        if state.grad.overflowed:  # The table refused them, so which rows they were for is not known.
            keys, counts = np.zeros(1, np.int64), [1]
            grads = np.full((1, state.table.width), np.nan, np.float32)
        return _Coalesced(torch.from_numpy(keys), torch.from_numpy(grads), torch.from_numpy(np.int64(counts)))

    def _replace(self, coalesced: _Coalesced) -> None:
        state, (keys, grads, counts) = self.table_state, (it.numpy() for it in coalesced)
        state.table.discard()
        ranks = RankGroup.of(state.table.store) if state.is_sync else None
        is_refused = not (ranks or np.isfinite(grads).all()) and state.table.nonfinite == "refuse"
        state.grad.after_backward(exists=True, stepped=False, overflowed=is_refused)
        if state.grad.overflowed or (ranks and ranks.rank != ranks.leader):
            return
        # Each key has a bag, in which its first occurrence has all the weight.
        offsets, weights = np.concatenate([[0], counts.cumsum()]), np.zeros(counts.sum(), np.float32)
        weights[offsets[:-1]] = ranks.size if ranks else 1
        state.table.accumulate(keys.repeat(counts), grads, offsets, weights)

    def _stored_keys(self) -> Tensor:
        return self._coalesced().keys

    def _read(self, keys: Tensor) -> Tensor:
        coalesced = self._coalesced()
        rows = coalesced.grads.new_zeros(len(keys), self.table.width)
        found = torch.isin(keys, coalesced.keys)
        rows[found] = coalesced.grads[torch.searchsorted(coalesced.keys, keys[found])]
        return rows

    def _write(self, keys: Tensor, rows: Tensor) -> None:
        old = self._coalesced()
        all_keys = torch.cat([old.keys, keys]).unique()
        grads, counts = old.grads.new_zeros(len(all_keys), rows.shape[1]), torch.ones_like(all_keys)
        places = torch.searchsorted(all_keys, old.keys)
        grads[places], counts[places] = old.grads, old.counts
        grads[torch.searchsorted(all_keys, keys)] = rows
        # A row whose gradient was zeroed is no longer named, so that no momentum moves it.
        kept = ~torch.isin(all_keys, keys) | (grads != 0).any(1)
        self._replace(_Coalesced(all_keys[kept], grads[kept], counts[kept]))

    def _shortcut(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        state = self._current()
        if op is aten.zero_:
            state.grad.zero(set_to_none=False)
            return self
        if op in (aten.linalg_vector_norm, aten.norm) and not any(args[1:]) and (args or [2])[0] != 0:
            order = 2.0 if not args or args[0] is None else args[0]
            result = torch.tensor(
                norm(_require_pending(state), order), dtype=kwargs.get("dtype") or self.dtype
            )
            return result.to(self.device).as_subclass(_Norm if state.is_under_fsdp else Tensor)
        if (
            op in (aten.mul_, aten.div_)
            and not any(kwargs.values())
            and (factor := scalar(args[0])) is not None
        ):
            factor = factor if op is aten.mul_ else 1 / factor if factor else math.inf
            _require_pending(state).table.scale_gradients(factor)
            return self
        is_plain = not any(isinstance(it, Tensor) for it in tree_leaves((args, kwargs)))
        if op in _ELEMENTWISE and is_plain and not op(torch.zeros((), device="cpu"), *args, **kwargs):
            coalesced = self._coalesced()
            op(coalesced.grads, *args, **kwargs)
            self._replace(coalesced)
            return self
        return None

    def assign(self, value: Tensor) -> None:
        value = value.to_dense() if value.is_sparse else value
        if not isinstance(value, VirtualTensor) and not self.is_matrix():
            coalesced = self._coalesced()
            if value.shape == coalesced.grads.shape:  # It was computed from `_stored_rows`.
                return self._replace(coalesced._replace(grads=value.detach().to("cpu", torch.float32)))
        super().assign(value)

    def coalesce(self) -> Tensor:
        """As the gradient of a layer with `sparse=True`."""
        if not self.is_matrix():
            raise self.refusal("coalesce()")
        keys, grads, _ = self._coalesced()
        sparse = torch.sparse_coo_tensor(
            keys[None], grads, self.shape, is_coalesced=True, check_invariants=False
        )
        return sparse.to(self.device, self.dtype)


class _Norm(Tensor):
    """A norm that mixes with FSDP's, which refuse plain tensors. It is equal on all ranks."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for other in (it for it in tree_leaves((args, kwargs)) if isinstance(it, DTensor)):
            mesh = other.device_mesh
            args, kwargs = tree_map_only(
                _Norm,
                lambda it: DTensor.from_local(it.as_subclass(Tensor), mesh, [Replicate()] * mesh.ndim),  # noqa: B023
                (args, kwargs or {}),
            )
            return func(*args, **kwargs)
        return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]


def _require_pending(state: TableState) -> TableState:
    if state.steps_in_backward:
        raise InvalidArgumentError(
            f"table {state.table.name!r} took its step inside backward, so its gradients cannot be "
            f"measured, clipped or unscaled; drop in_backward=True, or for clipping {EXCLUDE_TABLES}"
        )
    return state


def _unscale(grads: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    if not found_inf.is_cuda and torch.cuda.is_initialized():
        # A GPU's scaler copies these two to the CPU, and does not wait for them.
        for device in range(torch.cuda.device_count()):
            if torch._C._cuda_hasPrimaryContext(device):  # type: ignore[attr-defined]
                torch.cuda.current_stream(device).synchronize()
    if dense := [grad for grad in grads if not isinstance(grad, Gradient)]:
        torch._amp_foreach_non_finite_check_and_unscale_(dense, found_inf, inverse_scale)
    for state in (grad.table_state for grad in grads if isinstance(grad, Gradient)):
        if not math.isfinite(norm(_require_pending(state), 2.0)):
            found_inf.fill_(1.0)
        if inverse_scale.item() != 1.0:  # It is 1 when the scaler only checks.
            state.grad.unscale(inverse_scale.item())


# Otherwise one table would make PyTorch clip all of a model's gradients one at a time.
_foreach_utils._foreach_supported_types.append(Gradient)  # type: ignore[arg-type]
