"""Loads batches ahead, on a thread."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

_SECONDS_BETWEEN_CHECKS = 0.05


def _produce(batches: Iterator[Any], ready: queue.Queue[Any], is_stopped: threading.Event) -> None:
    item: tuple[Any, dict[str, int]] | BaseException | None = None
    while not (is_stopped.is_set() or isinstance(item, BaseException)):
        try:
            item = next(batches), {}
        except BaseException as end:
            item = end
        while not is_stopped.is_set():
            with suppress(queue.Full):
                ready.put(item, timeout=_SECONDS_BETWEEN_CHECKS)
                break


class RecStoreDataset:
    """Yields `(batch, {})` for one pass of the loader, and raises RuntimeError from what that raises."""

    def __init__(
        self,
        dataloader: Iterable[Any],
        client: Any,
        key_extractor: Callable[[Any], Any],
        prefetch_count: int = 2,
    ) -> None:
        self._loader, self._depth = dataloader, max(prefetch_count, 1)
        self._start()

    def _start(self) -> None:
        self._ready: queue.Queue[Any] = queue.Queue(self._depth)
        self._is_stopped = threading.Event()
        arguments = iter(self._loader), self._ready, self._is_stopped
        self._thread = threading.Thread(target=_produce, args=arguments, daemon=True)
        self._thread.start()

    def __iter__(self) -> RecStoreDataset:
        return self

    def __next__(self) -> tuple[Any, dict[str, int]]:
        while not self._is_stopped.is_set():
            try:
                item = self._ready.get(timeout=_SECONDS_BETWEEN_CHECKS)
            except queue.Empty:
                continue
            if isinstance(item, BaseException):
                self.stop()
                if isinstance(item, StopIteration) or not isinstance(item, Exception):
                    raise item
                raise RuntimeError(f"RecStoreDataset producer failed: {item!r}") from item
            return item  # type: ignore[no-any-return]
        raise StopIteration

    def restart(self) -> None:
        """Begins another pass."""
        self.stop(join=True)
        self._start()

    def stop(self, join: bool = False) -> None:
        self._is_stopped.set()
        if join:
            self._thread.join()

    def __del__(self) -> None:
        self.stop()
