"""Sends ids, rows and gradients between ranks. recore's own modules do not: each rank calls the servers.

`backend` is `torch.distributed`, or an object with some of its collectives.
"""

from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, TypeVar

import torch

_P = TypeVar("_P", bound="_Payload")

#: A group of gloo's, for gathering on the host when the default one is NCCL's.
_CPU_EXCHANGE_GROUP: Any = None


@dataclass(frozen=True)
class _Payload:
    """Equally long int64 vectors, and perhaps a matrix. The first has each row's receiver."""

    rank: int
    _MATRIX: ClassVar[str | None] = None

    def __post_init__(self) -> None:
        for name, column in self._columns().items():
            if not isinstance(column, torch.Tensor):
                raise TypeError(f"{name} must be a torch.Tensor")
            dim, dtype = (2, torch.float32) if name == self._MATRIX else (1, torch.int64)
            if (column.dim(), column.dtype) != (dim, dtype):
                raise ValueError(
                    f"{name} must be a {dim}-D tensor of {dtype}; got {column.dim()}-D of {column.dtype}"
                )
        lengths = {name: len(column) for name, column in self._columns().items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"a payload's fields must have the same leading dimension; got {lengths}")

    def _columns(self) -> dict[str, torch.Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)[1:]}

    def clone(self: _P) -> _P:
        copies: dict[str, Any] = {name: column.clone() for name, column in self._columns().items()}
        return replace(self, **copies)


@dataclass(frozen=True)
class LookupIdsPayload(_Payload):
    destination_ranks: torch.Tensor
    source_ranks: torch.Tensor
    row_positions: torch.Tensor
    fused_ids: torch.Tensor


@dataclass(frozen=True)
class LookupEmbeddingResponsePayload(_Payload):
    requestor_ranks: torch.Tensor
    row_positions: torch.Tensor
    embeddings: torch.Tensor
    _MATRIX = "embeddings"


@dataclass(frozen=True)
class SparseGradPayload(_Payload):
    destination_ranks: torch.Tensor
    source_ranks: torch.Tensor
    row_positions: torch.Tensor
    fused_ids: torch.Tensor
    grads: torch.Tensor
    _MATRIX = "grads"


def _is_nccl(backend: Any) -> bool:
    return hasattr(backend, "get_backend") and str(backend.get_backend()).lower() == "nccl"


def _common_width(widths: list[int]) -> int:
    """A rank with no rows has 0."""
    if len(set(widths) - {0}) > 1:
        raise ValueError(f"the ranks' rows must share the same embedding dimension; got {widths}")
    return max(widths)


def _all_to_all(payload: _P, size: int, backend: Any) -> list[_P]:
    device = "cuda" if _is_nccl(backend) else "cpu"
    receivers, *others = (column.detach().to(device) for column in payload._columns().values())
    is_stray = bool(((receivers < 0) | (receivers >= size)).any())
    order, sent = receivers.argsort(stable=True), receivers.clamp(0, size - 1).bincount(minlength=size)
    # Each count carries the sender's width and whether it has failed, so that all ranks agree on an error.
    own_width = others[-1].shape[1] if payload._MATRIX and len(receivers) else 0
    header = sent | own_width << 40 | is_stray << 62
    backend.all_to_all_single(received := torch.empty_like(header), header, [1] * size, [1] * size)
    if (received >> 62).any():
        raise ValueError(f"some rank addressed a row to a rank outside 0 to {size - 1}")
    counts, width = (received % 2**40).tolist(), _common_width((received >> 40).tolist())

    def route(matrix: torch.Tensor, width: int) -> torch.Tensor:
        result = matrix.new_empty(sum(counts), width)
        splits = ([count * width for count in it] for it in (counts, sent.tolist()))
        backend.all_to_all_single(result.view(-1), matrix[order].reshape(-1), *splits)
        return result

    vectors = [it for it in others if it.dim() == 1]
    columns = [receivers.new_full((sum(counts),), payload.rank)]
    columns += route(torch.stack(vectors, dim=1), len(vectors)).T.contiguous()
    columns += [route(it, width or it.shape[1]) for it in others if it.dim() == 2]
    parts = zip(*(column.split(counts) for column in columns), strict=True)
    return [type(payload)(rank, *part) for rank, part in enumerate(parts)]


