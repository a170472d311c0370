"""Pooling with operators that every runtime has, and for any number of ids and bags."""

import torch
from torch import Tensor


def bags_of_feature(offsets: Tensor, feature: int, features: int) -> tuple[Tensor, Tensor]:
    """One feature's offsets, from 0, and the places of its ids among those of all the features."""
    samples = (offsets.shape[0] - 1) // features
    own = offsets.narrow(0, feature * samples, samples + 1)
    count = (own[-1] - own[0]).item()
    torch._check(count >= 0)
    return own - own[0], torch.arange(count, device=offsets.device) + own[0]


def pool_rows(
    rows: Tensor, is_real: Tensor | None, offsets: Tensor, weights: Tensor | None, mode: str
) -> Tensor:
    """`offsets` has the last one. `is_real` is false for the padding, whose rows are zeros."""
    count, shape = rows.shape[0], (offsets.shape[0] - 1, rows.shape[1])
    ends = offsets.new_zeros(count + 1).scatter_add(0, offsets[1:], torch.ones_like(offsets[1:]))
    bags = ends.cumsum(0).narrow(0, 0, count)
    places, sizes = bags[:, None].expand(count, shape[1]), offsets[1:] - offsets[:-1]
    if is_real is not None:
        sizes = torch.zeros_like(sizes).scatter_add(0, bags, is_real.long())
    if mode == "max":
        rows = rows if is_real is None else rows.masked_fill(~is_real[:, None], -torch.inf)
        largest = rows.new_full(shape, -torch.inf).scatter_reduce(0, places, rows, "amax")
        return largest.masked_fill(sizes[:, None] == 0, 0)
    sums = rows.new_zeros(shape).scatter_add(0, places, rows if weights is None else rows * weights[:, None])
    return sums / sizes.clamp(min=1)[:, None].to(sums.dtype) if mode == "mean" else sums
