"""Which rank owns an id, for programs that exchange ids between their ranks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import torch

HASH_MOD_WORLD_SIZE = "hash_mod_world_size"

Ids = Sequence[int] | torch.Tensor


@dataclass(frozen=True)
class LogicalShardBucket:
    """One rank's ids, and where each was in the input."""

    owner_rank: int
    positions: tuple[int, ...]
    fused_ids: tuple[int, ...]


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _listed(ids: Ids) -> list[int]:
    if isinstance(ids, torch.Tensor):
        if ids.dim() != 1 or ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
            raise ValueError(
                "fused_ids tensor must use an integer dtype excluding torch.bool, and have one dimension; "
                f"got {list(ids.shape)} of {ids.dtype}"
            )
        return ids.tolist()
    if not all(map(_is_integer, ids)):
        raise ValueError("fused_ids sequence must contain only integer values excluding bool")
    return [int(it) for it in ids]


def owner_ranks_for_fused_ids(
    fused_ids: Ids, world_size: int, strategy: str = HASH_MOD_WORLD_SIZE
) -> list[int]:
    if strategy != HASH_MOD_WORLD_SIZE:
        raise ValueError(
            f"unsupported logical shard routing strategy {strategy!r}; use {HASH_MOD_WORLD_SIZE!r}"
        )
    if not _is_integer(world_size) or world_size < 1:
        raise ValueError(f"world_size must be a positive integer, not {world_size!r}")
    return [it % world_size for it in _listed(fused_ids)]


def owner_rank_for_fused_id(fused_id: int, world_size: int, strategy: str = HASH_MOD_WORLD_SIZE) -> int:
    if not _is_integer(fused_id):
        raise ValueError(f"fused_id must be an integer value excluding bool, not {fused_id!r}")
    return owner_ranks_for_fused_ids([fused_id], world_size, strategy)[0]


def bucket_fused_ids_by_owner_rank(
    fused_ids: Ids, world_size: int, strategy: str = HASH_MOD_WORLD_SIZE
) -> list[LogicalShardBucket]:
    """In the order of each owner's first id."""
    ids, positions = _listed(fused_ids), defaultdict(list)
    for position, owner in enumerate(owner_ranks_for_fused_ids(ids, world_size, strategy)):
        positions[owner].append(position)
    return [
        LogicalShardBucket(owner, tuple(at), tuple(ids[it] for it in at)) for owner, at in positions.items()
    ]
