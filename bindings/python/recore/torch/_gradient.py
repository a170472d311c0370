"""The `.grad` of a table's parameter: the gradients gathered in the table, with equal ids summed.

If ranks take their steps together, it is the mean of theirs, and using it waits for them all.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.utils import _foreach_utils
from torch.utils._pytree import tree_leaves, tree_map_only

from recore import InvalidArgumentError

from ._link import Link
from ._matrix import LEAVE_OUT, Matrix, aten, scalar
from ._steps import joint_gradients, norm
from ._team import Team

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


class _Merged(NamedTuple):
    keys: Tensor
    grads: Tensor
    #: How often each key occurred, which admission and eviction count.
    counts: Tensor


class Gradient(Matrix):
    noun = "gradients"

    #: The link's `grad_version` that it is of.
    version: int

    def __new__(cls, link: Link, like: Tensor | None = None, key: int | None = None) -> Any:
        self = Matrix.__new__(cls, link, like, key)
        self.version = link.grad_version
        return self

    def _view(self, like: Tensor, key: int | None) -> Any:
        return Gradient(self._current(), like, key)

    def _current(self) -> Link:
        if self.version != self.link.grad_version:
            raise InvalidArgumentError(
                f"this .grad of table {self.link.table.name!r} has been dropped; to keep one, clone() it"
            )
        return self.link

    def is_alias_of(self, other: Tensor) -> bool:
        return super().is_alias_of(other) and cast(Gradient, other)._current() is self.link

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._amp_foreach_non_finite_check_and_unscale_:
            return _unscale(*args)
        return super().__torch_function__(func, types, args, kwargs)

    def _or_stored_rows(self, function: str) -> Tensor:
        return self if "norm" in function else super()._or_stored_rows(function)

    def _merged(self) -> _Merged:
        link = _still_waiting(self._current())
        keys, grads, counts = joint_gradients(link)
        if link.overflowed:  # The table refused them, so which rows they were for is not known.
            keys, grads, counts = (
                np.zeros(1, np.int64),
                np.full((1, link.table.width), np.nan, np.float32),
                [1],
            )
        return _Merged(torch.from_numpy(keys), torch.from_numpy(grads), torch.from_numpy(np.int64(counts)))

    def _replace(self, merged: _Merged) -> None:
        link, (keys, grads, counts) = self.link, (it.numpy() for it in merged)
        link.table.discard()
        link.has_grad = link.is_used = link.is_pending = True
        team = Team.of(link.table.store) if link.is_in_step else None
        if link.overflowed or (team and team.rank != team.leader):
            return
        if not np.isfinite(grads).all() and link.table.nonfinite == "refuse" and not team:
            link.overflowed = True
            return
        # Each key has a bag, in which its first occurrence has all the weight.
        offsets, weights = np.concatenate([[0], counts.cumsum()]), np.zeros(counts.sum(), np.float32)
        weights[offsets[:-1]] = team.size if team else 1
        link.table.accumulate(keys.repeat(counts), grads, offsets, weights)

    def _stored_keys(self) -> Tensor:
        return self._merged().keys

    def _has_other_ids(self) -> bool:
        keys = self._stored_keys()
        return bool(((keys < 0) | (keys >= self.link.size)).any())

    def _read(self, keys: Tensor) -> Tensor:
        merged = self._merged()
        rows = merged.grads.new_zeros(len(keys), self.link.table.width)
        found = torch.isin(keys, merged.keys)
        rows[found] = merged.grads[torch.searchsorted(merged.keys, keys[found])]
        return rows

    def _write(self, keys: Tensor, rows: Tensor) -> None:
        old = self._merged()
        all_keys = torch.cat([old.keys, keys]).unique()
        grads, counts = old.grads.new_zeros(len(all_keys), rows.shape[1]), torch.ones_like(all_keys)
        places = torch.searchsorted(all_keys, old.keys)
        grads[places], counts[places] = old.grads, old.counts
        grads[torch.searchsorted(all_keys, keys)] = rows
        # A row whose gradient was zeroed is no longer named, so that no momentum moves it.
        kept = ~torch.isin(all_keys, keys) | (grads != 0).any(1)
        self._replace(_Merged(all_keys[kept], grads[kept], counts[kept]))

    def _shortcut(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        link = self._current()
        if op is aten.zero_:
            link.zero(set_to_none=False)
            return self
        if op in (aten.linalg_vector_norm, aten.norm) and not any(args[1:]) and (args or [2])[0] != 0:
            order = 2.0 if not args or args[0] is None else args[0]
            result = torch.tensor(norm(_still_waiting(link), order), dtype=kwargs.get("dtype") or self.dtype)
            return result.to(self.device).as_subclass(_Norm if link.is_beside_fsdp else Tensor)
        if (
            op in (aten.mul_, aten.div_)
            and not any(kwargs.values())
            and (factor := scalar(args[0])) is not None
        ):
            factor = factor if op is aten.mul_ else 1 / factor if factor else math.inf
            _still_waiting(link).table.scale_gradients(factor)
            return self
        is_plain = not any(isinstance(it, Tensor) for it in tree_leaves((args, kwargs)))
        if op in _ELEMENTWISE and is_plain and not op(torch.zeros((), device="cpu"), *args, **kwargs):
            merged = self._merged()
            op(merged.grads, *args, **kwargs)
            self._replace(merged)
            return self
        return None

    def assign(self, value: Tensor) -> None:
        value = value.to_dense() if value.is_sparse else value
        if not isinstance(value, Matrix) and not self.is_matrix():
            merged = self._merged()
            if value.shape == merged.grads.shape:  # It was computed from `_stored_rows`.
                return self._replace(merged._replace(grads=value.detach().to("cpu", torch.float32)))
        super().assign(value)

    def coalesce(self) -> Tensor:
        """As the gradient of a layer with `sparse=True`."""
        if not self.is_matrix():
            raise self.refusal("coalesce()")
        keys, grads, _ = self._merged()
        sparse = torch.sparse_coo_tensor(
            keys[None], grads, self.shape, is_coalesced=True, check_invariants=False
        )
        return sparse.to(self.device, self.dtype)


class _Norm(Tensor):
    """Beside FSDP's gradients, whose norms cannot be mixed with plain tensors. It is equal on all ranks."""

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


