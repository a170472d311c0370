"""Prefetches in flight, and what this process has changed since each began."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

#: After this many changes, none of a prefetch's rows is used.
_MOST_CHANGES = 64


@dataclass
class _Prefetch:
    keys: torch.Tensor
    changed: list[torch.Tensor] = field(default_factory=list)


class Prefetches:
    def __init__(
        self, start: Callable[[torch.Tensor], int], wait: Callable[[int, int], torch.Tensor]
    ) -> None:
        self._start, self._wait = start, wait
        self._started: dict[int, _Prefetch] = {}
        self._lock = threading.Lock()

    def start(self, keys: torch.Tensor) -> int:
        with self._lock:
            handle = self._start(keys)
            self._started[handle] = _Prefetch(keys.clone())
        return handle

    def invalidate(self, keys: torch.Tensor | None) -> None:
        """Call it after changing these rows. Without keys, any row may have changed."""
        with self._lock:
            for handle, prefetched in list(self._started.items()):
                if keys is None or len(prefetched.changed) == _MOST_CHANGES:
                    del self._started[handle]
                else:
                    prefetched.changed.append(keys.clone())

    def wait(self, handle: int, width: int) -> tuple[torch.Tensor, _Prefetch | None]:
        rows = self._wait(handle, width)
        with self._lock:
            return rows, self._started.pop(handle, None)

    def take(self, handles: list[int], width: int) -> "PrefetchedRows":
        parts = [self.wait(handle, width) for handle in handles]
        return PrefetchedRows([(rows, prefetched) for rows, prefetched in parts if prefetched and len(rows)])


class PrefetchedRows:
    """Rows that were prefetched. A handle for other keys, or rows that are stale, only cost another read."""

    def __init__(self, parts: list[tuple[torch.Tensor, _Prefetch]]) -> None:
        self._rows: torch.Tensor | None = torch.cat([rows for rows, _ in parts]) if parts else None
        if parts:
            self._keys, self._order = torch.sort(torch.cat([it.keys for _, it in parts]))
            changed = [keys.numpy() for _, it in parts for keys in it.changed]
            self._is_stale = torch.from_numpy(
                np.isin(self._keys.numpy(), np.concatenate([self._keys[:0], *changed]))
            )

    def read(
        self, keys: torch.Tensor, width: int, read: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        if self._rows is None:
            return read(keys)
        at = torch.searchsorted(self._keys, keys).clamp_(max=len(self._keys) - 1)
        rows, is_lacking = self._rows[self._order[at], :width], (self._keys[at] != keys) | self._is_stale[at]
        if is_lacking.any():
            rows[is_lacking] = read(keys[is_lacking])
        return rows
