"""Where named tensors lie in the one key space.

A tensor has the keys that RecStore would give it, unless another name has those. Then its keys are XORed with
a salt. The store's metadata holds that choice, so all processes agree.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from . import _metadata
from ._store import ops

_CHUNK_FLOATS = 1 << 22

#: Stored for a tensor with no salt. Salts have 56 bits, since RecStore's server drops an update's top 8.
_UNSALTED = 1 << 56


@dataclass(frozen=True)
class TensorInfo:
    name: str
    rows: int
    width: int
    base: int
    salt: int = 0

    def keys(self, ids: torch.Tensor) -> torch.Tensor:
        return ids ^ self.salt if self.salt else ids

    @property
    def identity(self) -> int:
        """To the store, the same name at another offset or width is another tensor."""
        return _metadata.digest(self.name, self.base, self.width)

    def chunks(self, first: int = 0) -> Iterator[tuple[slice, torch.Tensor]]:
        """Its rows from that one on, some at a time, with their keys."""
        size = _CHUNK_FLOATS // self.width
        for start in range(first, self.rows, size):
            end = min(start + size, self.rows)
            yield slice(start, end), self.keys(torch.arange(start, end) + self.base)


def _signed(number: int) -> int:
    """A metadata value is never zero, so an id is held with its top bit flipped."""
    return number - 2**63


def _reserve(tensor: TensorInfo, salt: int, read: Callable[..., int]) -> bool:
    """Whether its ids are its own under that salt. Each salt has a list of reservations, which only grows."""
    end = tensor.base + tensor.rows
    entry = _metadata.digest(tensor.identity, end)
    for field, value in (("owner", tensor.identity), ("base", tensor.base + 2**63), ("end", end + 2**63)):
        _metadata.setdefault(field, entry, value=value)
    for number in itertools.count():
        other = read("entry", salt, number) or _metadata.setdefault("entry", salt, number, value=entry)
        overlaps = _signed(read("base", other)) < end and tensor.base < _signed(read("end", other))
        if not overlaps or _metadata.get("released", salt, number):
            continue
        if other == entry or read("owner", other) != tensor.identity:
            break
    return other == entry


def place(group: Sequence[TensorInfo]) -> list[TensorInfo]:
    """Registers tensors with the store. They get one salt where they can, so that one call can serve all."""
    cache: dict[tuple[object, ...], int] = {}

    def read(*subject: object) -> int:
        cache[subject] = cache.get(subject) or _metadata.get(*subject)
        return cache[subject]

    def salt_for(tensors: Sequence[TensorInfo], preferred: int) -> int:
        own = _metadata.digest("salt", first := tensors[0].identity)
        return _metadata.get("salt", first) or (
            preferred if all(_reserve(it, preferred, read) for it in tensors) else own
        )

    for tensor in group:
        ops.init_embedding_table(tensor.name, tensor.rows, tensor.width)
        if not -(2**63) < tensor.base < 2**63 - tensor.rows:
            raise RuntimeError(f"the ids of tensor {tensor.name!r} do not fit in int64")
    shared, placed = salt_for(group, _UNSALTED), []
    for tensor in group:
        salt = _metadata.setdefault("salt", tensor.identity, value=salt_for([tensor], shared))
        if not _reserve(tensor, salt, read):
            raise RuntimeError(f"with {tensor.rows} rows, tensor {tensor.name!r} would reach another's keys")
        placed.append(replace(tensor, salt=salt % _UNSALTED))
    return placed


def _reservations(tensor: TensorInfo) -> Iterator[tuple[int, int]]:
    """Each one's place in its list, and its end."""
    salt = tensor.salt or _UNSALTED
    for number in itertools.count():
        if not (entry := _metadata.get("entry", salt, number)):
            return
        if _metadata.get("owner", entry) == tensor.identity and not _metadata.get("released", salt, number):
            yield number, _signed(_metadata.get("end", entry))


def reserved(tensor: TensorInfo) -> TensorInfo:
    """With the rows that the store has for it: another process may have grown it, or deleted it."""
    return replace(tensor, rows=max((end - tensor.base for _, end in _reservations(tensor)), default=0))


def release(tensor: TensorInfo) -> None:
    for number, _ in _reservations(tensor):
        _metadata.setdefault("released", tensor.salt or _UNSALTED, number, value=1)
    _metadata.delete("salt", tensor.identity)


def keys_without_name(ids: torch.Tensor, known: Iterable[TensorInfo]) -> torch.Tensor:
    """Each id goes to the last of these tensors that has it, which in RecStore would be on top."""
    keys, is_moved = ids, False
    for tensor in known:
        if is_moved := is_moved or bool(tensor.salt):
            has = (ids >= tensor.base) & (ids <= tensor.base + tensor.rows - 1)
            keys = torch.where(has, tensor.keys(ids), keys)
    return keys
