"""Loads batches, and their rows, ahead of the training loop."""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import recore
from recore import _arguments as arguments
from recore._patching import scoped

from .._autograd.lookups import Pool, Read
from .base import LookupModule
from .host_copies import HostCopies, being_made

Batch = TypeVar("Batch")


class _Prefetched(NamedTuple):
    module: LookupModule
    versions: list[tuple[int, int]]
    lookup: Read | Pool
    #: None if the rows have only been loaded, into memory or a cache.
    rows: list[Tensor] | None
    host_copies: HostCopies


class Prefetcher(Generic[Batch]):
    """Wraps a loader. A thread draws its coming batches and prefetches their rows.

        for dense, ids, labels in Prefetcher(loader, {model.embedding: lambda batch: batch[1]}):

    Args:
        lookups: For each of recore's modules, a function from a batch to what its `forward` will be
            given: one argument, or a tuple of them.
        depth: How many batches to work ahead.
        staleness: With 0, rows are only loaded into memory, and `forward` reads them as they then are. With
            more, the thread makes the whole lookup, and `forward` uses it if the tables have taken at
            most this many steps since. Results then depend on timing. A module with a `cache` on a GPU needs
            none, and ignores it.
    """

    def __init__(
        self,
        loader: Iterable[Batch],
        lookups: Mapping[Any, Callable[[Batch], Any]],
        depth: int = 2,
        staleness: int = 0,
    ) -> None:
        self.loader = loader
        self._lookups: dict[LookupModule, Callable[[Batch], Any]] = {
            getattr(module, "_orig_mod", module): it
            for module, it in lookups.items()  # Within torch.compile.
        }
        if not all(isinstance(module, LookupModule) for module in self._lookups):
            raise recore.InvalidArgumentError(
                "the keys of lookups must be recore.torch's embeddings or collections"
            )
        self._depth = arguments.integer("depth", depth, 1, 1024)
        self._staleness = arguments.integer("staleness", staleness, 0, 2**31)

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Batch]:
        loader = _LoaderThread.of(self.loader)
        # The other thread must look rows up as this one would.
        prepare = torch.set_grad_enabled(torch.is_grad_enabled())(self._look_ahead)
        try:
            for batch, early in loader.batches(self._depth, prepare):
                for module, versions, lookup, rows, host_copies in early or ():
                    module._host_copies = host_copies
                    if rows is not None:
                        is_fresh = all(
                            now[0] == then[0] and 0 <= now[1] - then[1] <= self._staleness
                            for now, then in zip(_versions(module), versions, strict=True)
                        )
                        module._prefetched = (lookup, rows) if is_fresh else None
                yield batch
        finally:
            loader.pause()
            for module in self._lookups:
                module._prefetched = module._host_copies = None

    def _look_ahead(self, batch: Batch) -> list[_Prefetched]:
        early = []
        for module, inputs_of in self._lookups.items():
            inputs = inputs_of(batch)
            lookup, copies = lookup_ahead(module, *(inputs if isinstance(inputs, tuple) else [inputs]))
            if self._staleness and lookup.gpu < 0:
                # Copied, so that ids changed in place later no longer match.
                lookup = tree_map_only(Tensor, lambda it: it.detach().clone(), lookup)
                early.append(
                    _Prefetched(module, _versions(module), lookup, _synchronized(lookup.fetch()), {})
                )
            else:
                lookup.prefetch()
                early.append(_Prefetched(module, [], lookup, None, copies))
        return early


def lookup_ahead(module: LookupModule, *inputs: Any) -> tuple[Read | Pool, HostCopies]:
    """The lookup that `forward` will make, and the copies that will spare it a wait."""
    copies: HostCopies = {}
    with scoped(being_made, copies):
        return module._lookup(*inputs), copies


def _synchronized(rows: list[Tensor]) -> list[Tensor]:
    """Waits for rows on a GPU, since the training loop may be on another stream than this thread."""
    if rows[0].is_cuda:
        torch.cuda.current_stream(rows[0].device).synchronize()
    return rows


def _versions(module: LookupModule) -> list[tuple[int, int]]:
    """Each table's loads and steps. On servers only this process's steps count, to save a round trip."""
    states = (part._table_state for part in module._part_modules())
    return [
        (state.loads, state.steps if state.table.store.servers else state.table.steps) for state in states
    ]


#: Iterators that resume where they stopped, each with the batches already drawn from it. Many iterators take
#: no weak reference, so an entry is removed once nothing else refers to its iterator.
_paused: dict[int, _LoaderThread] = {}


class _LoaderThread:
    """Draws a loader's batches on a thread. Leaving a loop early neither waits for it nor loses a batch."""

    def __init__(self, source: Iterator[Any], resumes: bool) -> None:
        self._source, self._resumes = source, resumes
        self._changed = threading.Condition()
        #: Each batch with what was prepared for it, and at the end, the loader's exception.
        self._drawn: deque[tuple[Any, Any] | BaseException] = deque()
        self._depth = 0
        self._prepare: Callable[[Any], Any] | None = None
        self._is_drawing = False
        self._thread: threading.Thread | None = None

    @classmethod
    def of(cls, loader: Iterable[Any]) -> _LoaderThread:
        for key, paused in list(_paused.items()):
            if sys.getrefcount(paused._source) <= 2:  # The attribute, and the argument.
                del _paused[key]
        source = iter(loader)
        return _paused.pop(id(source), None) or cls(source, resumes=source is loader)

    def batches(self, depth: int, prepare: Callable[[Any], Any]) -> Iterator[tuple[Any, Any]]:
        """What was prepared for an earlier loop comes as None."""
        self._depth, self._prepare = depth, prepare
        while True:
            with self._changed:
                self._keep_drawing()
                self._changed.wait_for(lambda: self._drawn)
                drawn = self._drawn.popleft()
                if isinstance(drawn, BaseException):
                    self._resumes = False
                    if isinstance(drawn, StopIteration):
                        return
                    raise drawn
                self._changed.notify_all()
            yield drawn

    def pause(self) -> None:
        with self._changed:
            self._depth, self._prepare = 0, None
            self._drawn = deque(it if isinstance(it, BaseException) else (it[0], None) for it in self._drawn)
            self._changed.notify_all()
        if self._thread is not None:  # Only a thread that waits for the loader takes longer.
            self._thread.join(0.05)
        if self._resumes:
            _paused[id(self._source)] = self

    def _keep_drawing(self) -> None:
        if not (self._is_drawing or (self._drawn and isinstance(self._drawn[-1], BaseException))):
            self._is_drawing = True
            # A thread's current GPU is its own, and starts as the first.
            device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
            self._thread = threading.Thread(
                target=self._draw, args=(device,), name="recore-prefetch", daemon=True
            )
            self._thread.start()

    def _draw(self, device: int | None) -> None:
        with nullcontext() if device is None else torch.cuda.device(device):
            while self._wait_for_space():
                drawn: tuple[Any, Any] | BaseException
                try:
                    with torch.no_grad():
                        batch = next(self._source)
                    prepare = self._prepare
                    drawn = (batch, prepare and prepare(batch))
                except BaseException as error:
                    drawn, prepare = error, None
                with self._changed:
                    is_for_this_loop = isinstance(drawn, BaseException) or prepare is self._prepare
                    self._drawn.append(drawn if is_for_this_loop else (batch, None))
                    self._changed.notify_all()
                    if isinstance(drawn, BaseException):
                        self._is_drawing = False
                        return

    def _wait_for_space(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: len(self._drawn) < self._depth or not self._depth)
            self._is_drawing = self._depth > 0
            return self._is_drawing