def _still_waiting(link: Link) -> Link:
    if link.steps_in_backward:
        raise InvalidArgumentError(
            f"table {link.table.name!r} took its step inside backward, so its gradients cannot be "
            f"measured, clipped or unscaled; drop in_backward=True, or for clipping {LEAVE_OUT}"
        )
    return link


def _unscale(grads: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    if not found_inf.is_cuda and torch.cuda.is_initialized():
        # A GPU's scaler copies these two to the CPU, and does not wait for them.
        for device in range(torch.cuda.device_count()):
            if torch._C._cuda_hasPrimaryContext(device):  # type: ignore[attr-defined]
                torch.cuda.current_stream(device).synchronize()
    if dense := [grad for grad in grads if not isinstance(grad, Gradient)]:
        torch._amp_foreach_non_finite_check_and_unscale_(dense, found_inf, inverse_scale)
    for link in (grad.link for grad in grads if isinstance(grad, Gradient)):
        if not math.isfinite(norm(_still_waiting(link), 2.0)):
            found_inf.fill_(1.0)
        # The parameter may be in two optimizers. The scale is 1 when the scaler only checks.
        if not link.is_unscaled and inverse_scale.item() != 1.0:
            link.table.scale_gradients(inverse_scale.item())
            link.is_unscaled = True


# Otherwise one table would make PyTorch clip all of a model's gradients one at a time.
_foreach_utils._foreach_supported_types.append(Gradient)  # type: ignore[arg-type]