def _all_gather(payload: _P, size: int, backend: Any) -> list[_P]:
    global _CPU_EXCHANGE_GROUP
    if _is_nccl(backend) and _CPU_EXCHANGE_GROUP is None:
        _CPU_EXCHANGE_GROUP = backend.new_group(backend="gloo")

    def gather(own: torch.Tensor) -> list[torch.Tensor]:
        everyones = [torch.empty_like(own) for _ in range(size)]
        backend.all_gather(everyones, own, group=_CPU_EXCHANGE_GROUP if _is_nccl(backend) else None)
        return everyones

    columns = [column.detach().cpu() for column in payload._columns().values()]
    own_width = columns[-1].shape[1] if payload._MATRIX else 0
    ranks, counts, widths = torch.stack(
        gather(torch.tensor([payload.rank, len(columns[0]), own_width]))
    ).T.tolist()
    _common_width([width if count else 0 for count, width in zip(counts, widths, strict=True)])

    def gather_padded(column: torch.Tensor) -> list[torch.Tensor]:
        padded = column.new_zeros((max(counts), max(widths))[: column.dim()])
        padded[tuple(map(slice, column.shape))] = column
        shapes = zip(gather(padded), counts, widths, strict=True)
        return [it[tuple(map(slice, shape[: it.dim()]))] for it, *shape in shapes]

    return [type(payload)(*part) for part in zip(ranks, *map(gather_padded, columns), strict=True)]


def _exchange(payload: _P, *, world_size: int, backend: Any) -> list[_P]:
    """Gives a payload from each rank. With `all_to_all_single`, it has only the rows for this rank."""
    if type(world_size) is not int or world_size < 1:
        raise ValueError(f"world_size must be a positive integer, got {world_size!r}")
    if world_size == 1:
        return [payload.clone()]
    if backend is None:
        raise ValueError("backend is required when world_size > 1")
    if hasattr(backend, "all_to_all_single"):
        return _all_to_all(payload, world_size, backend)
    if hasattr(backend, "all_gather"):
        gathered = _all_gather(payload, world_size, backend)
    else:
        backend.all_gather_object(gathered := [payload] * world_size, payload.clone())
    if (ranks := [it.rank for it in gathered]) != list(range(world_size)):
        raise RuntimeError(f"gathered payload rank metadata mismatch: the payloads name ranks {ranks}")
    return gathered


exchange_lookup_ids = exchange_lookup_embedding_responses = exchange_sparse_grads = _exchange


def reassemble_lookup_embedding_responses(
    responses: list[LookupEmbeddingResponsePayload], *, requestor_rank: int, total_rows: int
) -> torch.Tensor:
    """That rank's rows, each at its position. Every position must come exactly once."""
    if type(total_rows) is not int or total_rows < 0:
        raise ValueError(f"total_rows must be a non-negative integer, got {total_rows!r}")
    masked = [(it, it.requestor_ranks == requestor_rank) for it in responses]
    parts = [(it.row_positions[mask], it.embeddings[mask]) for it, mask in masked if mask.any()]
    if total_rows == 0:
        return parts[0][1][:0] if parts else torch.empty(0, 0)
    if not parts:
        raise ValueError(f"no response has a row for rank {requestor_rank}")
    if len({rows.shape[1] for _, rows in parts}) > 1:
        raise ValueError("the responses must share the same embedding dimension")
    positions, rows = (
        torch.cat([it.to(parts[0][1].device) for it in column]) for column in zip(*parts, strict=True)
    )
    if len(outside := positions[(positions < 0) | (positions >= total_rows)]):
        raise ValueError(f"row position {int(outside[0])} is out of bounds for {total_rows} rows")
    times = positions.bincount(minlength=total_rows)
    for fault, where in (("duplicate", times > 1), ("missing", times == 0)):
        if where.any():
            raise ValueError(
                f"the responses have {fault} row positions: {where.nonzero().flatten()[:20].tolist()}"
            )
    return rows[positions.argsort()]
