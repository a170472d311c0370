"""Loads batches, and their rows, ahead of the training loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import recore

from .. import _arguments as arguments
from ._lookahead import Lookahead
from ._lookups import Pool, Read
from ._table_module import LookupModule

Batch = TypeVar("Batch")


class _Early(NamedTuple):
    module: LookupModule
    ages: list[tuple[int, int]]
    lookup: Read | Pool
    rows: list[Tensor]


class Prefetcher(Generic[Batch]):
    """Wraps a loader. A thread draws its coming batches and prefetches their rows.

        for dense, ids, labels in Prefetcher(loader, {model.embedding: lambda batch: batch[1]}):

    Args:
        lookups: For each of recore's modules, a function from a batch to what its `forward` will be
            given: one argument, or a tuple of them.
        depth: How many batches to work ahead.
        staleness: With 0, rows are only brought near, and `forward` reads them as they then are. With
            more, the thread makes the whole lookup, and `forward` uses it if the tables have taken at
            most this many steps since. Results then depend on timing.
    """

    def __init__(
        self,
        loader: Iterable[Batch],
        lookups: Mapping[Any, Callable[[Batch], Any]],
        depth: int = 2,
        staleness: int = 0,
    ) -> None:
        self.loader = loader
        self._lookups = {
            module: inputs for module, inputs in lookups.items() if isinstance(module, LookupModule)
        }
        if len(self._lookups) < len(lookups):
            raise recore.InvalidArgumentError(
                "the keys of lookups must be recore.torch's embeddings or collections"
            )
        self._depth = arguments.integer("depth", depth, 1, 1024)
        self._staleness = arguments.integer("staleness", staleness, 0, 2**31)

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Batch]:
        loader = Lookahead.of(self.loader)
        try:
            for batch, early in loader.batches(self._depth, self._prepare):
                for module, ages, lookup, rows in early or ():
                    is_fresh = all(
                        now[0] == then[0] and 0 <= now[1] - then[1] <= self._staleness
                        for now, then in zip(_ages(module), ages, strict=True)
                    )
                    module._early = (lookup, rows) if is_fresh else None
                yield batch
        finally:
            loader.pause()
            for module in self._lookups:
                module._early = None

    @property
    def _prepare(self) -> Callable[[Batch], list[_Early]]:
        """For another thread, which must look rows up as this one would."""
        return torch.set_grad_enabled(torch.is_grad_enabled())(self._look_ahead)

    def _look_ahead(self, batch: Batch) -> list[_Early]:
        early = []
        for module, inputs_of in self._lookups.items():
            inputs = inputs_of(batch)
            lookup = module._lookup(*inputs) if isinstance(inputs, tuple) else module._lookup(inputs)
            if self._staleness:
                # Copied, so that ids changed in place later no longer match.
                lookup = tree_map_only(Tensor, lambda it: it.detach().clone(), lookup)
                early.append(_Early(module, _ages(module), lookup, _arrived(lookup.fetch())))
            else:
                hint(module, lookup)
        return early


def hint(module: LookupModule, lookup: Read | Pool) -> None:
    for part, keys in zip(module._part_modules(), lookup.keys_by_part(), strict=True):
        part.table.prefetch(keys.cpu().numpy())


def _arrived(rows: list[Tensor]) -> list[Tensor]:
    """Waits for rows on a GPU, since the training loop may be on another stream than this thread."""
    if rows[0].is_cuda:
        torch.cuda.current_stream(rows[0].device).synchronize()
    return rows


def _ages(module: LookupModule) -> list[tuple[int, int]]:
    """Asking servers would take a round trip for each table, so there only this process's steps count."""
    links = (part._link for part in module._part_modules())
    return [(link.loads, link.steps if link.table.store.servers else link.table.steps) for link in links]
